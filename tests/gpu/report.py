"""Writes what the stages of `make gpu-check` have found so far as one Markdown report."""

from collections import Counter, defaultdict
from importlib.metadata import version

import torch

from tests.gpu import outcomes
from tests.gpu.gpus import NUM_GPUS, ON_GPU, RANKS
from tests.gpu.stages import BENCHMARK, CHECK, FAILED, NOT_RUN

ONE_GPU = (
    "With one GPU, two ranks share it, and NCCL joins them through sockets. Not covered: binding "
    "ranks to different GPUs, NVLink and peer-to-peer transports, and the speed of several ranks."
)
LOG_LINES = 15
REASON_CHARACTERS = 300


def describe_machine():
    software = f"torch {torch.__version__}; Triton {version('triton')}"
    if not ON_GPU:
        return f"No GPU was used: this only checks the tests' own code, on a CPU. {software}."
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    ranks = f"Tests of several ranks use {RANKS} GPUs." if NUM_GPUS > 1 else ONE_GPU
    return f"{NUM_GPUS} x {torch.cuda.get_device_name()}; {software}; NCCL {nccl}. {ranks}"


def tally(cases):
    return ", ".join(f"{count} {outcome}" for outcome, count in sorted(Counter(cases).items()))


def outcome_table(cases):
    """Count each test's outcomes, and name every case that failed or was skipped."""
    by_test, named = defaultdict(list), []
    for case, (outcome, reason) in cases.items():
        test, bracket, parameters = case.partition("[")
        test = test.rpartition("::")[2]
        by_test[test].append(outcome)
        if outcome in (outcomes.FAILED, outcomes.SKIPPED):
            reason = " ".join(reason.split())[:REASON_CHARACTERS]
            named.append(f"- `{test}{bracket}{parameters}` {outcome}: {reason}")
    rows = [f"| {test} | {tally(found)} |" for test, found in by_test.items()]
    return ["| Test | Cases |", "|---|---|", *rows, "", *named]


def write_report(path, stages, machine):
    summary, sections = [], []
    for stage in stages:
        cases = outcomes.read_outcomes(stage.file("outcomes"))
        counts = tally(outcome for outcome, _ in cases.values())
        details = stage.read("state").partition("\n")[2]
        summary.append(f"| {stage.name} | {stage.state} | {counts} | {details} |")
        if stage.state == NOT_RUN:
            continue
        sections.append(f"\n## {stage.name}\n")
        printed = {CHECK: ["```", stage.read("stdout"), "```"], BENCHMARK: [stage.read("stdout")]}
        sections += printed.get(stage.name) or outcome_table(cases)
        if stage.state == FAILED:
            log = (stage.read("stdout") + stage.read("stderr")).splitlines()[-LOG_LINES:]
            sections += ["\n```", *log, "```"]
    heading = [
        "# GPU report\n",
        machine,
        "\n| Stage | State | Cases | Last run |",
        "|---" * 4 + "|",
    ]
    unfinished = path.with_suffix(".part")
    unfinished.write_text("\n".join([*heading, *summary, *sections, ""]))
    unfinished.replace(path)
