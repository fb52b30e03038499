"""Matrix products: plain, gated, and grouped by expert."""

import triton
import triton.language as tl

TILE_ROWS = tl.constexpr(64)
TILE_COLUMNS = tl.constexpr(64)
SCAN = tl.constexpr(1024)
COMBINE_COLUMNS = tl.constexpr(256)
# See `Format.code`.
FP4, FP8, INT8 = tl.constexpr(4), tl.constexpr(8), tl.constexpr(9)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    """WIDEN is for Triton's interpreter. Its bf16 product is wrong, and its float32 product
    rounds a row by its place in the tile, which a card's does not."""
    if WIDEN:
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        total += tl.dot(a, b, out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def _expanded(
    rows: tl.tensor, inputs: tl.tensor, there: tl.tensor, CODE: tl.constexpr
) -> tl.tensor:
    """Codes, exactly. In a half's bits each float is its value times a power of two."""
    byte = tl.load(rows + inputs // (2 if CODE == FP4 else 1), there, 0).to(tl.int32)
    if CODE == INT8:
        value = ((byte ^ 0x80) - 0x80).to(tl.float32)
    else:
        if CODE == FP8:
            half = tl.where(byte & 0x7F == 0x7F, 0x7E00, (byte & 0x7F) << 7 | (byte & 0x80) << 8)
        else:
            code = byte >> (inputs % 2 * 4)
            half = (code & 7) << 9 | (code & 8) << 12
        value = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        value *= 256.0 if CODE == FP8 else 16384.0
    return value


@triton.jit
def _scales(at: tl.tensor, group: tl.tensor, there: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    if CODE != FP4:
        scales = tl.load(at.to(tl.pointer_type(tl.float32)) + group, there, 0.0)
    else:
        scales = (tl.load(at + group, there, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def _tile(
    x: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    tile: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    ROW: tl.constexpr,
    SCALES_AT: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One tile of outputs, and their columns. A gated tile alternates gate and up, and halves.

    The weight's rows are ROW elements apart. If it is quantised, DEPTH divides GROUP.
    """
    lanes = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    if GATED:
        wanted, sources = lanes // 2 < OUTPUTS, lanes // 2 + lanes % 2 * OUTPUTS
    else:
        wanted, sources = lanes < OUTPUTS, lanes
    depth = tl.arange(0, DEPTH)
    left = x + rows.to(tl.int64)[:, None] * INPUTS + depth[None, :]
    right = weight + sources.to(tl.int64)[None, :] * ROW
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        inside = first + depth < INPUTS
        a = tl.load(left + first, live[:, None] & inside[None, :], 0.0)
        there = wanted[None, :] & inside[:, None]
        if CODE:
            b = _expanded(right, first + depth[:, None], there, CODE).to(a.dtype)
            scales = _scales(right + SCALES_AT, first // GROUP, wanted[None, :], CODE)
            total += dot(a, b, tl.zeros_like(total), WIDEN) * scales
        else:
            total = dot(a, tl.load(right + depth[:, None] + first, there, 0.0), total, WIDEN)
    if GATED:
        gate, up = tl.split(tl.reshape(total, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        if LIMIT is not None:
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = gate * tl.sigmoid(gate) * up
        columns = tile * (TILE_COLUMNS // 2) + tl.arange(0, TILE_COLUMNS // 2)
    else:
        result, columns = total, lanes
    return result, columns


@triton.jit(do_not_specialize=["count"])
def product(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: int,
    BLOCKS: tl.constexpr,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    ROW: tl.constexpr,
    SCALES_AT: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """Grid: (row tiles, column tiles, diagonal blocks). A block's outputs are STRIDE apart."""
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = rows < count
    if BLOCKS > 1:
        rows = rows * BLOCKS + tl.program_id(2)
        weight += tl.program_id(2).to(tl.int64) * (OUTPUTS * ROW)
    y, columns = _tile(
        x,
        rows,
        live,
        weight,
        tl.program_id(1),
        OUTPUTS,
        INPUTS,
        GATED,
        LIMIT,
        CODE,
        GROUP,
        ROW,
        SCALES_AT,
        DEPTH,
        WIDEN,
    )
    if bias is not None:
        y += tl.load(bias + columns, columns < OUTPUTS, 0.0)[None, :]
    places = out + rows.to(tl.int64)[:, None] * STRIDE + columns[None, :]
    tl.store(places, y, live[:, None] & (columns < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["count", "first"])
def dispatch(
    lists: tl.tensor, sizes: tl.tensor, ids: tl.tensor, count: int, first: int, TOP_K: tl.constexpr
) -> None:
    """Grid: (held experts,). Lists each expert's choices, which number row * TOP_K + slot."""
    expert = tl.program_id(0)
    size = tl.zeros((), tl.int32)
    for start in range(0, count * TOP_K, SCAN):
        choices = start + tl.arange(0, SCAN)
        mine = tl.load(ids + choices, choices < count * TOP_K, -1) == first + expert
        places = size + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(lists + expert * count + places, choices, mine)
        size += tl.sum(mine.to(tl.int32), 0)
    tl.store(sizes + expert, size)


@triton.jit(do_not_specialize=["count", "held"])
def expert_product(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    lists: tl.tensor,
    sizes: tl.tensor,
    count: int,
    held: int,
    HELD_LANES: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    ROW: tl.constexpr,
    SCALES_AT: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """Grid: (column tiles, the most experts that can be in use). Writes one row for each choice."""
    experts = tl.arange(0, HELD_LANES)
    all_sizes = tl.load(sizes + experts, experts < held, 0)
    this = (all_sizes > 0) & (tl.cumsum((all_sizes > 0).to(tl.int32), 0) == tl.program_id(1) + 1)
    expert, size = tl.sum(tl.where(this, experts, 0), 0), tl.sum(tl.where(this, all_sizes, 0), 0)
    weight = weights + expert.to(tl.int64) * (OUTPUTS * ROW * (2 if GATED else 1))
    for start in range(0, size, TILE_ROWS):
        places = start + tl.arange(0, TILE_ROWS)
        live = places < size
        choices = tl.load(lists + expert * count + places, live, 0)
        y, columns = _tile(
            x,
            choices // CHOICES_PER_ROW,
            live,
            weight,
            tl.program_id(0),
            OUTPUTS,
            INPUTS,
            GATED,
            LIMIT,
            CODE,
            GROUP,
            ROW,
            SCALES_AT,
            DEPTH,
            WIDEN,
        )
        to = out + choices.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
        tl.store(to, y, live[:, None] & (columns < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["first", "held"])
def combine(
    out: tl.tensor,
    y: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    first: int,
    held: int,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOT_LANES: tl.constexpr,
    GRID: tl.constexpr,
) -> None:
    """Grid: (rows, column blocks). The sum is exact, so its order does not matter."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COMBINE_COLUMNS + tl.arange(0, COMBINE_COLUMNS)
    slots = tl.arange(0, SLOT_LANES)
    choices = row * TOP_K + slots
    expert = tl.load(ids + choices, slots < TOP_K, -1)
    mine = (expert >= first) & (expert < first + held)
    there = mine[:, None] & (columns < WIDTH)[None, :]
    parts = tl.load(y + choices[:, None] * WIDTH + columns[None, :], there, 0.0)
    weighted = (parts * tl.load(shares + choices, mine, 0.0)[:, None]).to(tl.float64)
    total = tl.sum(tl.floor(weighted * (1 / GRID) + 0.5), 0) * GRID
    tl.store(out + row * WIDTH + columns, total, columns < WIDTH)
