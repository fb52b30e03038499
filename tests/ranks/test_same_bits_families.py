"""The same bits for the families without a fixture of their own, and with an FP8 KV cache."""

import pytest

from tests.support.checkpoints import MORE_FAMILIES
from tests.support.cluster import Cluster
from tests.support.rig import REPLAYS, VARIATIONS, alone, varied, workload
from tests.support.selection import quick_if

# Each of these has a kind of layer that no other family has.
WITH_OWN_LAYERS = ("mistral", "minimax_m2", "gpt_oss", "glm_moe_dsa", "nemotron_h")
WITH_OWN_LAYERS += ("glm5_next_text",)


@pytest.mark.parametrize(
    ("family", "variation"),
    [
        quick_if(variation.startswith("everything"), family, variation)
        for family in WITH_OWN_LAYERS
        for variation in VARIATIONS | (REPLAYS if family in ("gpt_oss", "glm5_next_text") else {})
    ],
)
def test_a_request_gives_the_same_bits_however_it_is_run(tiny_of, family, variation):
    rig = varied(tiny_of(family), "bfloat16", variation)
    assert rig.bits(workload()) == alone(str(tiny_of(family)), "bfloat16")
    stats = rig.scheduler.stats()
    if variation.startswith("everything"):
        assert stats.preemptions and stats.prefix_hits and stats.draft_tokens


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        quick_if(family in WITH_OWN_LAYERS and ranks == 3, family, ranks)
        for family in MORE_FAMILIES
        for ranks in (3, 4)
    ],
)
def test_any_number_of_ranks_gives_one_ranks_bits(tiny_of, family, ranks):
    bits = Cluster(tiny_of(family), ranks, dtype="bfloat16").bits(workload())
    assert bits == alone(str(tiny_of(family)), "bfloat16")


@pytest.mark.parametrize("family", ["nemotron_h", "gpt_oss"])
def test_self_speculation_skips_whole_layers_and_changes_no_bit(tiny_of, family):
    rig = varied(tiny_of(family), "bfloat16", "one draft", speculative="self")
    assert rig.bits(workload()) == alone(str(tiny_of(family)), "bfloat16")
    assert rig.scheduler.stats().accepted_tokens


@pytest.mark.parametrize(
    ("family", "variation"),
    [
        quick_if(variation == "everything", family, variation)
        for family in ("glm4_moe", "deepseek_v32", "deepseek_v4")
        for variation in VARIATIONS
    ],
)
def test_an_fp8_cache_has_bits_of_its_own_however_it_is_run(tiny_of, family, variation):
    folder = str(tiny_of(family))
    bits = varied(folder, "bfloat16", variation, kv_cache_dtype="fp8").bits(workload())
    assert bits == alone(folder, "bfloat16", kv_cache_dtype="fp8")
    assert bits["long"] != alone(folder, "bfloat16")["long"]
