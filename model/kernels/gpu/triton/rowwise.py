"""Norms and gates. No program reads more than one row."""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.evidence import checksum_row
from lockstep.model.kernels.gpu.triton.twice import twice


@triton.jit
def _added(
    x: tl.tensor,
    total: tl.tensor,
    shared: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    scale: float,
) -> tl.tensor:
    if shared is not None:
        total += tl.load(shared + offsets, mask, 0.0).to(total.dtype)
    return x + scale * total.to(tl.float32)


@triton.jit
def _normed(
    x: tl.tensor, measured: tl.tensor, weight: tl.tensor, eps: float, SIZE: tl.constexpr
) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(measured * measured, 0) / SIZE + eps) * weight


@triton.jit
def _gated(x: tl.tensor, gates: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(gates)


@triton.jit
def _gated_and_normed(
    x: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    SILU: tl.constexpr,
) -> tl.tensor:
    gated = x * _gated(z, z) if SILU else _gated(x, z)
    return _normed(gated, gated if GATE_FIRST else x, weight, eps, SIZE)


@triton.jit
def add_norm(
    alarms: tl.tensor,
    words: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    scale: float,
    eps: float,
    HIDDEN_SIZE: tl.constexpr,
    HIDDEN_PADDED: tl.constexpr,
    shared: tl.tensor,
    by_row: tl.tensor,
    layer: tl.tensor,
    positions: tl.tensor,
    LIMIT: tl.constexpr,
    GRID: tl.constexpr,
) -> None:
    """Add `scale * delta` to the residual, and write its RMS norm. Grid: (rows,).

    The arguments from `shared` on are for a `delta` that is the total of an `ExpertSum`.
    """
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HIDDEN_PADDED)
    offsets, mask = row * HIDDEN_SIZE + columns, columns < HIDDEN_SIZE
    x = tl.load(residual + offsets, mask, 0.0)
    if delta is not None:
        total = tl.load(delta + offsets, mask, 0.0)
        if by_row is not None:
            position = tl.load(positions + row)
            if position >= 0:
                checksum_row(by_row, layer, row, position, total, LIMIT, GRID, False)
        x = twice(alarms, words, row, x, _added, (x, total, shared, offsets, mask, scale))
        tl.store(residual + offsets, x, mask)
    factors = tl.load(weight + columns, mask, 0.0)
    y = twice(alarms, words, row, x, _normed, (x, x, factors, eps, HIDDEN_SIZE))
    tl.store(out + offsets, y, mask)


@triton.jit
def sigmoid_gate(
    alarms: tl.tensor,
    words: tl.tensor,
    x: tl.tensor,
    gates: tl.tensor,
    DIM: tl.constexpr,
    NUM_GATES: tl.constexpr,
    DIM_PADDED: tl.constexpr,
) -> None:
    """Multiply `x` in place by the sigmoids of `gates`. Grid: (rows,)."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, DIM_PADDED)
    pointers, mask = x + row * DIM + columns, columns < DIM
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    own = tl.load(gates + row * NUM_GATES + columns % NUM_GATES, mask, 0.0)
    tl.store(pointers, twice(alarms, words, row, values, _gated, (values, own)), mask)


@triton.jit
def _scaled(x: tl.tensor, periods: tl.tensor, base: float, growth: float) -> tl.tensor:
    return x * (base + growth * tl.log(1.0 + periods))


@triton.jit
def scale_columns(
    alarms: tl.tensor,
    words: tl.tensor,
    x: tl.tensor,
    positions: tl.tensor,
    base: float,
    growth: float,
    PERIOD: tl.constexpr,
    DIM: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    COUNT_PADDED: tl.constexpr,
) -> None:
    """Scale COUNT columns from FIRST on, in place. See `RowScale`. Grid: (rows,)."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COUNT_PADDED)
    pointers, mask = x + row * DIM + FIRST + columns, columns < COUNT
    values = tl.load(pointers, mask, 0.0)
    periods = (tl.maximum(tl.load(positions + row), 0) // PERIOD).to(tl.float32)
    scaled = twice(alarms, words, row, values, _scaled, (values, periods, base, growth))
    tl.store(pointers, scaled, mask)


@triton.jit
def gated_norm(
    alarms: tl.tensor,
    words: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    """Gate `x` by the last DIM values of `rows`, and normalise each group.

    Grid: (rows, groups).
    """
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP_PADDED)
    columns, mask = tl.program_id(1) * GROUP_SIZE + lanes, lanes < GROUP_SIZE
    values = tl.load(x + row * DIM + columns, mask, 0.0)
    z = tl.load(rows + (row + 1) * ROW_STRIDE - DIM + columns, mask, 0.0)
    factors = tl.load(weight + columns, mask, 0.0)
    y = twice(alarms, words, row, z, _gated_and_normed, (
        values, z, factors, eps, GROUP_SIZE, GATE_FIRST, SILU
    ))  # fmt: skip
    tl.store(out + row * DIM + columns, y, mask)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    # ln(1 + y) = 2 atanh(y / (2 + y)), which keeps its precision where y is tiny.
    y = tl.exp(-tl.abs(x))
    s = y / (y + 2.0)
    series = tl.zeros_like(s)
    for term in tl.static_range(8):
        series = series * (s * s) + 2.0 / (15 - 2 * term)
    return series * s + tl.where(x > 0, x, 0.0)
