"""The flags that a refusal suggests."""

import random
import re

import msgspec

from lockstep.cli.arguments import build_parser, options_from
from lockstep.ranks.options import Options
from lockstep.ranks.preflight import report
from lockstep.ranks.preflight.available import DRIVER_BYTES, AvailableMemory
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.planner import make_plan
from tests.ranks.preflight.plans import (
    GIB,
    model_sizes,
    planned,
    random_inputs,
)


def suggested_lines(plan):
    return re.findall(r"^  (--.*)", report.refusal(plan), re.MULTILINE)


def with_flags(inputs, line):
    """Add a line of flags to the inputs, through the real command-line parser."""
    arguments = build_parser().parse_args(["serve", *line.split()])
    names = [flag.removeprefix("--").replace("-", "_") for flag in line.split()[::2]]
    given = {name: getattr(arguments, name) for name in names}
    vars(arguments).update(msgspec.structs.asdict(inputs.options) | given)
    memories = inputs.memories
    if arguments.ranks:
        memories = (min(memories, key=lambda memory: memory.free),) * arguments.ranks
    return PlanInputs(inputs.sizer, options_from(arguments), memories)


def test_the_flags_of_a_refusal_really_fit():
    rng, flags_seen = random.Random(0), set()
    for _ in range(150):
        inputs = random_inputs(rng)(int(2 ** rng.uniform(31, 34)))
        if (plan := make_plan(inputs)).fits:
            continue
        for line in suggested_lines(plan):
            assert make_plan(with_flags(inputs, line)).fits, line
            flags_seen.update(line.split()[::2])
    assert len(flags_seen) >= 8


def refused_batch_of_96(free):
    """Return inputs for four GPUs that are too small for their batch size."""
    memory = AvailableMemory("cuda", total=200 * GIB, free=free, process=DRIVER_BYTES)
    options = Options(speculative="off", max_batch_size=96, max_seq_len=4096, attention_replicas=4)
    inputs = PlanInputs(model_sizes("80B"), options, (memory,) * 4)
    assert not make_plan(inputs).fits
    return inputs


def test_a_suggestion_leaves_one_percent_of_free_memory_to_spare():
    at_64 = planned(max_batch_size=64, max_seq_len=4096)
    breakdown = at_64.breakdown(0)
    one_sequence = 4096 // 16 * at_64.sizes.inputs.block_bytes
    needed = breakdown.total - breakdown.kv + one_sequence

    barely = refused_batch_of_96(free=int(needed * 1.005))
    assert make_plan(with_flags(barely, "--max-batch-size 64")).fits
    assert "--max-batch-size 32" in suggested_lines(make_plan(barely))

    comfortably = refused_batch_of_96(free=int(needed * 1.015))
    assert "--max-batch-size 64" in suggested_lines(make_plan(comfortably))


def test_a_suggestion_leaves_a_useful_context():
    """A batch of 64 would fit here, but only with a context that is too short to be of use."""
    at_64 = planned(max_batch_size=64, max_seq_len=1024).breakdown(0)
    plan = planned(gib=(at_64.total - at_64.kv) / 0.9 / GIB, max_batch_size=256)
    inputs = plan.sizes.inputs
    cramped = make_plan(with_flags(inputs, "--max-batch-size 64"))
    assert cramped.fits and cramped.sizes.max_seq_len < 4096

    assert not plan.fits
    lines = [line for line in suggested_lines(plan) if "--max-seq-len" not in line]
    assert "--max-batch-size 32" in lines
    for line in lines:
        assert make_plan(with_flags(inputs, line)).sizes.max_seq_len >= 4096, line
