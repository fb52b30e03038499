"""Copies routed rows into and out of the buffer that the ranks gather. See `RowCopier`.

All tensors are views as words of one size. A row's fields lie side by side in `packed`.
"""

import triton
import triton.language as tl

TILE_WORDS = tl.constexpr(1024)


@triton.jit
def _copy(target: tl.tensor, source: tl.tensor, WORDS: tl.constexpr) -> None:
    words = tl.program_id(1) * TILE_WORDS + tl.arange(0, TILE_WORDS)
    tl.store(target + words, tl.load(source + words, words < WORDS, 0), words < WORDS)


@triton.jit(do_not_specialize=["first_packed", "first_row"])
def pack_rows(
    packed: tl.tensor,
    hidden: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    first_packed: int,
    first_row: int,
    HIDDEN: tl.constexpr,
    ROUTING: tl.constexpr,
    POSITION: tl.constexpr,
) -> None:
    """Grid: (rows, tiles of words). The last three are the fields' numbers of words."""
    row = tl.program_id(0).to(tl.int64) + first_row
    packed += (row - first_row + first_packed) * (HIDDEN + 2 * ROUTING + POSITION)
    _copy(packed, hidden + row * HIDDEN, HIDDEN)
    _copy(packed + HIDDEN, ids + row * ROUTING, ROUTING)
    _copy(packed + HIDDEN + ROUTING, weights + row * ROUTING, ROUTING)
    _copy(packed + HIDDEN + 2 * ROUTING, positions + row * POSITION, POSITION)


@triton.jit(do_not_specialize=["packed_rows", "own_group"])
def unpack_rows(
    hidden: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    packed: tl.tensor,
    own_hidden: tl.tensor,
    own_ids: tl.tensor,
    own_weights: tl.tensor,
    own_positions: tl.tensor,
    packed_rows: int,
    own_group: int,
    HIDDEN: tl.constexpr,
    ROUTING: tl.constexpr,
    POSITION: tl.constexpr,
) -> None:
    """Grid: (a group's rows, tiles of words, groups). Each group has `packed_rows` in `packed`."""
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(2)
    to, is_own = group * tl.num_programs(0) + row, group == own_group
    at = packed + (group * packed_rows + row) * (HIDDEN + 2 * ROUTING + POSITION)
    _copy(hidden + to * HIDDEN, tl.where(is_own, own_hidden + row * HIDDEN, at), HIDDEN)
    at += HIDDEN
    _copy(ids + to * ROUTING, tl.where(is_own, own_ids + row * ROUTING, at), ROUTING)
    at += ROUTING
    _copy(weights + to * ROUTING, tl.where(is_own, own_weights + row * ROUTING, at), ROUTING)
    at += ROUTING
    _copy(positions + to * POSITION, tl.where(is_own, own_positions + row * POSITION, at), POSITION)
