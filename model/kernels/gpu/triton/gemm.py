"""GEMMs with plain or quantised weights, and an optional activation.

Weights are row-major, [out_features, in_features]. Only TILE_ROWS depends on the number of rows,
and the K dimension is never split between programs. So a row's sums are always taken in the same
order, and its bits do not depend on the batch.

The weights are the left operand of each product. Hopper's wgmma needs 64 on the left but takes any
multiple of 8 on the right, so a tile of few rows does not fall back to mma.sync, which need not
round alike.

A weight with known answers gets its probe row in the first spare row after the real ones. A tile
has the same cost however many of its rows are used.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.bits import weighted_sum
from lockstep.model.kernels.types import ANSWER_TILE
from lockstep.model.quantization import encodings

TILE_COLUMNS = tl.constexpr(ANSWER_TILE)
# The parts of `WeightFormat.code`, which is 0 for unquantised weights.
E2M1_VALUES = tl.constexpr(encodings.E2M1_VALUES.code)
E4M3_VALUES = tl.constexpr(encodings.E4M3_VALUES.code)
INT4_VALUES = tl.constexpr(encodings.INT4_VALUES.code)
FLOAT32_SCALES = tl.constexpr(encodings.FLOAT32_SCALES.code)
BFLOAT16_SCALES = tl.constexpr(encodings.BFLOAT16_SCALES.code)
FLOAT16_SCALES = tl.constexpr(encodings.FLOAT16_SCALES.code)
E8M0_SCALES = tl.constexpr(encodings.E8M0_SCALES.code)
PAIRED_SCALES = tl.constexpr(encodings.PAIRED_SCALES.code)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, INTERPRETED: tl.constexpr) -> tl.tensor:
    """Return `acc + a @ b`, in float32.

    Triton's interpreter gets a float64 product instead. Its bf16 product is wrong, and its float32
    product rounds a row according to its place in the tile, which a GPU's does not.
    """
    if INTERPRETED:
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        acc += tl.dot(a, b, out_dtype=tl.float64).to(tl.float32)
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit
def _from_float16_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _decode_e4m3(byte: tl.tensor) -> tl.tensor:
    """In the bits of a float16, a smaller float is its value times a power of two."""
    return _from_float16_bits((byte & 0x7F) << 7 | (byte & 0x80) << 8) * 256.0


@triton.jit
def _load_values(rows: tl.tensor, k: tl.tensor, mask: tl.tensor, VALUES: tl.constexpr) -> tl.tensor:
    """Load quantised weights as exact float32 values, without their scales or zero points."""
    PER_BYTE: tl.constexpr = 2 if VALUES == E2M1_VALUES else 2 if VALUES == INT4_VALUES else 1
    byte = tl.load(rows + k // PER_BYTE, mask, 0).to(tl.int32)
    if VALUES == E2M1_VALUES:
        nibble = byte >> (k % 2 * 4)
        value = _from_float16_bits((nibble & 7) << 9 | (nibble & 8) << 12) * 16384.0
    elif VALUES == INT4_VALUES:
        value = ((byte >> (k % 2 * 4) & 15 ^ 8) - 8).to(tl.float32)
    elif VALUES == E4M3_VALUES:
        value = _decode_e4m3(byte)
    else:
        value = ((byte ^ 0x80) - 0x80).to(tl.float32)
    return value


@triton.jit
def _load_scales(
    at: tl.tensor,
    is_odd: tl.tensor,
    group: tl.tensor,
    mask: tl.tensor,
    SCALES: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Load one group's scales as float32, times the global scale if the format has one.

    The rows have their scales `at` these addresses, and `is_odd` is 1 for the second of a pair.
    """
    if SCALES == FLOAT32_SCALES:
        scales = tl.load(at.to(tl.pointer_type(tl.float32)) + group, mask, 0.0)
    elif SCALES == FLOAT16_SCALES:
        scales = tl.load(at.to(tl.pointer_type(tl.float16)) + group, mask, 0.0).to(tl.float32)
    elif SCALES == BFLOAT16_SCALES:
        bits = tl.load(at.to(tl.pointer_type(tl.int16)) + group, mask, 0).to(tl.int32)
        scales = (bits << 16).to(tl.float32, bitcast=True)
    elif SCALES == PAIRED_SCALES:
        low_at = (at - is_odd * WEIGHT_STRIDE).to(tl.pointer_type(tl.uint16)) + group
        low = tl.load(low_at, mask, 0).to(tl.int32)
        high = tl.load(low_at + WEIGHT_STRIDE // 2, mask, 0).to(tl.int32)
        scales = (high << 16 | low).to(tl.float32, bitcast=True)
    elif SCALES == E8M0_SCALES:
        scales = (tl.load(at + group, mask, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        global_scale = tl.load(at.to(tl.pointer_type(tl.float32)), mask, 0.0)
        scales = _decode_e4m3(tl.load(at + 4 + group, mask, 0).to(tl.int32)) * global_scale
    return scales


@triton.jit
def _load_zero_points(
    at: tl.tensor, group: tl.tensor, mask: tl.tensor, SCALES: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """Load one group's zero points as float32. They follow the scales that start `at`."""
    first = at + GROUPS * (4 if SCALES == FLOAT32_SCALES else 2)
    return tl.load(first + group, mask, 0).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _check_answer(acc: tl.tensor, is_probe: tl.tensor, answer: tl.tensor, wrong: tl.tensor) -> None:
    """Compare the hash of the probe's sums with the known one, or record it if there is none."""
    bits = tl.sum(tl.where(is_probe[:, None], acc.to(tl.int32, bitcast=True), 0), 0)
    found = weighted_sum(bits.to(tl.int64), tl.arange(0, TILE_COLUMNS)) << 1 | 1
    known = tl.load(answer)
    tl.store(answer, found, known == 0)
    tl.store(wrong, 1, (known != 0) & (known != found))


@triton.jit
def gemm_tile(
    x: tl.tensor,
    rows: tl.tensor,
    num_real: tl.tensor,
    weight: tl.tensor,
    tile: tl.tensor,
    bias: tl.tensor,
    answers: tl.tensor,
    probe: tl.tensor,
    wrong: tl.tensor,
    matrix: tl.tensor,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    SWIGLU: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    SQUARED_RELU: tl.constexpr,
    FORMAT_CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    SCALES_OFFSET: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_K: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Compute one tile of outputs, and return it with the indices of its columns.

    The first `num_real` of `rows` are real. `weight` is the `matrix`-th of those that the bias
    and the known answers are for.

    With SWIGLU the tile's columns alternate between gate and up, so the result is half as wide. For
    quantised weights a step of K lies within one group, so it needs one scale per column.
    """
    VALUES: tl.constexpr = FORMAT_CODE & 15
    SCALES: tl.constexpr = FORMAT_CODE >> 4 & 7
    HAS_ZERO_POINTS: tl.constexpr = FORMAT_CODE >> 7
    GROUPS: tl.constexpr = (IN_FEATURES + GROUP_SIZE - 1) // GROUP_SIZE
    tile_columns = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    if SWIGLU:
        column_mask = tile_columns // 2 < OUT_FEATURES
        weight_rows = tile_columns // 2 + tile_columns % 2 * OUT_FEATURES
    else:
        column_mask, weight_rows = tile_columns < OUT_FEATURES, tile_columns
    k = tl.arange(0, TILE_K)
    row_mask = tl.arange(0, TILE_ROWS) < num_real
    if probe is not None:
        is_probe = tl.arange(0, TILE_ROWS) == num_real
        starts = tl.where(is_probe, probe, x + rows.to(tl.int64) * IN_FEATURES)
        if IN_FEATURES % 8 == 0 and not INTERPRETED:
            # The compiler loses sight of the alignment here, and would stop pipelining the loads.
            starts = tl.multiple_of(starts, 16)
        x_pointers = starts[None, :] + k[:, None]
        row_mask |= is_probe
    else:
        x_pointers = x + rows.to(tl.int64)[None, :] * IN_FEATURES + k[:, None]
    w_pointers = weight + weight_rows.to(tl.int64)[:, None] * WEIGHT_STRIDE
    acc = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
    for first in range(0, IN_FEATURES, TILE_K):
        k_mask = first + k < IN_FEATURES
        inputs = tl.load(x_pointers + first, k_mask[:, None] & row_mask[None, :], 0.0)
        mask = column_mask[:, None] & k_mask[None, :]
        if FORMAT_CODE:
            at, in_tile = w_pointers + SCALES_OFFSET, column_mask[:, None]
            group = first // GROUP_SIZE
            w = _load_values(w_pointers, first + k[None, :], mask, VALUES)
            if HAS_ZERO_POINTS:  # The difference is exact even in bfloat16.
                w -= _load_zero_points(at, group, in_tile, SCALES, GROUPS)
            is_odd = weight_rows[:, None] % 2
            scales = _load_scales(at, is_odd, group, in_tile, SCALES, WEIGHT_STRIDE)
            acc += dot(w.to(inputs.dtype), inputs, tl.zeros_like(acc), INTERPRETED) * scales
        else:
            acc = dot(tl.load(w_pointers + k[None, :] + first, mask, 0.0), inputs, acc, INTERPRETED)
    acc = tl.trans(acc)
    if bias is not None:
        bias += matrix * (OUT_FEATURES * (2 if SWIGLU else 1))
        acc += tl.load(bias + weight_rows, column_mask, 0.0)[None, :]
    if probe is not None:  # noqa: SIM102 (only the outer test is made when compiling)
        if num_real < TILE_ROWS:
            tiles = (OUT_FEATURES * (2 if SWIGLU else 1) + TILE_COLUMNS - 1) // TILE_COLUMNS
            _check_answer(acc, is_probe, answers + 2 * (matrix * tiles + tile) + 1, wrong + matrix)
    if SWIGLU:
        gate, up = tl.split(tl.reshape(acc, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        if LIMIT is not None:
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = gate * tl.sigmoid(ALPHA * gate) * (up + UP_OFFSET)
        columns = tile * (TILE_COLUMNS // 2) + tl.arange(0, TILE_COLUMNS // 2)
    elif SQUARED_RELU:
        result, columns = tl.where(acc < 0, 0.0, acc * acc), tile_columns
    else:
        result, columns = acc, tile_columns
    return result, columns


@triton.jit(do_not_specialize=["num_rows"])
def gemm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    num_rows: int,
    NUM_MATRICES: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    bias: tl.tensor,
    answers: tl.tensor,
    probe: tl.tensor,
    wrong: tl.tensor,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    SWIGLU: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    SQUARED_RELU: tl.constexpr,
    FORMAT_CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    SCALES_OFFSET: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_K: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Implement `linear`, `gate_up` and `batched_gemm`.

    Grid: (row tiles, column tiles, matrices). In `out`, each matrix's outputs begin OUT_STRIDE
    values after those of the matrix before.
    """
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    row_mask = rows < num_rows
    if NUM_MATRICES > 1:
        rows = rows * NUM_MATRICES + tl.program_id(2)
        weight += tl.program_id(2).to(tl.int64) * (OUT_FEATURES * WEIGHT_STRIDE)
    y, columns = gemm_tile(
        x,
        rows,
        num_rows - tl.program_id(0) * TILE_ROWS,
        weight,
        tl.program_id(1),
        bias,
        answers,
        probe,
        wrong,
        tl.program_id(2),
        OUT_FEATURES,
        IN_FEATURES,
        SWIGLU,
        LIMIT,
        ALPHA,
        UP_OFFSET,
        SQUARED_RELU,
        FORMAT_CODE,
        GROUP_SIZE,
        WEIGHT_STRIDE,
        SCALES_OFFSET,
        TILE_ROWS,
        TILE_K,
        INTERPRETED,
    )
    out_pointers = out + rows.to(tl.int64)[:, None] * OUT_STRIDE + columns[None, :]
    tl.store(out_pointers, y, row_mask[:, None] & (columns < OUT_FEATURES)[None, :])
