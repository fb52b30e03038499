"""The `faults` suites: flips single bits in live ranks, and counts what the cross-check sees.

One to three ranks serve a tiny random model of each family. Each trial damages one rank
while a request decodes, and compares what comes out with the same request's undamaged answer.
With attention groups there are four ranks, and each group runs a copy of the request.
"""

import random
import tempfile
from collections import Counter, defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from lockstep.bench.bit_flips import (
    BUFFERS,
    CACHES,
    DISPATCHES,
    EXPERT_OUTPUT,
    WEIGHTS,
    BitFlips,
    weights_in,
)
from lockstep.bench.context import BenchContext
from lockstep.bench.on_ranks import Load, rank_main, run_on_ranks
from lockstep.bench.report import Row, Table
from lockstep.bench.shapes import TINY_SHAPES
from lockstep.bench.synthetic import write_random
from lockstep.ranks.engine import Engine
from lockstep.ranks.options import Options
from lockstep.ranks.step import Executor
from lockstep.scheduler.request import Failure, Request, SamplingParams

RANKS, RANKS_IN_GROUPS = (1, 2, 3), 4
FLIPS_PER_RUN = 200
UNSEEN_FLIPS_PER_RUN = 40
PROMPT_TOKENS, ANSWER_TOKENS, LAST_DAMAGED_STEP = 20, 12, 3
# Between them, the models cover every weight format.
FP8_FAMILIES = ("deepseek_v3", "deepseek_v4")
OPTIONS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"quantization": "int8"},
    "qwen3_next": {"dtype": "float32"},
}
# Log-probabilities show changes that are far too small to change a token.
SAMPLINGS = (
    SamplingParams(),
    SamplingParams(temperature=1.0, top_p=0.9, seed=1),
    SamplingParams(temperature=0.7, seed=2, repetition_penalty=1.1, logprobs=2),
)
HARMLESS, NAMED, NOT_NAMED, WRONG_LOGPROB, WRONG_TOKEN = OUTCOMES = (
    "Harmless", "Caught, right rank named", "Caught, not so", "Changed log-probability sent",
    "Changed token sent",
)  # fmt: skip


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[object]
    failure: Failure | None


def faults_suite(bench: BenchContext) -> list[Table]:
    """Flip 200 bits for each run, and 40 more in the one place that is known to be unseen."""
    return [table for ranks in RANKS for table in _tables(bench, ranks, 1)]


def group_faults_suite(bench: BenchContext) -> list[Table]:
    """Do the same in attention groups of two ranks, and of one."""
    return [table for groups in (2, 4) for table in _tables(bench, RANKS_IN_GROUPS, groups)]


def _places(ranks: int, groups: int) -> tuple[str, ...]:
    return (*WEIGHTS, CACHES, *(BUFFERS if ranks > 1 else ()), *(DISPATCHES if groups > 1 else ()))


def _tables(bench: BenchContext, ranks: int, groups: int) -> list[Table]:
    places = _places(ranks, groups)
    folder = Path(bench.stack.enter_context(tempfile.TemporaryDirectory()))
    for family, fields in TINY_SHAPES.items():
        (folder / family).mkdir()
        fp8, with_mtp = family in FP8_FAMILIES, family == "glm4_moe"
        write_random(folder / family, fields | {"model_type": family}, fp8, with_mtp)
    counts = run_on_ranks(__name__, ranks, folder=str(folder), runs=bench.runs, groups=groups)
    counts["All"] = sum((Counter(counts.get(place)) for place in places), Counter())

    def row(place: str) -> Row:
        own = Counter(counts.get(place))
        return {"Place": place, "Flips": own.total(), **{each: own[each] for each in OUTCOMES}}

    where = f"one of {ranks} ranks" if ranks > 1 else "a rank that is alone"
    where += f" in {groups} attention groups" if groups > 1 else ""
    return [
        Table(f"Single flipped bits, on {where}.", [*map(row, places), row("All")]),
        Table("Flipped bits in a result that only one rank computes.", [row(EXPERT_OUTPUT)]),
    ]


@torch.inference_mode()
def _run_trials(load: Load, folder: str, runs: int, groups: int) -> dict[str, Counter[str]]:
    """Every rank goes through the same seeded trials. Only rank 0 learns their outcomes."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for index, family in enumerate(TINY_SHAPES):
        options = Options(
            str(Path(folder, family)), threads=1, num_drafts=2, max_seq_len=64, max_batch_size=1,
            enable_prefix_caching=False, data_parallel_size=groups, **OPTIONS.get(family, {}),
        )  # fmt: skip
        startup, executor = load(options)
        rank, decoder = executor.group.rank, executor.runner.decoder
        executor.attach(executor.runner, flipper := BitFlips(executor.runner))
        engine = Engine.from_startup(startup, executor) if rank == 0 else None
        rng = random.Random(family)
        # The prompt repeats, so that lookup has drafts to offer.
        prompt = rng.choices(range(decoder.lm_head.vocab_size), k=PROMPT_TOKENS // 2) * 2
        requests = [Request("r", prompt, ANSWER_TOKENS, sampling=each) for each in SAMPLINGS]
        expected = [_serve(executor, engine, request) for request in requests]

        places = _places(executor.group.world_size, groups)
        present = [each for each in places if each not in WEIGHTS or weights_in(decoder, each)]
        flips, unseen_flips = (
            len(range(index, runs * per_run, len(TINY_SHAPES)))
            for per_run in (FLIPS_PER_RUN, UNSEEN_FLIPS_PER_RUN)
        )
        for place in rng.choices(present, k=flips) + [EXPERT_OUTPUT] * unseen_flips:
            faulty_rank, which = (
                rng.randrange(executor.group.world_size),
                rng.randrange(len(requests)),
            )
            step, own_rng = rng.randint(1, LAST_DAMAGED_STEP), random.Random(rng.random())
            with flipper.flipping(place, step, own_rng) if rank == faulty_rank else nullcontext():
                answers = _serve(executor, engine, requests[which])
            outcomes = (_outcome(answer, expected[which][0], faulty_rank) for answer in answers)
            counts[place][max(outcomes, key=OUTCOMES.index, default=HARMLESS)] += 1
    return counts


def _serve(executor: Executor, engine: Engine | None, request: Request) -> list[Answer]:
    """Run a request in each group, and return what their clients would get. A worker gets none."""
    if engine is None:
        executor.run_worker()
        return []
    answers = {str(group): Answer([], [], None) for group in range(len(engine.scheduler.groups))}
    for name in answers:
        engine.add_request(msgspec.structs.replace(request, id=name))
    while engine.has_unfinished_requests:
        for output in engine.step().outputs:
            tokens, logprobs, _ = answers[output.request_id]
            logprobs = [*logprobs, *output.logprobs[: len(output.tokens)]]
            answers[output.request_id] = Answer(tokens + output.tokens, logprobs, output.failure)
    engine.stop_workers()
    return list(answers.values())


def _outcome(answer: Answer, expected: Answer, faulty_rank: int) -> str:
    if answer.tokens != expected.tokens[: len(answer.tokens)]:
        return WRONG_TOKEN
    if answer.logprobs != expected.logprobs[: len(answer.logprobs)]:
        return WRONG_LOGPROB
    if answer.failure is None:
        return HARMLESS
    return NAMED if answer.failure.faulty_ranks == (faulty_rank,) else NOT_NAMED


if __name__ == "__main__":
    rank_main(_run_trials)
