"""Loads a tile of quantised weights, exactly, in the dtype in which it is multiplied.

A GEMM of few rows is limited by the instructions that this takes, so values are not converted.
Their bits are moved into those of a bfloat16, which one product or difference then corrects.
Every load is of four bytes or more, since Triton loads nothing smaller ahead.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.pairs import (
    NEGATIVE_ZEROS,
    ONES,
    mask_and_flip,
    multiply_add,
    permute,
    to_values,
)
from lockstep.model.quantization import encodings

# The parts of `WeightFormat.code`.
E2M1_VALUES = tl.constexpr(encodings.E2M1_VALUES.code)
E4M3_VALUES = tl.constexpr(encodings.E4M3_VALUES.code)
INT4_VALUES = tl.constexpr(encodings.INT4_VALUES.code)
INT8_VALUES = tl.constexpr(encodings.INT8_VALUES.code)
FLOAT32_SCALES = tl.constexpr(encodings.FLOAT32_SCALES.code)
BFLOAT16_SCALES = tl.constexpr(encodings.BFLOAT16_SCALES.code)
FLOAT16_SCALES = tl.constexpr(encodings.FLOAT16_SCALES.code)
E8M0_SCALES = tl.constexpr(encodings.E8M0_SCALES.code)
PAIRED_SCALES = tl.constexpr(encodings.PAIRED_SCALES.code)
# Where a pair of bfloat16 values holds the bits of two E4M3 values, and of two FP4 values. They
# are then themselves times 2^-120, and times 2^-126.
E4M3_BITS, FP4_BITS = tl.constexpr(0x87F087F0 - 2**32), tl.constexpr(0x81C081C0 - 2**32)
TWO_TO_118, TWO_TO_120 = (tl.constexpr((127 + power << 7) * 0x10001) for power in (118, 120))
MINUS_ONES, MINUS_128 = tl.constexpr(0xBF80BF80 - 2**32), tl.constexpr(0xC300C300 - 2**32)
# E8M0 scales are multiplied by 2 to this power. So those from 2^-102 to 2^31 give exact weights,
# smaller ones lose less than 2^-100, and larger ones give infinity.
E8M0_POWER, E8M0_REST = tl.constexpr(96), tl.constexpr(2.0 ** (126 - 96))


@triton.jit
def _pair_bytes(
    a: tl.tensor, b: tl.tensor, SELECTORS: tl.constexpr, INTERPRETED: tl.constexpr
) -> tl.tensor:
    """Make a word of each byte of `a` and that of `b`, as SELECTORS says for the first bytes."""
    first = permute(a, b, SELECTORS, INTERPRETED)
    second = permute(a, b, SELECTORS + 0x1111, INTERPRETED)
    third = permute(a, b, SELECTORS + 0x2222, INTERPRETED)
    fourth = permute(a, b, SELECTORS + 0x3333, INTERPRETED)
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))


@triton.jit
def _load_field(scales: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return words whose lowest bits are the bytes from `offset` on."""
    words = tl.load(scales.to(tl.pointer_type(tl.int32)) + (offset >> 2), mask, 0)
    return words >> (offset & 3) * 8


