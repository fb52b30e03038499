"""The parts of the `runtime` term that are bounds. `test_allocation.py` has the exact ones."""

import pytest

from lockstep.ranks.preflight.runtime_overhead import runtime_parts
from tests.ranks.preflight.plans import (
    MIB,
    planned,
    planned_on_cpu,
)


def parts_of(plan, rank=0):
    return runtime_parts(plan.sizes, rank)


def test_cuda_graphs_are_counted_unless_they_are_turned_off():
    graphed, eager = planned(), planned(enforce_eager=True)
    # The graphs for 32, 64, 128, 256 and 512 rows each keep a full batch's logits.
    logits = 5 * 32 * (151936 // 4) * 4
    assert parts_of(graphed)["graphs"] > 256 * MIB + logits
    assert parts_of(eager) == parts_of(graphed) | {"graphs": 0}


@pytest.mark.parametrize("plan_for", [planned, planned_on_cpu])
def test_only_several_ranks_need_a_communicator(plan_for):
    assert parts_of(plan_for("small", ranks=1))["communicator"] == 0
    assert parts_of(plan_for("small", ranks=2))["communicator"] > 0


@pytest.mark.parametrize("plan_for", [planned, planned_on_cpu])
def test_a_larger_step_needs_more_working_memory(plan_for):
    small, large = (parts_of(plan_for("small", max_prefill_tokens=n)) for n in (4096, 8192))
    # Each further row has at least its 10 experts' activations, 512 wide in bfloat16.
    assert large["workspace"] - small["workspace"] >= 4096 * 10 * 512 * 2
    assert large["temporaries"] >= 8192 * 2048 * 4


def test_on_a_cpu_only_rank_0_holds_requests_and_grammars():
    plan = planned_on_cpu()
    leader, worker = parts_of(plan, 0), parts_of(plan, 1)
    assert leader.keys() - worker.keys() == {"requests", "grammar_tables", "grammars"}
    assert leader["grammars"] > 320 * MIB
    assert leader["requests"] > 0 and leader["grammar_tables"] > 0
    assert plan.breakdown(0).runtime == sum(leader.values())


def test_the_queues_tokens_are_limited_on_every_device():
    assert planned().sizes.max_queue_tokens == 64 * 262_144
    assert planned_on_cpu().sizes.max_queue_tokens == 524_288
