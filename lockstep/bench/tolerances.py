"""The `tolerances` suite: what the checks of products make of honest rows, and of small errors."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import msgspec
import torch
from torch import Tensor

from lockstep.bench.check_cost import natural_prompts
from lockstep.bench.context import BenchContext
from lockstep.bench.faults import SAMPLINGS, tiny_models
from lockstep.bench.on_ranks import Load, rank_main, run_on_ranks
from lockstep.bench.packed import FORMATS, in_format
from lockstep.bench.report import Row, Table
from lockstep.model.decoder import Decoder
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import ANY_MATRIX, Alarm, AlarmWord, Experts, PackedWeight
from lockstep.model.records import find_all
from lockstep.ranks.crosscheck.drills import glitching
from lockstep.ranks.engine import Engine
from lockstep.ranks.options import Options
from lockstep.scheduler.request import Request

REQUESTS_PER_RUN, AT_ONCE = 2000, 50
LONG_TOKENS, LONG_ANSWER = 4000, 32
TAPPED_TOKENS = 40  # More rows than a replayed step has.
GLITCHES_PER_MATRIX = 100


def tolerances_suite(bench: BenchContext) -> list[Table]:
    """Serve mixed requests on tiny models, and a long real prompt in each format."""
    mixed = run_on_ranks(
        __name__, 1, models=tiny_models(bench), count=bench.runs * REQUESTS_PER_RUN
    )
    honest: list[Row] = [{"Load": "Mixed requests, tiny models", **mixed["honest"]}]
    missed: list[Row] = []
    for name in bench.formats or FORMATS:
        model, quantization = in_format(bench, name)
        own = {"model": model, "quantization": quantization, "threads": bench.threads}
        found = run_on_ranks(__name__, 1, models=[own], count=0)
        honest.append({"Load": f"A long prompt, {name}", **found["honest"]})
        missed.append({"Format": name, **found["missed"]})
    return [
        Table("Undamaged requests, and what was computed again.", honest),
        Table("The largest error in one result that was missed, over its row's RMS.", missed),
    ]


@torch.inference_mode()
def _measure(load: Load, models: list[dict[str, Any]], count: int) -> dict[str, Any]:
    """Serve `count` mixed requests, or else a long prompt."""
    totals: dict[str, int] = defaultdict(int)
    for index, model in enumerate(models):
        options = Options(**model, kernels="native", max_seq_len=256 if count else 4096)
        engine = Engine.from_startup(*load(options))
        decoder = engine.executor.runner.decoder
        if count:
            own = len(range(index, count, len(models)))
            requests = list(_mixed(own, decoder.lm_head.vocab_size, random.Random(index)))
        else:
            prompt = natural_prompts(options.model, 1)[0]
            requests = [Request("long", prompt[:LONG_TOKENS], LONG_ANSWER)]
        for first in range(0, len(requests), AT_ONCE):
            rows, failures = _serve(engine, requests[first : first + AT_ONCE])
            totals["Rows"] += rows
            totals["Failed"] += failures
        totals["Requests"] += len(requests)
        weights = find_all(PackedWeight, (decoder.stack, decoder.lm_head))
        totals["Products again"] += _recomputed([w.known.alarm for w in weights if w.known])
        totals["Heads again"] += _recomputed([m.alarm for m in decoder.mixers if m.alarm])
    return {"honest": totals, "missed": None if count else _largest_missed(engine, prompt)}


def _mixed(count: int, vocab_size: int, rng: random.Random) -> Iterator[Request]:
    """Prompts share their beginnings, and some repeat themselves so that there are drafts."""
    shared = rng.choices(range(vocab_size), k=100)
    for number in range(count):
        own = rng.choices(range(vocab_size), k=rng.randint(1, 50)) * rng.randint(1, 2)
        sampling = msgspec.structs.replace(rng.choice(SAMPLINGS), seed=number)
        prompt = shared[: rng.choice([0, rng.randrange(100)])] + own
        yield Request(str(number), prompt, rng.randint(1, 32), sampling=sampling)


def _serve(engine: Engine, requests: list[Request]) -> tuple[int, int]:
    """Return the rows that were computed, and the requests that failed."""
    rows = failures = 0
    for request in requests:
        engine.add_request(request)
    while engine.has_unfinished_requests:
        step = engine.step()
        rows += step.plan.first_rows.item(-1)
        failures += sum(bool(output.failure) for output in step.outputs)
    return rows, failures


def _recomputed(alarms: list[Alarm]) -> int:
    return sum(int(alarm.words[AlarmWord.RECOMPUTED]) for alarm in alarms)


def _largest_missed(engine: Engine, prompt: list[int]) -> dict[str, float]:
    """Flip single bits in each matrix's results for real inputs, and return the worst by kind."""
    ops, rng = engine.executor.runner.ops, random.Random(0)
    largest: dict[str, float] = defaultdict(float)
    for kind, weight, x in _real_inputs(engine, engine.executor.runner.decoder, prompt):
        assert weight.known
        alarm = Alarm.at(torch.zeros(1, 1, dtype=torch.int64), 1)
        own = replace(weight, known=replace(weight.known, alarm=alarm))
        for _ in range(GLITCHES_PER_MATRIX):
            row, column = rng.choice(x)[None], rng.randrange(weight.out_features)
            sound = _multiply(ops, row, own)
            with glitching(alarm, 1 << rng.randrange(32), ANY_MATRIX, 0, column):
                error = (_multiply(ops, row, own) - sound)[column].abs()
            if not alarm.rows.item():
                largest[kind] = max(largest[kind], float(error / sound.square().mean().sqrt()))
            alarm.rows.zero_()
    return largest


def _multiply(ops: Kernels, row: Tensor, weight: PackedWeight) -> Tensor:
    with patch.object(ops, "_scratch", defaultdict(lambda: torch.empty(1, weight.out_features))):
        return ops.linear(row, weight)[0]


def _real_inputs(
    engine: Engine, decoder: Decoder, prompt: list[int]
) -> list[tuple[str, PackedWeight, Tensor]]:
    """Return each matrix with the rows that a prompt gives it. One expert stands for a layer's."""
    ops, found = decoder.stack.ops, []
    linear, experts = ops.linear, ops.experts

    def tapped_linear(x: Tensor, weight: PackedWeight, name: str = "linear") -> Tensor:
        kind = "LM head" if weight is decoder.lm_head.weight else "Other matrices"
        found.append((kind, replace(weight, next_part=None), x.clone()))
        return linear(x, weight, name)

    def tapped_experts(x: Tensor, ids: Tensor, weights: Tensor, own: Experts) -> Tensor:
        index, known, data = int(ids[0, 0]), own.gate_up.known, own.gate_up.data
        assert known
        known = replace(known, answers=known.answers[index], output_sums=known.output_sums[index])
        weight = replace(own.gate_up, data=data[index], out_features=data.shape[1], bias=None)
        found.append(("Experts", replace(weight, known=known), x.clone()))
        return experts(x, ids, weights, own)

    engine.scheduler.reset_prefix_cache()
    with patch.multiple(ops, linear=tapped_linear, experts=tapped_experts):
        _serve(engine, [Request("tapped", prompt[:TAPPED_TOKENS], 1)])
    return found


if __name__ == "__main__":
    rank_main(_measure)
