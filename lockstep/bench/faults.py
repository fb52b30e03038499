"""The `faults` suites: flips bits in live ranks, and counts what the cross-check sees.

One to three ranks serve a tiny random model of each family, or one serves a real model. Each
trial damages one rank while a request decodes, and compares what comes out with the same request's
undamaged answer. With attention groups there are four ranks, and each group runs a copy of it.
"""

import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from lockstep.bench.bit_flips import (
    BETWEEN_KERNELS,
    BUFFERS,
    CACHES,
    DISPATCHES,
    MESSAGES,
    RESULTS,
    SHARDS,
    VERDICTS,
    WEIGHTS,
    BitFlips,
    Flip,
    flipping_message,
    weights_in,
)
from lockstep.bench.check_cost import natural_prompts
from lockstep.bench.client import BenchError
from lockstep.bench.context import BenchContext
from lockstep.bench.on_ranks import Load, rank_main, run_on_ranks
from lockstep.bench.report import Row, Table
from lockstep.bench.shapes import TINY_SHAPES
from lockstep.bench.synthetic import write_random
from lockstep.collectives.group import Group
from lockstep.model.loading import hub
from lockstep.ranks.engine import Engine
from lockstep.ranks.options import Options
from lockstep.ranks.step import Executor
from lockstep.scheduler.request import Failure, Request, SamplingParams

RANKS, RANKS_IN_GROUPS = (1, 2, 3), 4
FLIPS_PER_RUN = 200
MOST_TRIES = 50  # To flip a bit in one place.
SHARE_OF_SEVERAL = 1 / 3
ALL, SEVERAL = "All", "Of those, several bits at once"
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
    """Flip bits 200 times for each run."""
    models = tiny_models(bench)
    return [_table(bench, models, ranks, 1) for ranks in RANKS]


def group_faults_suite(bench: BenchContext) -> list[Table]:
    """Do the same in attention groups of two ranks, and of one."""
    models = tiny_models(bench)
    return [_table(bench, models, RANKS_IN_GROUPS, groups) for groups in (2, 4)]


def model_faults_suite(bench: BenchContext) -> list[Table]:
    """Do the same on one rank of the benchmark's model, in its own format and in int4."""
    own = {"model": bench.model, "threads": bench.threads}
    return [_table(bench, [own, own | {"quantization": "int4"}], 1, 1)]


def tiny_models(bench: BenchContext) -> list[dict[str, Any]]:
    """Write a model of each family, and return the `Options` that serve them."""
    folder = Path(bench.stack.enter_context(tempfile.TemporaryDirectory()))
    for family, fields in TINY_SHAPES.items():
        (folder / family).mkdir()
        fp8, with_mtp = family in FP8_FAMILIES, family == "glm4_moe"
        write_random(folder / family, fields | {"model_type": family}, fp8, with_mtp)
    return [
        {"model": str(folder / family), "threads": 1, **OPTIONS.get(family, {})}
        for family in TINY_SHAPES
    ]


def _places(ranks: int, groups: int) -> tuple[str, ...]:
    between = (*BUFFERS, *MESSAGES) if ranks > 1 else ()
    own = *WEIGHTS, CACHES, *RESULTS, BETWEEN_KERNELS, VERDICTS
    return (
        *own,
        *between,
        *(SHARDS if ranks > groups else ()),
        *(DISPATCHES if groups > 1 else ()),
    )


def _table(bench: BenchContext, models: list[dict[str, Any]], ranks: int, groups: int) -> Table:
    counts = run_on_ranks(__name__, ranks, models=models, runs=bench.runs, groups=groups)

    def row(place: str) -> Row:
        own = Counter(counts.get(place))
        return {"Place": place, "Flips": own.total(), **{each: own[each] for each in OUTCOMES}}

    where = f"one of {ranks} ranks" if ranks > 1 else "a rank that is alone"
    where += f" in {groups} attention groups" if groups > 1 else ""
    rows = [*map(row, (*_places(ranks, groups), ALL, SEVERAL))]
    return Table(f"Flipped bits, on {where}.", rows)


