"""Several residual streams, mixed before and after each layer. See `Latent.connect`."""

import triton
import triton.language as tl

COLUMNS = tl.constexpr(256)


@triton.jit
def mix_and_project(
    sums: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,
    mix: tl.tensor,
    projection: tl.tensor,
    N: tl.constexpr,
    N_LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Grid: (rows, blocks of columns). Each block's sums are the projections, then the squares."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, N_LANES)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    output = tl.arange(0, LANES)[:, None]
    at, there = residual + (row * N + lane) * WIDTH + column, (lane < N) & (column < WIDTH)
    x = tl.load(at, there, 0.0)
    if delta is not None:
        shares = mix + row * (N + N * N)
        added = tl.load(delta + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        new = tl.load(shares + lane, lane < N, 0.0) * added
        for source in tl.static_range(N):
            line = tl.sum(tl.where(lane == source, x, 0.0), 0, keep_dims=True)
            new += tl.load(shares + N + source * N + lane, lane < N, 0.0) * line
        x = new
        tl.store(at, x, there)
    total = tl.zeros((LANES, COLUMNS), tl.float32)
    for source in tl.static_range(N):
        line = tl.sum(tl.where(lane == source, x, 0.0), 0, keep_dims=True)
        weights = projection + (output * N + source) * WIDTH + column
        factors = tl.load(weights, (output < OUTPUTS) & (column < WIDTH), 0.0)
        total += tl.where(output == OUTPUTS, line, factors) * line
    block = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(sums + block * LANES + output, tl.sum(total, 1, keep_dims=True))


@triton.jit
def _summed(
    sums: tl.tensor, output: tl.tensor, there: tl.tensor, BLOCKS: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    total = tl.load(sums + output, there, 0.0)
    for block in range(1, BLOCKS):
        total += tl.load(sums + block * LANES + output, there, 0.0)
    return total


@triton.jit
def read_streams(
    out: tl.tensor,
    sums: tl.tensor,
    residual: tl.tensor,
    mix: tl.tensor,
    base: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    eps: float,
    norm_eps: float,
    N: tl.constexpr,
    N_LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH_LANES: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    """Grid: (rows,)."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, N_LANES)[:, None]
    sums += row * BLOCKS * LANES
    squares = _summed(sums, OUTPUTS + lane * 0, lane < N, BLOCKS, LANES)
    factor = tl.rsqrt(squares / (N * WIDTH) + norm_eps)
    raw = _summed(sums, lane, lane < N, BLOCKS, LANES) * factor
    read = tl.sigmoid(raw * tl.load(scales) + tl.load(base + lane, lane < N, 0.0)) + eps
    column = tl.arange(0, WIDTH_LANES)[None, :]
    x = tl.load(residual + (row * N + lane) * WIDTH + column, (lane < N) & (column < WIDTH), 0.0)
    one = tl.sum(read * x, 0, keep_dims=True)
    one *= tl.rsqrt(tl.sum(one * one, 1, keep_dims=True) / WIDTH + norm_eps)
    one *= tl.load(weight + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, one, column < WIDTH)
    if OUTPUTS > N:
        shares = mix + row * (N + N * N)
        raw = _summed(sums, N + lane, lane < N, BLOCKS, LANES) * factor
        write = raw * tl.load(scales + 1) + tl.load(base + N + lane, lane < N, 0.0)
        tl.store(shares + lane, 2 * tl.sigmoid(write), lane < N)
        other = tl.arange(0, N_LANES)[None, :]
        cell, there = lane * N + other, (lane < N) & (other < N)
        logits = _summed(sums, 2 * N + cell, there, BLOCKS, LANES) * factor * tl.load(scales + 2)
        logits = tl.where(other < N, logits + tl.load(base + 2 * N + cell, there, 0.0), -1e30)
        matrix = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        matrix = tl.where(there, matrix / tl.sum(matrix, 1, keep_dims=True) + eps, 0.0)
        matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
        for _ in range(ROUNDS - 1):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
            matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
        tl.store(shares + N + cell, matrix, there)
