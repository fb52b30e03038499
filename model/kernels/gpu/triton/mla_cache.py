"""What latent attention does to single rows, and keeps of a sequence's last ones."""

import triton
import triton.language as tl

HEAD_LANES = tl.constexpr(4)
POOLED = tl.constexpr(4)


@triton.jit
def _partner(
    d: tl.tensor, DIM: tl.constexpr, HALF: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """The place of the value that each one is rotated with."""
    at = d - (DIM - 2 * HALF)
    other = (at ^ 1) if PAIRED else tl.where(at < HALF, at + HALF, at - HALF)
    return tl.where((at >= 0) & (d < DIM), other + (DIM - 2 * HALF), d)


@triton.jit
def _finished(
    x: tl.tensor,
    other: tl.tensor,
    d: tl.tensor,
    position: tl.tensor,
    weight: tl.tensor,
    eps: float,
    frequencies: tl.tensor,
    magnitude: float,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """`x` and its partners' values are [heads, lanes]."""
    partner = _partner(d, DIM, HALF, PAIRED)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x = x * factor * tl.load(weight + d, d < DIM, 0.0)
        other = other * factor * tl.load(weight + partner, d < DIM, 0.0)
    if HALF:
        at, turns = tl.minimum(d, partner) - (DIM - 2 * HALF), partner != d
        frequency = tl.load(frequencies + (at // 2 if PAIRED else at), turns, 0.0)
        angle = (position.to(tl.float32) * frequency).to(tl.float64)
        cos, sin = tl.cos(angle).to(tl.float32), tl.sin(angle).to(tl.float32)
        turned = x * (cos * magnitude) + other * (tl.where(d < partner, -sin, sin) * magnitude)
        x = tl.where(turns, turned, x)
    return x


@triton.jit
def turn(
    out: tl.tensor,
    x: tl.tensor,
    positions: tl.tensor,
    weight: tl.tensor,
    eps: float,
    frequencies: tl.tensor,
    magnitude: float,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAIRED: tl.constexpr,
    LANES: tl.constexpr,
    SIGN: tl.constexpr,
    HEADS: tl.constexpr,
    OUT_ROW: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    X_ROW: tl.constexpr,
    X_HEAD: tl.constexpr,
) -> None:
    """Grid: (rows, blocks of heads)."""
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    head = (tl.program_id(1) * HEAD_LANES + tl.arange(0, HEAD_LANES))[:, None]
    there, source = (head < HEADS) & (d < DIM), x + row * X_ROW + head * X_HEAD
    mine = tl.load(source + d, there, 0.0).to(tl.float32)
    other = tl.load(source + _partner(d, DIM, HALF, PAIRED), there, 0.0).to(tl.float32)
    position = tl.load(positions + row) * SIGN
    y = _finished(mine, other, d, position, weight, eps, frequencies, magnitude, DIM, HALF, PAIRED)
    tl.debug_barrier()  # `out` may be `x`.
    tl.store(out + row * OUT_ROW + head * OUT_HEAD + d, y, there)


@triton.jit
def keep(
    rings: tl.tensor,
    x: tl.tensor,
    walks: tl.tensor,
    sources: tl.tensor,
    counts: tl.tensor,
    stops: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """Grid: (sequences, blocks of a ring's places)."""
    sequence = tl.program_id(0)
    count = tl.load(counts + sequence)
    if count == 0:
        return
    place = (tl.program_id(1) * PLACES + tl.arange(0, PLACES))[:, None]
    d = tl.arange(0, LANES)[None, :]
    there = (place < SIZE) & (d < WIDTH)
    first, start = tl.load(walks + 4 * sequence), tl.load(walks + 4 * sequence + 3)
    stops += 4 * tl.load(walks + 4 * sequence + 2)
    source = tl.load(sources + sequence).to(tl.int64)
    line = tl.load(rings + (source * SIZE + place) * WIDTH + d, there)
    for index in range(count):
        end, state = tl.load(stops + 4 * index), tl.load(stops + 4 * index + 1).to(tl.int64)
        row = end - 1 - (start + end - 1 - first + SIZE - place) % SIZE
        new = there & (row >= first)
        line = tl.where(new, tl.load(x + row.to(tl.int64) * STRIDE + d, new), line)
        if state >= 0:
            tl.store(rings + (state * SIZE + place) * WIDTH + d, line, there)


@triton.jit
def recent(
    fresh: tl.tensor,
    rings: tl.tensor,
    row: tl.tensor,
    at: tl.tensor,
    owners: tl.tensor,
    walks: tl.tensor,
    sources: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Where the positions `at` of this row's sequence are: in this step, or in its ring."""
    owner = tl.load(owners + row)
    first, start = tl.load(walks + 4 * owner).to(tl.int64), tl.load(walks + 4 * owner + 3)
    ring = rings + (tl.load(sources + owner).to(tl.int64) * SIZE + (at + SIZE) % SIZE) * WIDTH
    return tl.where(at >= start, fresh + (first + at - start) * STRIDE, ring)


@triton.jit
def page_row(
    block: tl.tensor, last: tl.tensor, BLOCK: tl.constexpr, RATIO: tl.constexpr
) -> tl.tensor:
    return block.to(tl.int64) * ((BLOCK + RATIO - 1) // RATIO) + last % BLOCK // RATIO


@triton.jit
def compress(
    pages: tl.tensor,
    x: tl.tensor,
    rings: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    owners: tl.tensor,
    walks: tl.tensor,
    sources: tl.tensor,
    weight: tl.tensor,
    eps: float,
    frequencies: tl.tensor,
    magnitude: float,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAIRED: tl.constexpr,
    LANES: tl.constexpr,
    STRIDE: tl.constexpr,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (rows,)."""
    width: tl.constexpr = SPAN // RATIO * DIM
    row = tl.program_id(0)
    position = tl.load(positions + row)
    if (position < 0) | ((position + 1) % RATIO != 0):
        return
    d = tl.arange(0, LANES)[None, :]
    top = tl.full((1, LANES), -1e30, tl.float32)
    weights, total = tl.zeros_like(top), tl.zeros_like(top)
    for first in range(0, SPAN, POOLED):
        j = (first + tl.arange(0, POOLED))[:, None]
        at, column = position + 1 - SPAN + j, j // RATIO * DIM + d
        lines = recent(x, rings, row, at, owners, walks, sources, SPAN, 2 * width, STRIDE)
        scores = tl.load(lines + width + column, d < DIM, 0.0)
        scores += tl.load(bias + j % RATIO * width + column, d < DIM, 0.0)
        new_top = tl.maximum(top, tl.max(scores, 0, keep_dims=True))
        shrink, shares = tl.exp(top - new_top), tl.exp(scores - new_top)
        values = tl.load(lines + column, d < DIM, 0.0)
        top, weights = new_top, weights * shrink + tl.sum(shares, 0, keep_dims=True)
        total = total * shrink + tl.sum(shares * values, 0, keep_dims=True)
    pooled, began = total / weights, position + 1 - RATIO
    other = tl.gather(pooled, _partner(d, DIM, HALF, PAIRED), 1)
    y = _finished(pooled, other, d, began, weight, eps, frequencies, magnitude, DIM, HALF, PAIRED)
    place = page_row(tl.load(slots + row) // BLOCK, position, BLOCK, RATIO)
    tl.store(pages + place * DIM + d, y, d < DIM)
