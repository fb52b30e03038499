"""Ranks that share out the heads give one rank's bits, and name the sender of wrong bytes."""

import pytest
import torch

from lockstep.collectives.order import Kind
from tests.ranks.crosscheck.test_faults import GREEDY, SAMPLED, blame_of
from tests.support.cluster import Cluster
from tests.support.faults import damage_collective
from tests.support.rig import alone, by_block, workload
from tests.support.selection import quick_if


@pytest.mark.parametrize(
    ("family", "ranks", "replicas"),
    [
        quick_if(family == "granitemoehybrid", family, *layout)
        for family in ("glm4_moe", "qwen3_next", "granitemoehybrid", "deepseek_v4")
        for layout in ((5, 1), (4, 2))  # The models have four heads.
    ],
)
def test_more_ranks_than_heads_and_replicas_give_one_ranks_bits(tiny_of, family, ranks, replicas):
    cluster = Cluster(
        tiny_of(family), ranks, "everything", dtype="bfloat16", attention_replicas=replicas
    )
    assert cluster.bits(workload()) == alone(str(tiny_of(family)), "bfloat16")


@pytest.mark.parametrize(
    "options", [{"quantization": "int4"}, {"kv_cache_dtype": "fp8"}], ids=["int4", "FP8 cache"]
)
def test_uneven_shards_of_quantised_weights_and_caches_do_too(glm, options):
    bits = Cluster(glm, 3, "batched", dtype="bfloat16", **options).bits(workload())
    assert bits == alone(str(glm), "bfloat16", **options)


def test_each_rank_caches_only_its_own_heads(granite):
    def kv_heads(**options):
        cluster = Cluster(granite, 2, **options)
        return [by_block(cluster.decoder(rank).mixers[0])[0].shape[1] for rank in range(2)]

    assert kv_heads() == kv_heads(kernels="torch", attention_replicas=1) == [1, 1]
    assert kv_heads(attention_replicas=2) == kv_heads(kernels="torch") == [2, 2]


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize("as_sent", [True, False], ids=["as sent", "as received"])
@pytest.mark.parametrize("nth", [0, 3], ids=["heads", "columns"])
def test_a_damaged_shard_names_the_rank_at_which_it_was_damaged(granite, kernels, as_sent, nth):
    cluster = Cluster(granite, 3, kernels=kernels, attention_replicas=1)
    damage_collective(cluster, 1, Kind.SHARDS, as_sent, nth, byte=17)
    answer = cluster.run([GREEDY])["r"]
    assert len(answer.tokens) == 1
    assert blame_of(answer) == f"Rank 1 went wrong in the exchange of outputs in layer {nth // 2}"


@torch.inference_mode()
def test_a_damaged_cache_names_its_rank_though_all_ranks_then_agree(granite):
    cluster = Cluster(granite, 2, block_size=4)
    assert len(cluster.run([SAMPLED])["r"].tokens) == 6
    cluster.decoder(1).mixers[1].cache.values.view(torch.int16).bitwise_xor_(64)
    answer = cluster.run([SAMPLED])["r"]  # It hits the prefix cache.
    assert blame_of(answer) == "Rank 1 went wrong in attention, at or before layer 1"
