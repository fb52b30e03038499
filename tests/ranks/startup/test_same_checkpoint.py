"""How the checkpoints of hosts that hold different shards are compared."""

import pytest

from lockstep.model.errors import ModelError
from lockstep.ranks.startup.same_checkpoint import Holding, compare_holdings


def compare(*holdings):
    return compare_holdings("checkpoint", [Holding(*holding) for holding in holdings])


def test_each_header_that_a_rank_lacks_is_sent_once():
    first, second = {"all": "1", "a": "2"}, {"all": "1", "b": "3"}
    assert compare((first, "v1"), (first, "v1"), (second, None)) == {0: ["a"], 2: ["b"]}


def test_a_shard_that_only_two_workers_share_is_compared():
    with pytest.raises(ModelError, match="rank 1 and rank 2 have different contents in b"):
        compare(({"a": "1"}, None), ({"b": "2"}, None), ({"b": "3"}, None))


def test_commits_must_agree_only_if_some_shard_cannot_be_compared():
    assert compare(({"a": "1"}, "v1"), ({"a": "1"}, "v2")) == {}
    with pytest.raises(ModelError, match="commits v1 and v2"):
        compare(({"a": "1", "b": "2"}, "v1"), ({"a": "1", "c": "3"}, "v2"))
