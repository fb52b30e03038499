"""Hyper-connections: N residual streams, which are mixed before and after each layer.

The two kernels together implement `MLAKernels.hyper_connect`. A row of `mix` holds N weights with
which a layer's output is added to each stream, and then the N x N matrix [from, to] that mixes the
streams.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.twice import twice

TILE_COLUMNS = tl.constexpr(256)


@triton.jit
def _stream(x: tl.tensor, source: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, x.shape[0])[:, None] == source, x, 0.0), 0, keep_dims=True)


@triton.jit
def _mixed(x: tl.tensor, layer_output: tl.tensor, mix: tl.tensor, N: tl.constexpr) -> tl.tensor:
    stream = tl.arange(0, x.shape[0])[:, None]
    new = tl.load(mix + stream, stream < N, 0.0) * layer_output
    for source in tl.static_range(N):
        new += tl.load(mix + N + source * N + stream, stream < N, 0.0) * _stream(x, source)
    return new


@triton.jit
def _projected(
    x: tl.tensor,
    projection: tl.tensor,
    output: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_LOGITS: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((output.shape[0], TILE_COLUMNS), tl.float32)
    for source in tl.static_range(N):
        values = _stream(x, source)
        weights = projection + (output * N + source) * HIDDEN_SIZE + column
        factors = tl.load(weights, (output < NUM_LOGITS) & (column < HIDDEN_SIZE), 0.0)
        total += tl.where(output == NUM_LOGITS, values, factors) * values
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def mix_and_project(
    alarms: tl.tensor,
    words: tl.tensor,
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
        added = tl.load(delta + row * HIDDEN_SIZE + column, column < HIDDEN_SIZE, 0.0)
        row_mix = mix + row * (N + N * N)
        x = twice(alarms, words, row, x, _mixed, (x, added.to(tl.float32), row_mix, N))
        tl.store(pointers, x, mask)
    total = twice(alarms, words, row, output.to(tl.float32), _projected, (
        x, projection, output, column, N, HIDDEN_SIZE, NUM_LOGITS
    ))  # fmt: skip
    tile = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(sums + tile * SUMS_PADDED + output, total)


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
def _inverse_rms(
    sums: tl.tensor,
    like: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    NUM_TILES: tl.constexpr,
    SUMS_PADDED: tl.constexpr,
) -> tl.tensor:
    return tl.rsqrt(_sum_tiles(sums, like * 0, like >= 0, NUM_TILES, SUMS_PADDED) / SIZE + eps)


@triton.jit
def _layer_input(
    x: tl.tensor,
    sums: tl.tensor,
    factor: tl.tensor,
    base: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    eps: float,
    norm_eps: float,
    N: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_TILES: tl.constexpr,
    SUMS_PADDED: tl.constexpr,
) -> tl.tensor:
    stream = tl.arange(0, x.shape[0])[:, None]
    raw = _sum_tiles(sums, stream, stream < N, NUM_TILES, SUMS_PADDED) * factor
    read_weights = tl.sigmoid(raw * tl.load(scales) + tl.load(base + stream, stream < N, 0.0)) + eps
    mixed = tl.sum(read_weights * x, 0, keep_dims=True)
    mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) / HIDDEN_SIZE + norm_eps)
    return mixed * weight


@triton.jit
def _next_mix(
    sums: tl.tensor,
    factor: tl.tensor,
    base: tl.tensor,
    scales: tl.tensor,
    eps: float,
    N: tl.constexpr,
    NUM_TILES: tl.constexpr,
    SUMS_PADDED: tl.constexpr,
    NUM_LOGITS: tl.constexpr,
    SINKHORN_ITERATIONS: tl.constexpr,
    MAGNITUDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    stream = tl.arange(0, factor.shape[0])[:, None]
    to_stream = tl.arange(0, factor.shape[0])[None, :]
    raw = _sum_tiles(sums, N + stream, stream < N, NUM_TILES, SUMS_PADDED) * factor
    write_logits = raw * tl.load(scales + 1) + tl.load(base + N + stream, stream < N, 0.0)
    write_weights = MAGNITUDE * tl.sigmoid(write_logits)
    if NUM_LOGITS == 2 * N:
        write_weights, matrix = write_weights + eps, (stream == to_stream).to(tl.float32)
    else:
        cell, mask = 2 * N + stream * N + to_stream, (stream < N) & (to_stream < N)
        logits = _sum_tiles(sums, cell, mask, NUM_TILES, SUMS_PADDED) * factor
        logits *= tl.load(scales + 2)
        logits = tl.where(to_stream < N, logits + tl.load(base + cell, mask, 0.0), -1e30)
        matrix = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        matrix = tl.where(mask, matrix / tl.sum(matrix, 1, keep_dims=True) + eps, 0.0)
        matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
        for _ in range(SINKHORN_ITERATIONS - 1):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + eps
            matrix /= tl.sum(matrix, 0, keep_dims=True) + eps
    return write_weights, matrix


@triton.jit
def read_residuals(
    alarms: tl.tensor,
    words: tl.tensor,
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
    MAGNITUDE: tl.constexpr,
) -> None:
    """Write the next layer's normalised input, and set `mix` for its output. Grid: (rows,)."""
    row, stream = tl.program_id(0).to(tl.int64), tl.arange(0, N_PADDED)[:, None]
    sums += row * NUM_TILES * SUMS_PADDED
    factor = twice(alarms, words, row, stream.to(tl.float32), _inverse_rms, (
        sums + NUM_LOGITS, stream, norm_eps, N * HIDDEN_SIZE, NUM_TILES, SUMS_PADDED
    ))  # fmt: skip
    column = tl.arange(0, HIDDEN_PADDED)[None, :]
    in_row = column < HIDDEN_SIZE
    x = tl.load(residual + (row * N + stream) * HIDDEN_SIZE + column, (stream < N) & in_row, 0.0)
    weights = tl.load(weight + column, in_row, 0.0)
    layer_input = twice(alarms, words, row, weights, _layer_input, (
        x, sums, factor, base, scales, weights, eps, norm_eps, N, HIDDEN_SIZE, NUM_TILES,
        SUMS_PADDED,
    ))  # fmt: skip
    tl.store(out + row * HIDDEN_SIZE + column, layer_input, in_row)
    if NUM_LOGITS > N:
        like = factor, tl.zeros((N_PADDED, N_PADDED), tl.float32)
        write_weights, matrix = twice(alarms, words, row, like, _next_mix, (
            sums, factor, base, scales, eps, N, NUM_TILES, SUMS_PADDED, NUM_LOGITS,
            SINKHORN_ITERATIONS, MAGNITUDE,
        ))  # fmt: skip
        row_mix, to_stream = mix + row * (N + N * N), tl.arange(0, N_PADDED)[None, :]
        tl.store(row_mix + stream, write_weights, stream < N)
        tl.store(row_mix + N + stream * N + to_stream, matrix, (stream < N) & (to_stream < N))
