"""GEMMs with plain or quantised weights, and an optional activation.

Weights are row-major, [out_features, in_features]. An output's inputs are cut into segments at
positions that the weight alone fixes. Each segment is summed in the order of its inputs, and then
the segments in theirs, by one program or by several. So neither the batch nor the tile's size
changes a row's bits.

The weights are the left operand of each product. Hopper's wgmma needs 64 on the left but takes any
multiple of 8 on the right, so a tile of few rows does not fall back to mma.sync, which need not
round alike.

A weight with known answers gets its probe row in the first spare row after the real ones. A tile
has the same cost however many of its rows are used. products.py checks the real rows.
"""

import triton
import triton.language as tl

from lockstep.model.kernels import types
from lockstep.model.kernels.gpu.triton import products
from lockstep.model.kernels.gpu.triton.alarm import glitch_bits, raise_alarm, strike
from lockstep.model.kernels.gpu.triton.arrivals import arrives_last
from lockstep.model.kernels.gpu.triton.bits import column_factors
from lockstep.model.kernels.gpu.triton.dequantize import (
    E2M1_VALUES,
    INT4_VALUES,
    fp4_factors,
    load_scales,
    load_weights,
)
from lockstep.model.kernels.gpu.triton.dot import dot
from lockstep.model.kernels.gpu.triton.twice import twice

ANSWER_TILE = tl.constexpr(types.ANSWER_TILE)
FIRST_ROW_COUNTER = tl.constexpr(1 << 16)  # The counters before it are for a tile's segments.


