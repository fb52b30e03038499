import pytest

from lockstep.scheduler.request import Request
from tests.support.rig import VARIATIONS, Rig, alone, prompt, varied, workload
from tests.support.selection import quick_if

QUICK = {"batched", "preemption", "cache hits", "everything"}


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("variation", [quick_if(name in QUICK, name) for name in VARIATIONS])
def test_a_request_gives_the_same_bits_however_it_is_run(tiny, dtype, variation):
    rig = varied(tiny, dtype, variation)
    assert rig.bits(workload()) == alone(str(tiny), dtype)
    stats, options = rig.scheduler.stats(), VARIATIONS[variation]
    assert bool(stats.preemptions) == ("kv_tokens" in options)
    assert bool(stats.prefix_hits) == ("enable_prefix_caching" in options)
    assert bool(stats.draft_tokens) == ("drafts" in options)
    if "drafts" in options and rig.executor.runner.decoder.drafter:
        assert 20 < stats.accepted_tokens < stats.draft_tokens - 20


@pytest.mark.parametrize(
    "family",
    [
        "glm4_moe",
        *(quick_if(False, f) for f in ("qwen3_next", "gpt_oss", "glm_moe_dsa", "deepseek_v4")),
    ],
)
def test_replaying_a_steps_calls_changes_no_bit(tiny_of, family, monkeypatch):
    rig = varied(tiny_of(family), "bfloat16", "everything, replayed")
    replayed = rig.bits(workload())
    assert len(rig.executor.runner.ops._replay.recordings) > 3
    monkeypatch.setattr("lockstep.model.kernels.cpu.ops.MAX_ROWS", 0)
    assert varied(tiny_of(family), "bfloat16", "everything, replayed").bits(workload()) == replayed


def test_a_cache_hit_changes_no_draft(glm):
    """The drafter's cache depends on the next token, which here differs just past a block."""
    first, second = Request("a", [*prompt(16), 3, 4], 1), Request("b", [*prompt(16), 5, 6], 1)
    states = []
    for requests in ([second], [first, second]):
        rig = Rig(glm, speculative="mtp", num_drafts=1, block_size=4)
        rig.run(requests[:-1])
        rig.add(second)
        rig.executor.step(plan := rig.scheduler.schedule().plan)
        blocks = rig.scheduler.sequence("b").blocks[:4]
        states.append(rig.executor.runner.decoder.mixers[-1].cache.values[blocks])
    assert plan.entry(0).start == 12
    assert states[0].equal(states[1])
