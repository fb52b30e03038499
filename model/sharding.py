"""Which heads and columns of a dense layer each rank of a replica computes.

Only outputs are divided, so no sum crosses ranks and the bits are those of one rank. Shards may
differ in size, and the last rank's is always the largest.
"""

from functools import cache
from typing import NamedTuple

from torch import Tensor

from lockstep.collectives.expert_placement import shard_range
from lockstep.model.kernels.types import ANSWER_TILE


class Shard(NamedTuple):
    """One rank's part of some equal `units`. Where ranks outnumber units, some have the same."""

    by_rank: tuple[range, ...]
    tp_rank: int
    units: int

    @property
    def own(self) -> range:
        return self.by_rank[self.tp_rank]

    @property
    def is_exclusive(self) -> bool:
        """Whether each unit is on one rank only."""
        return sum(map(len, self.by_rank)) == self.units

    def columns(self, width: int) -> tuple[range, ...]:
        """Return each rank's columns of a row in which the units lie end to end."""
        unit = width // self.units
        return tuple(range(each.start * unit, each.stop * unit) for each in self.by_rank)

    def of(self, whole: Tensor) -> Tensor:
        """Return this rank's part of the first dimension."""
        own = self.columns(len(whole))[self.tp_rank]
        return whole[own.start : own.stop]


class HeadShards(NamedTuple):
    """A rank's heads, and the KV heads that they read."""

    heads: Shard
    kv_heads: Shard

    @property
    def within_kv_head(self) -> Shard:
        """Which of each of its KV heads' heads the rank has."""
        size = self.heads.units // self.kv_heads.units
        spans = (range(own.start % size, (own.stop - 1) % size + 1) for own in self.heads.by_rank)
        return Shard(tuple(spans), self.heads.tp_rank, size)


@cache
def shard_units(count: int, tp_rank: int, tp_size: int) -> Shard:
    return Shard(tuple(_at_least_one(count, r, tp_size) for r in range(tp_size)), tp_rank, count)


def shard_outputs(outputs: int, tp_rank: int, tp_size: int) -> Shard:
    """Divide a matrix's outputs, between whole tiles where there are enough of those."""
    in_tiles = outputs % ANSWER_TILE == 0 and outputs >= tp_size * ANSWER_TILE
    return shard_units(outputs // ANSWER_TILE if in_tiles else outputs or 1, tp_rank, tp_size)


@cache
def shard_heads(num_heads: int, num_kv_heads: int, tp_rank: int, tp_size: int) -> HeadShards:
    """Divide the KV heads. With more ranks than those, each one's ranks divide its heads."""
    kv_heads = shard_units(num_kv_heads, tp_rank, tp_size)
    size, heads = num_heads // num_kv_heads, []
    for rank, own in enumerate(kv_heads.by_rank):
        place, sharing = rank - kv_heads.by_rank.index(own), kv_heads.by_rank.count(own)
        part, first = _at_least_one(len(own) * size, place, sharing), own.start * size
        heads.append(range(first + part.start, first + part.stop))
    return HeadShards(Shard(tuple(heads), tp_rank, num_heads), kv_heads)


def _at_least_one(count: int, rank: int, ranks: int) -> range:
    own = shard_range(count, rank, ranks)
    return own or range(own.start, own.start + 1)
