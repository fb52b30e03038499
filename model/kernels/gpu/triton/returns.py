"""The routed return's slots. See `ReturnPacker`. `hashes` is the slots' memory as int64."""

import triton
import triton.language as tl

from lockstep.collectives import routed_return
from lockstep.model.kernels.gpu.triton.bits import weighted_sum

NONE = tl.constexpr(routed_return.NONE)
TILE = tl.constexpr(1024)


@triton.jit(do_not_specialize=["count", "num_placed", "capacity", "slots", "group_size", "rank"])
def route_returns(
    sent: tl.tensor,
    received: tl.tensor,
    overflowed: tl.tensor,
    ids: tl.tensor,
    count: int,
    num_placed: int,
    capacity: int,
    slots: int,
    group_size: int,
    rank: int,
) -> None:
    """Grid: (ranks, 2), for what goes to that rank and what comes from it.

    Each group has `count` choices.
    """
    other, is_sent, world_size = tl.program_id(0), tl.program_id(1) == 0, tl.num_programs(0)
    sender, group = tl.where(is_sent, rank, other), tl.where(is_sent, other, rank) // group_size
    filled = tl.zeros((), tl.int32)
    for first in range(0, count, TILE):
        at = first + tl.arange(0, TILE)
        expert = tl.load(ids + group * count + at, at < count, NONE)
        is_placed = (expert >= 0) & (expert < num_placed)
        # The inverse of `shard_range`. Rank 0's program also takes the masked choices.
        owner = tl.where(is_placed, ((expert + 1) * world_size - 1) // num_placed, 0)
        is_written = (owner == sender) & (at < count)
        is_taken = is_written & is_placed
        places = filled + tl.cumsum(is_taken.to(tl.int32), 0) - 1
        filled += tl.sum(is_taken.to(tl.int32), 0)
        has_slot, slot = is_taken & (places < capacity), other * slots + places
        if is_sent:
            tl.store(sent + slot, group * count + at, has_slot)
        else:
            tl.store(received + at, tl.where(has_slot, slot, NONE), is_written)
            tl.store(overflowed + at, is_taken & (places >= capacity), is_written)
    if is_sent:
        for first in range(tl.minimum(filled, capacity), slots, TILE):
            unused = first + tl.arange(0, TILE)
            tl.store(sent + other * slots + unused, NONE, unused < slots)


@triton.jit
def _seal(
    source: tl.tensor, target: tl.tensor, choice: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return an output's hash, which is odd, and copy the output to any `target`."""
    total = choice.to(tl.int64)
    for first in tl.static_range(0, WIDTH, TILE):
        columns = first + tl.arange(0, TILE)
        words = tl.load(source + columns, columns < WIDTH, 0)
        if target is not None:
            tl.store(target + columns, words, columns < WIDTH)
        total += weighted_sum(words.to(tl.uint32, bitcast=True).to(tl.int64), columns)
    return total << 1 | 1


@triton.jit
def _hash_index(slot: tl.tensor, capacity: int, slots: int, WIDTH: tl.constexpr) -> tl.tensor:
    return (slot - slot % slots + capacity) * (WIDTH // 2) + slot % slots


@triton.jit(do_not_specialize=["capacity", "slots"])
def pack_returns(
    sent: tl.tensor,
    hashes: tl.tensor,
    outputs: tl.tensor,
    choices: tl.tensor,
    capacity: int,
    slots: int,
    WIDTH: tl.constexpr,
) -> None:
    """Grid: (ranks * slots,). A slot that stays empty gets a hash that no output has."""
    slot = tl.program_id(0).to(tl.int64)
    choice, sealed = tl.load(choices + slot), tl.zeros((), tl.int64)
    if choice != NONE:
        sealed = _seal(outputs + choice.to(tl.int64) * WIDTH, sent + slot * WIDTH, choice, WIDTH)
    tl.store(hashes + _hash_index(slot, capacity, slots, WIDTH), sealed)


@triton.jit(do_not_specialize=["code", "first_choice", "capacity", "slots"])
def check_returns(
    alarms: tl.tensor,
    out: tl.tensor,
    words: tl.tensor,
    hashes: tl.tensor,
    routes: tl.tensor,
    code: int,
    first_choice: int,
    capacity: int,
    slots: int,
    ALARM_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Grid: (routes,). They are those that were sent, or with `out` those that were received."""
    index = tl.program_id(0).to(tl.int64)
    route = tl.load(routes + index).to(tl.int64)
    if route != NONE:
        if out is None:
            slot, choice = index, route
            sealed = _seal(words + slot * WIDTH, None, choice, WIDTH)
        else:
            slot, choice = route, first_choice + index
            sealed = _seal(words + slot * WIDTH, out + index * WIDTH, choice, WIDTH)
        is_wrong = sealed != tl.load(hashes + _hash_index(slot, capacity, slots, WIDTH))
        tl.atomic_max(alarms + choice // TOP_K * ALARM_STRIDE, code, is_wrong, sem="relaxed")