@triton.jit
def _tile_of_weight(
    tile: tl.tensor, OUT_FEATURES: tl.constexpr, SWIGLU: tl.constexpr, TILE_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the weight's row for each column of a tile, and whether it has one.

    With SWIGLU the columns alternate between gate and up.
    """
    columns = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    if SWIGLU:
        weight_rows, mask = columns // 2 + columns % 2 * OUT_FEATURES, columns // 2 < OUT_FEATURES
    else:
        weight_rows, mask = columns, columns < OUT_FEATURES
    if tl.constexpr(OUT_FEATURES * (1 + SWIGLU)) % TILE_COLUMNS == 0:
        mask = tl.full(mask.shape, True, tl.int1)
    return weight_rows, mask


@triton.jit
def _part_of(w: tl.tensor, part: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """Cut a tile's inputs into equal parts, and return one."""
    if PARTS > 1:
        halves = tl.split(tl.permute(tl.reshape(w, (w.shape[0], 2, w.shape[1] // 2)), (0, 2, 1)))
        result = _part_of(halves[part // (PARTS // 2)], part % (PARTS // 2), PARTS // 2)
    else:
        result = w
    return result


@triton.jit
def _sum_products(
    x: tl.tensor,
    rows: tl.tensor,
    lanes: tl.tensor,
    num_real: tl.tensor,
    probe: tl.tensor,
    weight: tl.tensor,
    weight_rows: tl.tensor,
    column_mask: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    IN_FEATURES: tl.constexpr,
    FORMAT_CODE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    SCALES_OFFSET: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """Sum over the inputs from `start` to `end`, as [columns, rows]. `num_real` rows are real.

    FP4's scales go into its values. In other formats, each group's sum is scaled.
    """
    IS_FP4: tl.constexpr = FORMAT_CODE & 15 == E2M1_VALUES
    SCALES: tl.constexpr = FORMAT_CODE >> 4 & 7
    SCALES_SUMS: tl.constexpr = FORMAT_CODE != 0 and not IS_FP4
    # The interpreter rounds after each product, so its products must not grow with the step.
    LONGEST: tl.constexpr = min(TILE_K, 128 if SCALES_SUMS else 64 if INTERPRETED else TILE_K)
    PART: tl.constexpr = min(LONGEST, GROUP_SIZE) if SCALES_SUMS else LONGEST
    # The interpreter has no arithmetic in bfloat16.
    dtype: tl.constexpr = tl.float32 if INTERPRETED else x.dtype.element_ty
    k = tl.arange(0, PART)[:, None]
    starts = x + tl.where(lanes < num_real, rows, 0).to(tl.int64) * IN_FEATURES
    row_mask = lanes < num_real + (0 if probe is None else 1)
    if rows.shape[0] > 64:  # It has no registers for a mask, so its spare rows read the first.
        row_mask = tl.full(lanes.shape, True, tl.int1)
    if probe is not None:
        starts = tl.where(lanes == num_real, probe, starts)
        if IN_FEATURES % 8 == 0 and not INTERPRETED:
            # The compiler loses sight of the alignment here, and would stop pipelining the loads.
            starts = tl.multiple_of(starts, 16)
    x_pointers = starts[None, :] + k
    w_rows, mask = weight + weight_rows.to(tl.int64)[:, None] * WEIGHT_STRIDE, column_mask[:, None]
    scales = w_rows + SCALES_OFFSET
    acc = tl.zeros((weight_rows.shape[0], rows.shape[0]), tl.float32)
    # Here it would spill what the compiler moves out of the loop.
    IS_TIGHT: tl.constexpr = rows.shape[0] > 64 and FORMAT_CODE & 15 != INT4_VALUES
    # With the stages named here, the scales are loaded ahead too, and not only the operands.
    for step in tl.range(
        start // TILE_K, tl.cdiv(end, TILE_K), num_stages=STAGES, disable_licm=IS_TIGHT
    ):
        if FORMAT_CODE:
            w = load_weights(
                w_rows, mask, step, dtype, FORMAT_CODE, GROUP_SIZE, SCALES_OFFSET, IN_FEATURES,
                TILE_K, NATIVE_FP8, INTERPRETED,
            )  # fmt: skip
        else:
            at = step * TILE_K + tl.arange(0, TILE_K)[None, :]
            w = tl.load(
                w_rows + at, mask & (at < IN_FEATURES) if IN_FEATURES % TILE_K else mask, 0.0
            )
        for part in tl.static_range(TILE_K // PART):
            first, x_mask, has_group = step * TILE_K + part * PART, row_mask[None, :], mask
            if IN_FEATURES % TILE_K:
                x_mask, has_group = x_mask & (first + k < IN_FEATURES), mask & (first < IN_FEATURES)
            inputs = tl.load(x_pointers + first, x_mask, 0.0)
            own = _part_of(w, part, TILE_K // PART)
            if SCALES_SUMS:
                factors = load_scales(
                    scales, weight_rows[:, None] % 2, step, part * PART, has_group, SCALES,
                    GROUP_SIZE, WEIGHT_STRIDE, TILE_K,
                )  # fmt: skip
                unscaled = dot(own, inputs, tl.zeros_like(acc), INTERPRETED)
                acc = tl.fma(unscaled, tl.broadcast_to(factors, acc.shape), acc)
            else:
                acc = dot(own, inputs, acc, INTERPRETED)
    if IS_FP4:
        acc *= fp4_factors(scales, mask, SCALES)
    return acc


@triton.jit
def _check_answers(
    acc: tl.tensor, lane: tl.tensor, answers: tl.tensor, count: tl.tensor, wrong: tl.tensor
) -> None:
    """Compare hashes of the probe's sums with the known ones, or record them if there are none.

    The probe is row `lane` of the tile, and the weight has `count` more answers.
    """
    columns, lanes = tl.arange(0, acc.shape[0])[:, None], tl.arange(0, acc.shape[1])[None, :]
    bits = tl.where(lanes == lane, acc.to(tl.int32, bitcast=True), 0).to(tl.int64)
    terms = bits * column_factors(columns % ANSWER_TILE)
    for part in tl.static_range(acc.shape[0] // ANSWER_TILE):
        # This is one reduction, because Triton 3.7 cannot compile two in a row here for sm_100.
        found = tl.sum(tl.where(columns // ANSWER_TILE == part, terms, 0)) << 1 | 1
        known = tl.load(answers + 2 * part + 1, part < count, found)
        tl.store(answers + 2 * part + 1, found, known == 0)
        tl.store(wrong, 1, (known != 0) & (known != found))


@triton.jit
def _swiglu(
    gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, ALPHA: tl.constexpr, OFFSET: tl.constexpr
) -> tl.tensor:
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return gate * tl.sigmoid(ALPHA * gate) * (up + OFFSET)


@triton.jit
def _squared_relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x * x)


@triton.jit
def _finish_tile(
    out_rows: tl.tensor,
    acc: tl.tensor,
    num_real: tl.tensor,
    tile: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    answers: tl.tensor,
    wrong: tl.tensor,
    alarms: tl.tensor,
    words: tl.tensor,
    rows: tl.tensor,
    OUT_FEATURES: tl.constexpr,
    SWIGLU: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    SQUARED_RELU: tl.constexpr,
) -> None:
    """Add the bias to the sums, check the probe's, and store the real rows' activations.

    The weight is the `matrix`-th of those that the bias and the known answers are for.
    """
    TILE_COLUMNS: tl.constexpr = acc.shape[0]
    TILE_ROWS: tl.constexpr = acc.shape[1]
    WEIGHT_ROWS: tl.constexpr = OUT_FEATURES * (2 if SWIGLU else 1)
    if bias is not None:
        weight_rows, mask = _tile_of_weight(tile, OUT_FEATURES, SWIGLU, TILE_COLUMNS)
        acc += tl.load(bias + matrix * WEIGHT_ROWS + weight_rows, mask, 0.0)[:, None]
    if answers is not None:  # noqa: SIM102 (only the outer test is made when compiling)
        if num_real < TILE_ROWS:
            count = (WEIGHT_ROWS + ANSWER_TILE - 1) // ANSWER_TILE
            first = tile * (TILE_COLUMNS // ANSWER_TILE)
            own = answers + 2 * (matrix * count + first)
            _check_answers(acc, num_real, own, count - first, wrong)
    y = tl.trans(acc)
    if SWIGLU:
        gate, up = tl.split(tl.reshape(y, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        y = twice(alarms, words, rows, up, _swiglu, (gate, up, LIMIT, ALPHA, UP_OFFSET))
    elif SQUARED_RELU:
        y = twice(alarms, words, rows, y, _squared_relu, (y,))
    columns = tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    is_real = tl.arange(0, TILE_ROWS)[:, None] < num_real
    tl.store(out_rows[:, None] + columns, y, is_real & (columns < OUT_FEATURES))


@triton.jit
def _add_splits(
    total: tl.tensor,
    partials: tl.tensor,
    counter: tl.tensor,
    split: tl.tensor,
    is_used: tl.tensor,
    SEGMENTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Leave one segment's sums. Return whether it was the last, and if so the sum of all."""
    SIZE: tl.constexpr = total.shape[0] * total.shape[1]
    places = partials + tl.arange(0, total.shape[1])[None, :] * total.shape[0]
    places += tl.arange(0, total.shape[0])[:, None]
    tl.store(places + split * SIZE, total, is_used[None, :])
    is_last = arrives_last(counter, SEGMENTS)
    if is_last:
        total = tl.zeros_like(total)
        for segment in tl.range(SEGMENTS, loop_unroll_factor=SEGMENTS if SIZE < 4096 else 1):
            total += tl.load(places + segment * SIZE, is_used[None, :], 0.0, cache_modifier=".cg")
    return is_last, total


@triton.jit
def multiply_tile(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    products_of: tl.tensor,
    lanes: tl.tensor,
    num_real: tl.tensor,
    own_tile: tl.tensor,
    matrix: tl.tensor,
    counter: tl.tensor,
    partials: tl.tensor,
    split_counter: tl.tensor,
    own_split: tl.tensor,
    own_splits: tl.tensor,
    bias: tl.tensor,
    answers: tl.tensor,
    probe: tl.tensor,
    wrong: tl.tensor,
    output_sums: tl.tensor,
    row_sums: tl.tensor,
    alarms: tl.tensor,
    words: tl.tensor,
    PER_INPUT: tl.constexpr,
    PER_ROW: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SEGMENT: tl.constexpr,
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
    TILE_COLUMNS: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Compute, check and store one tile of the `matrix`-th weight's products.

    `products_of` is each lane's row of `out`. PER_INPUT of those read one row of `x`, and PER_ROW
    belong to one row of the step. `counter` is shared by the tiles of these rows. The program that
    finds them doubtful goes on through every tile of columns, in this same code.
    """
    SEGMENTS: tl.constexpr = (IN_FEATURES + SEGMENT - 1) // SEGMENT
    WEIGHT_ROWS: tl.constexpr = OUT_FEATURES * (2 if SWIGLU else 1)
    TILES: tl.constexpr = (WEIGHT_ROWS + TILE_COLUMNS - 1) // TILE_COLUMNS
    weight += matrix.to(tl.int64) * (WEIGHT_ROWS * WEIGHT_STRIDE)
    turn, end = tl.full((), -1, tl.int32), tl.zeros((), tl.int32)
    while turn < end:
        tile = tl.where(turn < 0, own_tile, turn)
        bits = glitch_bits(words) if words is not None else 0
        weight_rows, column_mask = _tile_of_weight(tile, OUT_FEATURES, SWIGLU, TILE_COLUMNS)
        split, splits = 0, 1
        if SEGMENTS > 1:
            split, splits = tl.where(turn < 0, own_split, 0), tl.where(turn < 0, own_splits, 1)
        total = tl.zeros((TILE_COLUMNS, lanes.shape[0]), tl.float32)
        for segment in range(split, SEGMENTS, splits):
            acc = _sum_products(
                x, products_of // PER_INPUT, lanes, num_real, probe, weight, weight_rows,
                column_mask, segment * SEGMENT, tl.minimum((segment + 1) * SEGMENT, IN_FEATURES),
                IN_FEATURES, FORMAT_CODE, GROUP_SIZE, WEIGHT_STRIDE, SCALES_OFFSET, TILE_K, STAGES,
                NATIVE_FP8, INTERPRETED,
            )  # fmt: skip
            total = total + acc if SEGMENTS > 1 else acc
        is_whole = tl.full((), True, tl.int1)
        if SEGMENTS > 1:  # noqa: SIM102 (only the outer test is made when compiling)
            if splits > 1:
                is_whole, total = _add_splits(
                    total, partials, split_counter, split, lanes <= num_real, SEGMENTS
                )
        if is_whole:
            is_real, rows = tl.arange(0, lanes.shape[0]) < num_real, products_of // PER_ROW
            if words is not None:
                columns = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[:, None]
                struck_rows = tl.where(is_real & (turn < 0), rows, -1)[None, :]
                total = strike(total, words, bits, matrix, struck_rows, columns)
            if turn < 0:
                _finish_tile(
                    out + products_of.to(tl.int64) * OUT_STRIDE, total, num_real, tile, matrix,
                    bias, answers, wrong, alarms, words, tl.where(is_real, rows, 0), OUT_FEATURES,
                    SWIGLU, LIMIT, ALPHA, UP_OFFSET, SQUARED_RELU,
                )  # fmt: skip
            if words is not None:
                places = row_sums + products_of.to(tl.int64) * (TILES * products.NUM_SUMS)
                if products.has_copies(num_real, lanes.shape[0]):
                    products.compare_copies(total, rows, is_real, alarms, words)
                else:
                    sums = tl.sum(tl.where(weight_rows[:, None] % 2 == 0, total, -total), 0)
                    if turn >= 0:
                        is_wrong = products.differs_from_first(sums, is_real, places, tile)
                        raise_alarm(alarms, words, rows, is_wrong)
                    elif products.is_last_and_doubtful(
                        sums, tl.sum(total * total, 0),
                        x + (products_of // PER_INPUT).to(tl.int64) * IN_FEATURES, is_real, places,
                        tile, counter, output_sums + matrix * IN_FEATURES, words, IN_FEATURES,
                        TILES,
                    ):  # fmt: skip
                        end += TILES
        turn += 1


@triton.jit(
    do_not_specialize=["num_rows", "num_splits"], do_not_specialize_on_alignment=["wrong", "alarms"]
)
def gemm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    num_rows: int,
    num_splits: int,
    NUM_MATRICES: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SEGMENT: tl.constexpr,
    bias: tl.tensor,
    answers: tl.tensor,
    probe: tl.tensor,
    wrong: tl.tensor,
    output_sums: tl.tensor,
    row_sums: tl.tensor,
    alarms: tl.tensor,
    words: tl.tensor,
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
    TILE_COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Implement `linear`, `gate_up` and `batched_gemm`.

    Grid: (row tiles, column tiles, matrices * splits). In `out`, each matrix's outputs begin
    OUT_STRIDE values after those of the matrix before. With several splits, each segment has a
    program that leaves its sums in `partials`, and the last of a tile's programs adds them up.
    """
    SEGMENTS: tl.constexpr = (IN_FEATURES + SEGMENT - 1) // SEGMENT
    tile, matrix = tl.program_id(1), tl.program_id(2) // num_splits
    num_real = num_rows - tl.program_id(0) * TILE_ROWS
    lanes = products.lanes_of(num_real, TILE_ROWS, words is not None)
    row_tile = matrix * tl.num_programs(0) + tl.program_id(0)
    index = row_tile * tl.num_programs(1) + tile
    multiply_tile(
        out, x, weight, (tl.program_id(0) * TILE_ROWS + lanes) * NUM_MATRICES + matrix, lanes,
        num_real, tile, matrix, counters + FIRST_ROW_COUNTER + row_tile,
        partials + index.to(tl.int64) * (SEGMENTS * TILE_COLUMNS * TILE_ROWS), counters + index,
        tl.program_id(2) % num_splits, num_splits, bias, answers, probe, wrong, output_sums,
        row_sums, alarms, words, 1, NUM_MATRICES, OUT_STRIDE, SEGMENT,
        OUT_FEATURES, IN_FEATURES, SWIGLU, LIMIT, ALPHA, UP_OFFSET, SQUARED_RELU, FORMAT_CODE,
        GROUP_SIZE, WEIGHT_STRIDE, SCALES_OFFSET, TILE_COLUMNS, TILE_K, STAGES, NATIVE_FP8,
        INTERPRETED,
    )  # fmt: skip
