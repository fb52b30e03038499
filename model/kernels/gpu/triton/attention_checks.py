"""Checks attention's products by their sums, a segment of keys at a time.

Sums agree only up to rounding. So a doubtful segment is computed again, and other bits are a fault.
The sums that grouped-query attention expects come from narrow products on the tensor cores. Their
operands have the model's dtype, so a float32 value is spread over three columns.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.alarm import RECOMPUTED, raise_alarm
from lockstep.model.kernels.gpu.triton.products import is_rounding

COLUMNS = tl.constexpr(8)
OF_KEYS, OF_VALUES, OF_WEIGHTS = map(tl.constexpr, (0, 4, 7))  # The first column of each sum.


@triton.jit
def signs(count: tl.constexpr) -> tl.tensor:
    """A sum subtracts every other term, so that an offset which all share hides no error."""
    return tl.where(tl.arange(0, count) % 2 == 0, 1.0, -1.0)


@triton.jit
def _part(FIRST: tl.constexpr) -> tl.tensor:
    """Return which of a sum's three parts each column holds, or -1."""
    part = tl.arange(0, COLUMNS)[None, :] - FIRST
    return tl.where((part >= 0) & (part < 3), part, -1)


@triton.jit
def _spread(values: tl.tensor, FIRST: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Return three columns that add up to `values`, among zeros."""
    part, high = _part(FIRST), values.to(dtype).to(tl.float32)
    middle = (values - high).to(dtype).to(tl.float32)
    low = tl.where(part == 2, values - high - middle, 0.0)
    return tl.where(part == 0, high, tl.where(part == 1, middle, low)).to(dtype)


@triton.jit
def key_factors(query: tl.tensor) -> tl.tensor:
    """A key times these gives the sum of its scores."""
    return _spread(tl.sum(query.to(tl.float32), 0)[:, None], OF_KEYS, query.dtype)


@triton.jit
def value_factors(DIM: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A value times these gives its sum, in each of three columns."""
    return tl.where(_part(OF_VALUES) >= 0, signs(DIM)[:, None], 0.0).to(dtype)


@triton.jit
def weight_factors(sums: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A query's weights times these give the sum of its results, and that of its weights."""
    ones = tl.where(tl.arange(0, COLUMNS)[None, :] == OF_WEIGHTS, 1.0, 0.0)
    return (_spread(sums, OF_VALUES, dtype).to(tl.float32) + ones).to(dtype)


@triton.jit
def doubts_scores(found: tl.tensor, expected: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """`found` has the sum of each query's scores, and `expected` the keys times `key_factors`."""
    by_key = tl.sum(tl.where(_part(OF_KEYS) >= 0, expected, 0.0), 1)
    error = tl.sum(found, 0) - tl.sum(by_key * signs(by_key.shape[0]), 0)
    return ~is_rounding(error, tl.sqrt(tl.sum(by_key * by_key, 0) + tl.sum(found * found, 0)), DIM)


@triton.jit
def doubts_values(
    total: tl.tensor, acc: tl.tensor, expected: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """Return which queries are doubtful. `expected` is their weights times `weight_factors`."""
    error = tl.sum(acc * signs(acc.shape[1])[None, :], 1)
    error -= tl.sum(tl.where(_part(OF_VALUES) >= 0, expected, 0.0), 1)
    weights = tl.sum(tl.where(tl.arange(0, COLUMNS)[None, :] == OF_WEIGHTS, expected, 0.0), 1)
    is_sound = is_rounding(error, tl.sqrt(tl.sum(acc * acc, 1)), KEYS)
    return ~(is_sound & (tl.abs(weights - total) <= total * 2.0**-7))  # They were rounded to bf16.


@triton.jit
def settle_doubts(
    turn: tl.tensor,
    doubts: tl.tensor,
    digests: tl.tensor,
    largest: tl.tensor,
    total: tl.tensor,
    acc: tl.tensor,
    alarms: tl.tensor,
    words: tl.tensor,
    rows: tl.tensor,
    COUNTS: tl.constexpr = True,
) -> tuple[tl.tensor, tl.tensor]:
    """End one turn at a segment. Return the next turn, which is 2 at the end, and `digests`."""
    count = tl.sum(doubts.to(tl.int64), 0)
    if (turn == 1) | (count > 0):
        own = tl.sum(_hashed(acc), 1) + _hashed(total) + _hashed(largest)
        if turn == 1:
            raise_alarm(alarms, words, rows, (own != digests) & (rows >= 0))
        elif COUNTS:
            tl.atomic_add(words + RECOMPUTED, count, sem="relaxed")
        turn, digests = turn + 1, own
    else:
        turn += 2
    return turn, digests


@triton.jit
def _hashed(values: tl.tensor) -> tl.tensor:
    return tl.where(values == values, values.to(tl.int32, bitcast=True), 1).to(tl.int64)
