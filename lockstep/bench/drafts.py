"""The `drafts` and `drafters` suites, which measure speculative decoding.

`drafts` measures the gain on real prompts. MTP and DFlash would need trained weights for that, so
`drafters` measures what their steps cost, and works out the acceptance rate that would repay it.
"""

import statistics
import tempfile
import textwrap
from collections import defaultdict
from functools import partial
from pathlib import Path

from lockstep.bench.chats import CHATS
from lockstep.bench.client import BenchError
from lockstep.bench.context import BenchContext
from lockstep.bench.report import Row, Table
from lockstep.bench.shapes import DRAFT_LAYERS, GRANITE_SIZED
from lockstep.bench.synthetic import write_random, write_random_draft
from lockstep.bench.trials import Trials, interleaved, ratios

# Several servers run at once, so each must be small. The speculative method follows these flags.
SMALL_SERVER = "--no-enable-prefix-caching --max-batch-size 1 --max-seq-len 1024 --speculative"
METHODS = ("off", "auto", "lookup --num-drafts 4", "self --num-drafts 2")


def drafts_suite(bench: BenchContext) -> list[Table]:
    """Time each method on real chats, and check that none of them changes an answer."""
    clients = {method: bench.client(f"{SMALL_SERVER} {method}") for method in METHODS}
    # By the kind of prompt and the method. Seconds are kept for each run, and the rest are totals.
    seconds: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * bench.runs)
    tokens: dict[tuple[str, str], float] = defaultdict(float)
    steps = tokens.copy()
    auto_speedups: dict[str, list[float]] = defaultdict(list)
    for run in range(bench.runs):
        for kind, text in ((kind, text) for kind, texts in CHATS.items() for text in texts):
            streams = {method: client.chat(text) for method, client in clients.items()}
            took = {method: s.arrivals[-1] - s.arrivals[0] for method, s in streams.items()}
            auto_speedups[text].append(took["off"] / took["auto"])
            for method, stream in streams.items():
                if stream.tokens != streams["off"].tokens:
                    raise BenchError(f"--speculative {method} changed an answer")
                seconds[kind, method][run] += took[method]
                tokens[kind, method] += len(stream.tokens) - 1
                steps[kind, method] += len(stream.chunk_times) - 1
    rows: list[Row] = [
        {
            "Prompts": kind,
            "--speculative": method,
            "Tokens a step": tokens[kind, method] / max(steps[kind, method], 1),
            "Tokens/s": [tokens[kind, method] / bench.runs / elapsed for elapsed in spent],
            "Against off": ratios(seconds[kind, "off"], spent),
        }
        for (kind, method), spent in seconds.items()
    ]
    prompts: list[Row] = [
        {"Prompt": textwrap.shorten(text, 40, placeholder="…"), "Against off": speedups}
        for text, speedups in auto_speedups.items()
    ]
    return [Table("Decoding one chat at a time.", rows), Table("Each with auto.", prompts)]


def drafters_suite(bench: BenchContext) -> list[Table]:
    """Time the steps of MTP and DFlash on random weights, against steps without drafts."""
    model, draft = (bench.stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
    write_random(Path(model), GRANITE_SIZED, fp8=False, with_mtp=True)
    write_random_draft(Path(draft), Path(model), DRAFT_LAYERS)
    options = {("off", 0): "off"} | {("mtp", n): f"mtp --num-drafts {n}" for n in (1, 3)}
    options |= {("dflash", n): f"dflash --draft-model {draft} --dflash-gamma {n}" for n in (3, 15)}
    trials: Trials = {}
    for (method, drafts), flags in options.items():
        client = bench.client(f"{SMALL_SERVER} {flags}", model=model)
        trials[method, str(drafts)] = partial(client.step_rate, prompt=[5, 6])
    (_, plain), *others = interleaved(trials, bench.runs).items()
    rows: list[Row] = []
    for (method, count), rates in others:
        costs = ratios(plain, rates)
        rows.append(
            {
                "Drafter": method,
                "Drafts": int(count),
                "Plain steps for one": costs,
                "Acceptance to break even": acceptance_for(statistics.median(costs), int(count)),
            }
        )
    return [Table("One stream, on random weights of Granite 3.1 1B's sizes.", rows)]


def acceptance_for(tokens: float, drafts: int) -> float | str:
    """Return the lowest acceptance rate at which a step yields `tokens` on average, or "never".

    The rate is each draft's chance of being accepted, given that those before it were.
    """
    for percent in range(101):
        rate = percent / 100
        if sum(rate**accepted for accepted in range(drafts + 1)) >= tokens:
            return rate
    return "never"
