"""Which rank holds which experts.

A placement is a list of expert ids, of which each rank holds one contiguous shard.
"""

import heapq


def shard_range(count: int, rank: int, world_size: int) -> range:
    """Return a rank's contiguous shard of `count` items. Shards differ in size by at most one."""
    return range(count * rank // world_size, count * (rank + 1) // world_size)


def rows_by_rank(load: list[int], placement: list[int] | None, world_size: int) -> list[int]:
    """Sum `load`, the rows routed to each expert, over each rank's experts.

    Without a `placement`, the experts are in the order of their ids.
    """
    placed = [load[expert] for expert in placement] if placement else load
    shards = (shard_range(len(load), rank, world_size) for rank in range(world_size))
    return [sum(placed[shard.start : shard.stop]) for shard in shards]


def balanced_placement(load: list[int], world_size: int) -> list[int]:
    """Return a placement whose shards have about equal load.

    The busiest expert that is left always goes to the least loaded rank that still has room.
    """
    shard_sizes = [len(shard_range(len(load), rank, world_size)) for rank in range(world_size)]
    shards: list[list[int]] = [[] for _ in shard_sizes]
    least_loaded = [(0, rank) for rank in range(world_size)]
    for expert in sorted(range(len(load)), key=lambda expert: -load[expert]):
        rows, rank = heapq.heappop(least_loaded)
        shards[rank].append(expert)
        if len(shards[rank]) < shard_sizes[rank]:
            heapq.heappush(least_loaded, (rows + load[expert], rank))
    greedy = [expert for shard in shards for expert in sorted(shard)]
    # With few experts on each rank, the greedy placement can be worse than the default one.
    default = list(range(len(load)))
    return min(default, greedy, key=lambda each: max(rows_by_rank(load, each, world_size)))
