from itertools import product

import pytest

from lockstep.model.sharding import shard_heads, shard_outputs


@pytest.mark.parametrize(("kv_heads", "group"), list(product([1, 2, 3, 8], [1, 2, 5, 16])))
def test_every_head_is_on_a_rank_that_has_its_kv_head(kv_heads, group):
    for ranks in range(1, 20):
        shards = [shard_heads(kv_heads * group, kv_heads, rank, ranks) for rank in range(ranks)]
        assert {head for each in shards for head in each.heads.own} == set(range(kv_heads * group))
        last = shards[-1]
        for heads, own_kv in shards:
            assert {head // group for head in heads.own} == set(own_kv.own)
            assert len(heads.own) <= len(last.heads.own) and len(own_kv.own) <= len(
                last.kv_heads.own
            )
        assert last.heads.is_exclusive or ranks > kv_heads * group


@pytest.mark.parametrize(
    ("outputs", "ranks", "widths"),
    [(1024, 3, [320, 320, 384]), (128, 3, [42, 43, 43]), (70, 2, [35, 35]), (2, 3, [1, 1, 1])],
)
def test_outputs_are_cut_between_tiles_where_there_are_enough(outputs, ranks, widths):
    assert list(map(len, shard_outputs(outputs, 0, ranks).columns(outputs))) == widths