@torch.inference_mode()
def _run_trials(
    load: Load, models: list[dict[str, Any]], runs: int, groups: int
) -> dict[str, Counter[str]]:
    """Every rank goes through the same seeded trials. Only rank 0 learns their outcomes."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for index, model in enumerate(models):
        options = Options(
            **model, num_drafts=2, max_seq_len=64, max_batch_size=1, enable_prefix_caching=False,
            data_parallel_size=groups, kernels="native",
        )  # fmt: skip
        startup, executor = load(options)
        group, decoder = executor.group, executor.runner.decoder
        executor.attach(executor.runner, flipper := BitFlips(executor.runner))
        engine = Engine.from_startup(startup, executor) if group.rank == 0 else None
        rng = random.Random(index)
        # The prompt repeats, so that lookup has drafts to offer.
        prompt = _prompt(options.model, decoder.lm_head.vocab_size, rng) * 2
        requests = [Request("r", prompt, ANSWER_TOKENS, sampling=each) for each in SAMPLINGS]
        expected = [_serve(executor, engine, request) for request in requests]

        places = _places(group.world_size, groups)
        present = [each for each in places if each not in WEIGHTS or weights_in(decoder, each)]
        for place in rng.choices(present, k=len(range(index, runs * FLIPS_PER_RUN, len(models)))):
            for _ in range(MOST_TRIES):
                faulty_rank, which = rng.randrange(group.world_size), rng.randrange(len(requests))
                several = rng.random() < SHARE_OF_SEVERAL
                flip = Flip(place, rng.randint(1, LAST_DAMAGED_STEP), several, rng.random())
                serve = partial(_serve, executor, engine, requests[which])
                if outcome := _try(group, flipper, flip, faulty_rank, serve, expected[which]):
                    break
            else:
                raise BenchError(f"no bit could be flipped in {options.model}: {place}")
            for row in (place, ALL, *[SEVERAL] * several):
                counts[row][outcome] += 1
    return counts


def _try(
    group: Group,
    flipper: BitFlips,
    flip: Flip,
    faulty_rank: int,
    serve: Callable[[], list[Answer]],
    expected: list[Answer],
) -> str | None:
    """Return one trial's outcome, or None if the request ended before any bit had flipped."""
    if flip.place in MESSAGES:
        with flipping_message(group, flip, faulty_rank) as blamed:
            serve()
        # Nothing says what the ranks would make of a damaged message that got through.
        return NAMED if blamed == [faulty_rank] else NOT_NAMED if blamed else WRONG_TOKEN
    with flipper.flipping(flip) if group.rank == faulty_rank else nullcontext():
        answers = serve()
    if not group.all_gather_bytes(b"yes" * flipper.has_flipped)[faulty_rank]:
        return None
    outcomes = (outcome_of(answer, expected[0], faulty_rank) for answer in answers)
    return max(outcomes, key=OUTCOMES.index, default=HARMLESS)


def _prompt(model: str, vocab_size: int, rng: random.Random) -> list[int]:
    """Return real text for a model that has a tokenizer, since only that has real outliers."""
    if (hub.fetch_config_files(model) / "tokenizer.json").exists():
        return natural_prompts(model, 1)[0][: PROMPT_TOKENS // 2]
    return rng.choices(range(vocab_size), k=PROMPT_TOKENS // 2)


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


def outcome_of(answer: Answer, expected: Answer, faulty_rank: int) -> str:
    if answer.tokens != expected.tokens[: len(answer.tokens)]:
        return WRONG_TOKEN
    if answer.logprobs != expected.logprobs[: len(answer.logprobs)]:
        return WRONG_LOGPROB
    if answer.failure is None:
        return HARMLESS
    return NAMED if answer.failure.faulty_ranks == (faulty_rank,) else NOT_NAMED


if __name__ == "__main__":
    rank_main(_run_trials)
