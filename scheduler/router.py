"""Chooses the attention group in which a waiting sequence starts."""

import enum

from lockstep.scheduler.group_scheduler import GroupScheduler
from lockstep.scheduler.sequence import Sequence

# A cache hit outweighs one more running sequence for every so many of its tokens. So a long prefix
# draws a request to its group, but a chat template's few tokens do not draw all requests to one.
HIT_TOKENS_PER_SEQUENCE = 16


class Lack(enum.Enum):
    """Why a sequence cannot start in this step."""

    SLOT = enum.auto()
    ROWS = enum.auto()
    BLOCKS = enum.auto()


def route(sequence: Sequence, groups: list[GroupScheduler]) -> GroupScheduler | Lack:
    """Return the group that has given the sequence its blocks, or what it must wait for.

    That is the group with its longest cached prefix, or else the least loaded. It waits for a
    busy step only in a group that has more of it cached than any which could start it now. So
    prompts spread over the groups, and run side by side.
    """
    has_rows = {group: group.has_rows_for(sequence) for group in groups if group.is_open}
    if not any(has_rows.values()):
        return Lack.ROWS if has_rows else Lack.SLOT
    hits = {
        group: group.prefix_cache.hit_length(sequence) if len(groups) > 1 else 0
        for group in has_rows
    }
    best_hit_now = max(hit for group, hit in hits.items() if has_rows[group])

    def cost(group: GroupScheduler) -> tuple[int, int, int]:
        load = HIT_TOKENS_PER_SEQUENCE * len(group.running)
        return load - hits[group], group.prompt_rows, -group.block_pool.num_free

    candidates = (group for group, hit in hits.items() if has_rows[group] or hit > best_hit_now)
    for group in sorted(candidates, key=cost):
        if not has_rows[group]:
            return Lack.ROWS
        if group.prefix_cache.allocate(sequence):
            return group
    return Lack.BLOCKS
