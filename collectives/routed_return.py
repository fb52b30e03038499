"""Where the experts' outputs go in a routed return, which sends each to its own row's group.

It is an all-to-all in which every rank sends every other the same number of slots. That number
follows from the number of rows alone. Routing chooses what goes into the slots, and may overflow.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.collectives.attention_groups import AttentionGroups

# A rank has slots for this many times its even share of a group's choices, and beyond that for
# this many standard deviations of a random one.
SKEW, DEVIATIONS = 1.5, 5
HASH_BYTES = 8
NONE = -1


class ReturnShape(NamedTuple):
    """What one rank sends to another: rows of outputs, and behind them rows with their hashes."""

    capacity: int
    hash_rows: int

    @classmethod
    def of(
        cls, rows: int, top_k: int, num_placed: int, world_size: int, row_bytes: int
    ) -> "ReturnShape":
        """`rows` are those of one attention group."""
        local = -(-num_placed // world_size)
        mean = rows * top_k * local / num_placed
        capacity = math.ceil(SKEW * mean + DEVIATIONS * math.sqrt(mean))
        capacity = min(capacity, rows * min(top_k, local))
        return cls(capacity, -(-HASH_BYTES * capacity // (row_bytes - HASH_BYTES)))

    @property
    def slots(self) -> int:
        return self.capacity + self.hash_rows


def fits_hashes(row_bytes: int) -> bool:
    return row_bytes % HASH_BYTES == 0 and row_bytes > HASH_BYTES


class ReturnRoutes(NamedTuple):
    """A choice is one row's choice of one expert. Those of all groups are numbered together."""

    shape: ReturnShape
    top_k: int
    first_choice: int  # Of this rank's group.
    sent: Tensor  # [ranks * slots]: the choice in each slot that this rank sends, or NONE.
    received: Tensor  # [own choices]: the slot in which each comes back, or NONE.
    overflowed: Tensor  # [own choices]: whether it found no slot.


def route_returns(
    expert_ids: Tensor, num_placed: int, shape: ReturnShape, groups: AttentionGroups, rank: int
) -> ReturnRoutes:
    """Fill each rank's slots in the order of the choices. `expert_ids` are those of all groups."""
    world_size, (capacity, _) = groups.num_groups * groups.size, shape
    # The inverse of `shard_range`. A masked row's -1 stays -1.
    owners = ((expert_ids.view(groups.num_groups, -1) + 1) * world_size - 1) // num_placed

    is_local = owners == rank
    places = is_local.cumsum(1) - 1
    choices = torch.arange(owners.numel(), dtype=torch.int32, device=owners.device)
    sent = choices.new_full((groups.num_groups, shape.slots + 1), NONE)  # The last takes the rest.
    places = places.where(is_local & (places < capacity), shape.slots)
    sent = sent.scatter_(1, places, choices.view_as(owners))[:, None, :-1]

    own = owners[groups.group_of(rank)]
    is_from = own == torch.arange(world_size, device=own.device)[:, None]
    places = (is_from.cumsum(1) * is_from).sum(0) - 1
    overflowed = places >= capacity
    received = (own * shape.slots + places).where((places >= 0) & ~overflowed, NONE)
    sent, first = sent.expand(-1, groups.size, -1).flatten(), groups.group_of(rank) * len(own)
    return ReturnRoutes(shape, expert_ids.shape[1], first, sent, received, overflowed)
