"""The check that the plan still fits once the weights are loaded."""

import pytest
from msgspec.structs import replace

from lockstep.model.errors import ModelError
from lockstep.ranks.preflight.post_load import check_after_load
from tests.ranks.preflight.plans import (
    planned,
    planned_on_cpu,
)


def assert_needs_exactly(plan, needed):
    """The check passes with `needed` bytes free beside rank 1's weights, and with no fewer."""
    weights = plan.breakdown(1).weights
    enough = replace(plan.sizes.inputs.memories[1], free=weights + needed)
    check_after_load(plan, 1, weights, enough)
    with pytest.raises(ModelError, match="After loading, rank 1 needs"):
        check_after_load(plan, 1, weights, replace(enough, free=enough.free - 1))
    with pytest.raises(ModelError, match="After loading, rank 1 needs"):
        check_after_load(plan, 1, weights + 1, enough)


def test_a_gpu_must_still_hold_every_term():
    plan = planned("small")
    breakdown = plan.breakdown(1)
    assert breakdown.kv > 0
    assert_needs_exactly(plan, breakdown.total - breakdown.weights)


def test_a_cpu_need_not_hold_the_kv_blocks_that_are_still_unwritten():
    plan = planned_on_cpu()
    breakdown = plan.breakdown(1)
    assert breakdown.kv > 0
    assert_needs_exactly(plan, breakdown.total - breakdown.weights - breakdown.kv)
