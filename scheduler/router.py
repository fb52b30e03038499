"""Chooses the attention group in which a waiting sequence starts."""

from lockstep.scheduler.group_scheduler import GroupScheduler
from lockstep.scheduler.sequence import Sequence

# A cache hit outweighs one more running sequence for every so many of its tokens. So a long prefix
# draws a request to its group, but a chat template's few tokens do not draw all requests to one.
HIT_TOKENS_PER_SEQUENCE = 16


def route(sequence: Sequence, groups: list[GroupScheduler]) -> GroupScheduler | None:
    """Return the group that has given the sequence its blocks, or None if it must wait.

    That is the group with its longest cached prefix, or else the least loaded. It waits for a
    busy step only in a group that has more of it cached than any which could start it now. So
    prompts spread over the groups, and run side by side.
    """
    hits = {
        group: group.prefix_cache.hit_length(sequence) if len(groups) > 1 else 0
        for group in groups
        if group.is_open
    }
    best_hit_now = max((hit for group, hit in hits.items() if group.has_room), default=None)
    if best_hit_now is None:
        return None

    def cost(group: GroupScheduler) -> tuple[int, int, int]:
        load = HIT_TOKENS_PER_SEQUENCE * len(group.running)
        return load - hits[group], group.prompt_rows, -group.block_pool.num_free

    candidates = (group for group, hit in hits.items() if group.has_room or hit > best_hit_now)
    for group in sorted(candidates, key=cost):
        if not group.has_room:
            return None
        if group.prefix_cache.allocate(sequence):
            return group
    return None
