"""Checks every row of a GEMM's results. A tile is [columns, rows].

In a tile that is less than half full, the second half repeats the first, and the two must have the
same bits. Otherwise each tile of columns leaves its rows' sums, and its share of what they must
come to. The last to arrive adds those up. See `KnownAnswers`.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.alarm import RECOMPUTED, raise_alarm
from lockstep.model.kernels.gpu.triton.arrivals import arrives_last
from lockstep.model.kernels.types import ROW_SUMS

# For each row and tile of columns: the sum, the share of the expected sum, and their squares.
SUM, EXPECTED, SQUARES = map(tl.constexpr, range(ROW_SUMS))
NUM_SUMS = tl.constexpr(ROW_SUMS)
STEP_INPUTS, STEP_TILES = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def is_rounding(error: tl.tensor, size: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    """Tensor cores may truncate, so an error can grow with every term. This bounds that."""
    bound = (TERMS / 2 + 64) * 2.0**-24 * size
    return (tl.abs(error) <= bound) & (bound < float("inf"))


@triton.jit
def has_copies(num_real: tl.tensor, TILE_ROWS: tl.constexpr) -> tl.tensor:
    return num_real < TILE_ROWS // 2  # The probe row takes one more lane.


@triton.jit
def lanes_of(num_real: tl.tensor, TILE_ROWS: tl.constexpr, CHECKS: tl.constexpr) -> tl.tensor:
    """Return which of a tile's rows each of its lanes computes."""
    lanes = tl.arange(0, TILE_ROWS)
    if CHECKS:
        lanes = tl.where(has_copies(num_real, TILE_ROWS), lanes % (TILE_ROWS // 2), lanes)
    return lanes


@triton.jit
def compare_copies(
    results: tl.tensor, rows: tl.tensor, is_real: tl.tensor, alarms: tl.tensor, words: tl.tensor
) -> None:
    """Raise the alarm for each real row whose results differ from those half a tile further on."""
    HALF: tl.constexpr = results.shape[1] // 2
    bits = tl.reshape(results.to(tl.int32, bitcast=True), (results.shape[0], 2, HALF))
    first, second = tl.split(tl.permute(bits, (0, 2, 1)))
    own_rows = tl.max(tl.reshape(tl.where(is_real, rows, -1), (2, HALF)), 0)
    differs = tl.max((first != second).to(tl.int32), 0) != 0
    raise_alarm(alarms, words, own_rows, differs & (own_rows >= 0))


@triton.jit
def is_last_and_doubtful(
    sums: tl.tensor,
    squares: tl.tensor,
    inputs: tl.tensor,
    is_real: tl.tensor,
    places: tl.tensor,
    tile: tl.tensor,
    counter: tl.tensor,
    output_sums: tl.tensor,
    words: tl.tensor,
    IN_FEATURES: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Leave a tile's sums. If it is the last, return whether any row's error is beyond rounding.

    `inputs` points at each row's inputs, and `places` at its [TILES, NUM_SUMS] values.
    """
    terms = tl.zeros((inputs.shape[0], STEP_INPUTS), tl.float32)
    for first in range(tile * STEP_INPUTS, IN_FEATURES, TILES * STEP_INPUTS):
        k = first + tl.arange(0, STEP_INPUTS)[None, :]
        x = tl.load(inputs[:, None] + k, is_real[:, None] & (k < IN_FEATURES), 0.0)
        terms += x.to(tl.float32) * tl.load(output_sums + k, k < IN_FEATURES, 0.0)
    own = places + tile * NUM_SUMS
    tl.store(own + SUM, sums, is_real)
    tl.store(own + EXPECTED, tl.sum(terms, 1), is_real)
    tl.store(own + SQUARES, squares + tl.sum(terms * terms, 1) / 64, is_real)
    doubts = tl.zeros((), tl.int32)
    if arrives_last(counter, TILES):
        found = tl.zeros((inputs.shape[0], STEP_TILES), tl.float32)
        expected, sizes = tl.zeros_like(found), tl.zeros_like(found)
        for first in range(0, TILES, STEP_TILES):
            tiles = first + tl.arange(0, STEP_TILES)[None, :]
            at, mask = places[:, None] + tiles * NUM_SUMS, is_real[:, None] & (tiles < TILES)
            found += tl.load(at + SUM, mask, 0.0, cache_modifier=".cg")
            expected += tl.load(at + EXPECTED, mask, 0.0, cache_modifier=".cg")
            sizes += tl.load(at + SQUARES, mask, 0.0, cache_modifier=".cg")
        error, total, size = tl.sum(found - expected, 1), tl.sum(expected, 1), tl.sum(sizes, 1)
        is_sound = is_rounding(error, tl.sqrt(size) + tl.abs(total), IN_FEATURES)
        # A row that is not finite to begin with would be computed again in every GEMM.
        doubts = tl.sum((~is_sound & (tl.abs(total) < float("inf"))).to(tl.int32), 0)
        tl.atomic_add(words + RECOMPUTED, tl.sum(is_real.to(tl.int64), 0), doubts > 0, "relaxed")
    return doubts > 0


@triton.jit
def differs_from_first(
    sums: tl.tensor, is_real: tl.tensor, places: tl.tensor, tile: tl.tensor
) -> tl.tensor:
    """Return which rows of a tile that was computed again had another sum the first time."""
    first = tl.load(places + tile * NUM_SUMS + SUM, is_real, 0.0, cache_modifier=".cg")
    return is_real & (first != sums) & ((first == first) | (sums == sums))
