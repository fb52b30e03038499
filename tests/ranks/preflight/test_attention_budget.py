"""The chunks that models of real sizes get, and that a real engine's bits survive them."""

import pytest

from lockstep.scheduler.prefill_budget import PrefillBudget
from lockstep.scheduler.request import Request
from tests.ranks.preflight.plans import model_sizes, planned, planned_on_cpu
from tests.support.rig import Rig, prompt


def chunk(plan, start):
    config = plan.sizes.scheduler_config()
    return PrefillBudget(config.prefill_budget, config.attention_budget).max_rows(start)


@pytest.mark.parametrize(
    ("name", "flops"),
    [
        ("V3", 61 * 2 * 128 * (576 + 512)),
        ("80B", 12 * 4 * 16 * 256),  # Its other 36 layers are recurrent.
        ("V4", 20 * 2 * 64 * 128 // 4 + 23 * 4 * 64 * 512 // 128),
    ],
)
def test_the_cost_of_attention_follows_from_the_shapes(name, flops):
    assert model_sizes(name)().footprint.attention_flops == flops


def test_only_a_long_context_shortens_a_chunk():
    v3 = planned("V3", ranks=32)
    assert [chunk(v3, start) for start in (0, 8192, 100_000)] == [8192, 5402, 586]
    assert chunk(planned("V3", ranks=32, step_timeout=120), 100_000) == 1170
    assert chunk(planned("80B"), 250_000) == 8192
    on_cpu = planned_on_cpu("V3", gib=128, ranks=32, attention_replicas=32)
    assert [chunk(on_cpu, start) for start in (0, 100_000)] == [1024, 7]
    assert chunk(planned("V3", ranks=32, attention_replicas=8), 100_000) > 4 * 570


@pytest.mark.parametrize("model", ["v3", "v4", "qwen"])
def test_shrinking_chunks_change_no_bit(request, model, monkeypatch):
    folder = request.getfixturevalue(model)
    requests = [Request("long", prompt(150), 4), Request("short", prompt(9, seed=1), 4)]
    options = {"speculative": "auto", "ssm_h_dtype": "f16-pool" if model == "qwen" else "f32"}
    whole = Rig(folder, **options)
    cost = whole.plan.sizes.inputs.model.footprint.layer_attention_flops
    monkeypatch.setattr("lockstep.ranks.preflight.attention_budget.CPU_FLOPS", 40 * cost)
    cut = Rig(folder, **options)
    assert cut.bits(requests) == whole.bits(requests)
    assert cut.scheduler.stats().steps > whole.scheduler.stats().steps + 10
