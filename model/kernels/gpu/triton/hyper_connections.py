"""Hyper-connections: N residual streams, which are mixed before and after each layer.

The two kernels together implement `MLAKernels.hyper_connect`. A row of `mix` holds N weights with
which a layer's output is added to each stream, and then the N x N matrix [from, to] that mixes the
streams.
"""

import triton
import triton.language as tl

TILE_COLUMNS = tl.constexpr(256)


@triton.jit
def mix_and_project(
    sums: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,
    mix: tl.tensor,
    projection: tl.tensor,
    N: tl.constexpr,
    N_PADDED: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_LOGITS: tl.constexpr,
    SUMS_PADDED: tl.constexpr,
) -> None:
    """Mix the last layer's output into the streams, and project them to the mixing logits.

    Grid: (rows, tiles of columns). Each tile writes partial sums: one for each logit, and then the
    sum of squares for the RMS norm.
    """
    row, stream = tl.program_id(0).to(tl.int64), tl.arange(0, N_PADDED)[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    output = tl.arange(0, SUMS_PADDED)[:, None]
    pointers = residual + (row * N + stream) * HIDDEN_SIZE + column
    mask = (stream < N) & (column < HIDDEN_SIZE)
    x = tl.load(pointers, mask, 0.0)
    if delta is not None:
        row_mix = mix + row * (N + N * N)
        layer_output = tl.load(delta + row * HIDDEN_SIZE + column, column < HIDDEN_SIZE, 0.0).to(
            tl.float32
        )
        new = tl.load(row_mix + stream, stream < N, 0.0) * layer_output
        for source in tl.static_range(N):
            source_values = tl.sum(tl.where(stream == source, x, 0.0), 0, keep_dims=True)
            new += tl.load(row_mix + N + source * N + stream, stream < N, 0.0) * source_values
        x = new
        tl.store(pointers, x, mask)
    total = tl.zeros((SUMS_PADDED, TILE_COLUMNS), tl.float32)
    for source in tl.static_range(N):
        source_values = tl.sum(tl.where(stream == source, x, 0.0), 0, keep_dims=True)
        weights = projection + (output * N + source) * HIDDEN_SIZE + column
        factors = tl.load(weights, (output < NUM_LOGITS) & (column < HIDDEN_SIZE), 0.0)
        total += tl.where(output == NUM_LOGITS, source_values, factors) * source_values
    tile = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(sums + tile * SUMS_PADDED + output, tl.sum(total, 1, keep_dims=True))


@triton.jit
def _sum_tiles(
    sums: tl.tensor,
    output: tl.tensor,
    mask: tl.tensor,
    NUM_TILES: tl.constexpr,
    SUMS_PADDED: tl.constexpr,
) -> tl.tensor:
    """Add up the tiles' partial sums, in a fixed order."""
    total = tl.load(sums + output, mask, 0.0)
    for tile in range(1, NUM_TILES):
        total += tl.load(sums + tile * SUMS_PADDED + output, mask, 0.0)
    return total


@triton.jit
def read_residuals(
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
    N_PADDED: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_LOGITS: tl.constexpr,
    SUMS_PADDED: tl.constexpr,
    HIDDEN_PADDED: tl.constexpr,
    NUM_TILES: tl.constexpr,
    SINKHORN_ITERATIONS: tl.constexpr,
) -> None:
    """Write the next layer's normalised input, and set `mix` for its output. Grid: (rows,)."""
    row, stream = tl.program_id(0).to(tl.int64), tl.arange(0, N_PADDED)[:, None]
    sums += row * NUM_TILES * SUMS_PADDED
    squares = _sum_tiles(sums, NUM_LOGITS + stream * 0, stream < N, NUM_TILES, SUMS_PADDED)
    factor = tl.rsqrt(squares / (N * HIDDEN_SIZE) + norm_eps)
    raw = _sum_tiles(sums, stream, stream < N, NUM_TILES, SUMS_PADDED) * factor
    read_weights = tl.sigmoid(raw * tl.load(scales) + tl.load(base + stream, stream < N, 0.0)) + eps
    column = tl.arange(0, HIDDEN_PADDED)[None, :]
    x = tl.load(
        residual + (row * N + stream) * HIDDEN_SIZE + column,
        (stream < N) & (column < HIDDEN_SIZE),
        0.0,
    )
    layer_input = tl.sum(read_weights * x, 0, keep_dims=True)
    layer_input *= tl.rsqrt(
        tl.sum(layer_input * layer_input, 1, keep_dims=True) / HIDDEN_SIZE + norm_eps
    )
    layer_input *= tl.load(weight + column, column < HIDDEN_SIZE, 0.0)
    tl.store(out + row * HIDDEN_SIZE + column, layer_input, column < HIDDEN_SIZE)
    if NUM_LOGITS > N:
        row_mix = mix + row * (N + N * N)
        raw = _sum_tiles(sums, N + stream, stream < N, NUM_TILES, SUMS_PADDED) * factor
        write_logits = raw * tl.load(scales + 1) + tl.load(base + N + stream, stream < N, 0.0)
        tl.store(row_mix + stream, 2 * tl.sigmoid(write_logits), stream < N)
        to_stream = tl.arange(0, N_PADDED)[None, :]
        cell, mask = stream * N + to_stream, (stream < N) & (to_stream < N)
        logits = (
            _sum_tiles(sums, 2 * N + cell, mask, NUM_TILES, SUMS_PADDED)
            * factor
            * tl.load(scales + 2)
        )
        logits = tl.where(to_stream < N, logits + tl.load(base + 2 * N + cell, mask, 0.0), -1e30)
        matrix = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        matrix = tl.where(mask, matrix / tl.sum(matrix, 1, keep_dims=True) + eps, 0.0)
        matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
        for _ in range(SINKHORN_ITERATIONS - 1):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
            matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
        tl.store(row_mix + N + cell, matrix, mask)
