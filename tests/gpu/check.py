"""`make gpu-check`: the tests in this folder, then the benchmark, in stages, with one report."""

import argparse
import math
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.gpu import outcomes
from tests.gpu.gpus import NUM_GPUS, ON_GPU
from tests.gpu.report import describe_machine, write_report
from tests.gpu.stages import BENCHMARK, CUT_OFF, FAILED, PASSED, STAGES, Stage
from tests.support.processes import ROOT

REPORT_SECONDS = 2
# No stage should come near this, so one that reaches it has hung.
STAGE_SECONDS = 1800


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"by default all: {', '.join(STAGES)}")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--resume", action="store_true", help="leave out what has passed")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}. The stages are {', '.join(STAGES)}.")
    return options


def kill_with_descendants(process):
    for each in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def run_stage(stage, deadline, update_report):
    """Run a stage until it ends or the deadline comes. Until it has ended it counts as cut off."""
    began, date = time.monotonic(), time.strftime("%Y-%m-%d %H:%M")
    deadline = min(deadline, began + STAGE_SECONDS)

    def record(state):
        stage.file("state").write_text(f"{state}\n{date}, for {time.monotonic() - began:.0f} s")
        update_report()

    with stage.file("stdout").open("w") as stdout, stage.file("stderr").open("w") as stderr:
        process = psutil.Popen(stage.command(), stdout=stdout, stderr=stderr, cwd=ROOT)
    try:
        while process.poll() is None and time.monotonic() < deadline:
            record(CUT_OFF)
            time.sleep(REPORT_SECONDS)
    finally:
        if (status := process.poll()) is None:
            kill_with_descendants(process)
        record(state_after(stage, status))


def state_after(stage, status):
    """Return the state of a stage whose process had that exit status, or None if it was killed."""
    if status is None:
        return CUT_OFF
    found = {outcome for outcome, _ in outcomes.read_outcomes(stage.file("outcomes")).values()}
    if status == pytest.ExitCode.NO_TESTS_COLLECTED and found == {outcomes.PASSED}:
        return PASSED  # It was cut off after its last case, and then resumed.
    if status:
        return FAILED
    return outcomes.SKIPPED if found == {outcomes.SKIPPED} else PASSED


def main(arguments):
    options = parse_arguments(arguments)
    if ON_GPU and not NUM_GPUS:
        print("Skipped: the GPU tests need a GPU, and torch sees none.")
        return 0
    deadline, path = time.monotonic() + 60 * options.minutes, options.report.resolve()
    folder = path.with_name(f"{path.stem}-stages")
    folder.mkdir(parents=True, exist_ok=True)
    stages = {name: Stage(name, folder) for name in STAGES if ON_GPU or name != BENCHMARK}
    chosen = [stages[name] for name in options.stages or STAGES if name in stages]
    if not options.resume:
        for stage in chosen:
            for file in folder.glob(f"{stage.name}.*"):
                file.unlink()
    update_report = partial(write_report, path, stages.values(), describe_machine())
    for stage in chosen:
        if stage.state != PASSED and time.monotonic() < deadline:
            print(f"Running {stage.name}, with its log in {stage.file('stdout')}.", flush=True)
            run_stage(stage, deadline, update_report)
    update_report()
    print(path.read_text(), f"Written to {path}.", sep="\n")
    return int(any(stage.state not in (PASSED, outcomes.SKIPPED) for stage in chosen))


if __name__ == "__main__":
    # SIGTERM must unwind as SIGINT does, so that it stops the running stage too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