@triton.jit
def _load(
    rows: tl.tensor, mask: tl.tensor, step: tl.tensor, END: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Load the COUNT items of a step from rows that have END."""
    at = step * COUNT + tl.arange(0, COUNT)[None, :]
    if END % COUNT:
        mask &= at < END
    return tl.load(rows + at, mask, 0)


@triton.jit
def _for_each_pair(by_group: tl.tensor, TILE_K: tl.constexpr) -> tl.tensor:
    COLUMNS: tl.constexpr = by_group.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    repeated = tl.broadcast_to(by_group[:, :, None], (COLUMNS, GROUPS, TILE_K // 2 // GROUPS))
    return tl.reshape(repeated, (COLUMNS, TILE_K // 2))


@triton.jit
def load_weights(
    rows: tl.tensor,
    mask: tl.tensor,
    step: tl.tensor,
    dtype: tl.constexpr,
    FORMAT_CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALES_OFFSET: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    TILE_K: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """Load a step's values, less any zero points. A row's padding is read too.

    FP4 values are multiplied by their groups' scales, a product that bfloat16 holds exactly, and
    have yet to be multiplied by `fp4_factors`.
    """
    VALUES: tl.constexpr = FORMAT_CODE & 15
    BITS: tl.constexpr = 8 if VALUES == E4M3_VALUES else 8 if VALUES == INT8_VALUES else 4
    SCALES: tl.constexpr = FORMAT_CODE >> 4 & 7
    GROUPS: tl.constexpr = (IN_FEATURES + GROUP_SIZE - 1) // GROUP_SIZE
    scales, groups = rows + SCALES_OFFSET, tl.arange(0, (TILE_K + GROUP_SIZE - 1) // GROUP_SIZE)
    group = step * TILE_K // GROUP_SIZE + groups[None, :]
    has_group = mask & (group < GROUPS) if IN_FEATURES % TILE_K else mask
    zero_points = tl.zeros((rows.shape[0], 1), tl.int32)
    if FORMAT_CODE >> 7:
        past_scales = GROUPS * (4 if SCALES == FLOAT32_SCALES else 2)
        zero_points = _load_field(scales, past_scales + group, has_group) << 24 >> 24

    if VALUES == E4M3_VALUES and NATIVE_FP8:
        codes = _load(rows, mask, step, SCALES_OFFSET, TILE_K).to(tl.float8e4nv, bitcast=True)
        # By way of float32, since the conversion from float16 is a slow instruction.
        values = codes.to(tl.float16).to(tl.float32).to(dtype)
    elif BITS == 8:
        halves = rows.to(tl.pointer_type(tl.uint16))
        two = _load(halves, mask, step, SCALES_OFFSET // 2, TILE_K // 2).to(tl.int32)
        pairs = permute(two, two, 0x9180, INTERPRETED)
        if VALUES == E4M3_VALUES:
            pairs = multiply_add(pairs << 4 & E4M3_BITS, TWO_TO_120, NEGATIVE_ZEROS, INTERPRETED)
        else:  # From 128 on, bfloat16 counts in ones. The sign bit makes -256 of -128.
            low = mask_and_flip(pairs, 0x7F007F, 0x43004300, INTERPRETED)
            high = mask_and_flip(pairs, 0x800080, MINUS_128, INTERPRETED)
            pairs = multiply_add(low, ONES, high, INTERPRETED)
            if FORMAT_CODE >> 7:
                bits = zero_points.to(tl.float32).to(tl.int32, bitcast=True)
                both = _for_each_pair(permute(bits, bits, 0x3232, INTERPRETED), TILE_K)
                pairs = multiply_add(both, MINUS_ONES, pairs, INTERPRETED)
        values = to_values(pairs, dtype)
    else:
        words = _load(
            rows.to(tl.pointer_type(tl.int32)), mask, step, SCALES_OFFSET // 4, TILE_K // 8
        )
        if VALUES == INT4_VALUES:  # The flipped sign bit adds 8 to the 128.
            pairs = _pair_bytes(words, words >> 4, 0x4400, INTERPRETED)
            pairs = mask_and_flip(pairs, 0xF000F, 0x43084308, INTERPRETED)
            offsets = _for_each_pair((zero_points + 8) * 0x10001 + MINUS_128, TILE_K)
            pairs = multiply_add(pairs, ONES, offsets, INTERPRETED)
        else:
            pairs = _pair_bytes(words << 4, words, 0xC480, INTERPRETED) << 2 & FP4_BITS
            factors = _for_each_pair(
                _fp4_scales(scales, group, has_group, SCALES, INTERPRETED), TILE_K
            )
            pairs = multiply_add(pairs, factors, NEGATIVE_ZEROS, INTERPRETED)
        values = to_values(pairs, dtype)
    return values


@triton.jit
def _fp4_scales(
    scales: tl.tensor,
    group: tl.tensor,
    mask: tl.tensor,
    SCALES: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """Return pairs of each group's scale, times a power of two that keeps the products normal."""
    if SCALES == E8M0_SCALES:
        exponents = (_load_field(scales, group, mask) & 0xFF) + E8M0_POWER
        pairs = tl.minimum(exponents, 255) * 0x800080
    else:
        codes = _load_field(scales, 4 + group, mask)
        pairs = permute(codes, codes, 0x8080, INTERPRETED) << 4 & E4M3_BITS
        pairs = multiply_add(pairs, TWO_TO_120, NEGATIVE_ZEROS, INTERPRETED)
        pairs = multiply_add(pairs, TWO_TO_118, NEGATIVE_ZEROS, INTERPRETED)
    return pairs


@triton.jit
def fp4_factors(scales: tl.tensor, mask: tl.tensor, SCALES: tl.constexpr) -> tl.tensor:
    """Return what the sums of each row of an FP4 weight must be multiplied by."""
    if SCALES == E8M0_SCALES:
        factors = tl.full(mask.shape, E8M0_REST, tl.float32)
    else:
        factors = tl.load(scales.to(tl.pointer_type(tl.float32)), mask, 0.0) * 2.0 ** (126 - 118)
    return factors


@triton.jit
def load_scales(
    scales: tl.tensor,
    is_odd: tl.tensor,
    step: tl.tensor,
    FIRST: tl.constexpr,
    mask: tl.tensor,
    SCALES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Load, as float32, the scales of the group that has a step's input number FIRST.

    `is_odd` is 1 for the second row of a pair.
    """
    SIZE: tl.constexpr = 4 if SCALES == FLOAT32_SCALES else 1 if SCALES == E8M0_SCALES else 2
    if TILE_K * SIZE % (4 * GROUP_SIZE) == 0:  # Each step has whole words, so shifts are constant.
        scales += step * (TILE_K * SIZE // GROUP_SIZE)
        offset = FIRST // GROUP_SIZE * SIZE
    else:
        offset = (step * TILE_K + FIRST) // GROUP_SIZE * SIZE
    if SCALES == PAIRED_SCALES:
        even = scales - is_odd * WEIGHT_STRIDE
        low = _load_field(even, offset, mask) & 0xFFFF
        bits = _load_field(even + WEIGHT_STRIDE, offset, mask) << 16 | low
    else:
        bits = _load_field(scales, offset, mask)
    if SCALES == BFLOAT16_SCALES:
        bits <<= 16
    elif SCALES == E8M0_SCALES:
        bits = (bits & 0xFF) << 23
    if SCALES == FLOAT16_SCALES:
        factors = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        factors = bits.to(tl.float32, bitcast=True)
    return factors
