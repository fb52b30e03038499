"""Copies a rank's columns into and out of the buffer that the ranks gather.

See `Kernels.pack_shard`. The values are viewed as integers, and `checksums` is `packed` as int64.
"""

import triton
import triton.language as tl

from lockstep.model.evidence.fields import LayerField
from lockstep.model.kernels.gpu.triton.alarm import CODE, STRIDE
from lockstep.model.kernels.gpu.triton.bits import weighted_sum

TILE_WORDS = tl.constexpr(1024)
SENT, RECEIVED = tl.constexpr(LayerField.SENT.value), tl.constexpr(LayerField.RECEIVED.value)


@triton.jit
def _copy_and_sum(
    target: tl.tensor, source: tl.tensor, width: tl.tensor, stored: tl.tensor, WIDEST: tl.constexpr
) -> tl.tensor:
    total = tl.program_id(0).to(tl.int64) + 1
    for first in tl.static_range(0, WIDEST, TILE_WORDS):
        columns = first + tl.arange(0, TILE_WORDS)
        words = tl.load(source + columns, columns < width, 0)
        tl.store(target + columns, words, columns < stored)
        total += weighted_sum(words.to(tl.int64), columns)
    return total


@triton.jit
def pack_shard(
    packed: tl.tensor,
    checksums: tl.tensor,
    shard: tl.tensor,
    SHARD_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PACKED_STRIDE: tl.constexpr,
    CHECKSUMS_STRIDE: tl.constexpr,
) -> None:
    """Grid: (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    target, source = packed + row * PACKED_STRIDE, shard + row * SHARD_STRIDE
    total = _copy_and_sum(target, source, WIDTH, WIDTH, WIDTH)
    tl.store(checksums + row * CHECKSUMS_STRIDE, total)


@triton.jit(do_not_specialize=["own"])
def unpack_shards(
    alarms: tl.tensor,
    words: tl.tensor,
    out: tl.tensor,
    packed: tl.tensor,
    checksums: tl.tensor,
    bounds: tl.tensor,
    own: int,
    WIDTH: tl.constexpr,
    WIDEST: tl.constexpr,
    PACKED_STRIDE: tl.constexpr,
    CHECKSUMS_STRIDE: tl.constexpr,
) -> None:
    """Grid: (rows, shards)."""
    row, shard = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at = shard * tl.num_programs(0) + row
    first, width = tl.load(bounds + 2 * shard), tl.load(bounds + 2 * shard + 1)
    # Of ranks that have the same columns, only the first one's are kept.
    stored = tl.where(tl.load(bounds + 2 * shard - 2, shard > 0, -1) == first, 0, width)
    target, source = out + row * WIDTH + first, packed + at * PACKED_STRIDE
    total = _copy_and_sum(target, source, width, stored, WIDEST)
    if alarms is not None:
        code = tl.load(words + CODE) + tl.where(shard == own, SENT, RECEIVED)
        is_wrong = total != tl.load(checksums + at * CHECKSUMS_STRIDE)
        tl.atomic_max(alarms + row * tl.load(words + STRIDE), code, is_wrong, sem="relaxed")
