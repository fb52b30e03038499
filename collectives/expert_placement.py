"""Which rank holds which experts, and how their outputs come back together.

Every rank has every row and computes the same routing, so dispatch moves nothing: a rank runs the
choices that fall in its share. Combine is one sum whose shape depends on the row count alone.
"""

import heapq

# Each expert's weighted output is rounded to a multiple of this before any sum. Sums of such
# multiples are exact in float64 up to 2**25, so neither placement nor a transport's order can
# change a bit of them, and a NaN still spreads.
GRID = 2.0**-28


def shard_range(count: int, rank: int, world_size: int) -> range:
    """A contiguous share of `count` things. Shares differ in size by at most one."""
    return range(count * rank // world_size, count * (rank + 1) // world_size)


def rows_by_rank(load: list[int], order: list[int] | None, world_size: int) -> list[int]:
    """Each rank holds its `shard_range` of `order`, which by default is the experts by number."""
    placed = [load[expert] for expert in order] if order else load
    return [
        sum(placed[n] for n in shard_range(len(load), rank, world_size))
        for rank in range(world_size)
    ]


def balanced_placement(load: list[int], world_size: int) -> list[int]:
    """An order whose shares have about equal load: the busiest expert first, to the idlest rank."""
    room = [len(shard_range(len(load), rank, world_size)) for rank in range(world_size)]
    held: list[list[int]] = [[] for _ in room]
    idlest = [(0, rank) for rank in range(world_size)]
    for expert in sorted(range(len(load)), key=lambda expert: -load[expert]):
        rows, rank = heapq.heappop(idlest)
        held[rank].append(expert)
        if len(held[rank]) < room[rank]:
            heapq.heappush(idlest, (rows + load[expert], rank))
    order = [expert for experts in held for expert in sorted(experts)]
    # With few experts to a rank, this can come out worse than leaving them be.
    plain = list(range(len(load)))
    return min(plain, order, key=lambda each: max(rows_by_rank(load, each, world_size)))
