"""Checks the cheap operations, such as norms and activations, by computing them twice."""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.alarm import CODE, raise_alarm


@triton.jit
def unknown_zero(words: tl.tensor) -> tl.tensor:
    """Return 0, which the compiler cannot know."""
    return (tl.load(words + CODE) >> 62).to(tl.int32)


@triton.jit
def disguised(x: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """Return the same pointers or floats, so that the compiler reuses no result of them."""
    if x.dtype.is_ptr():
        x += zero * 16  # It stays aligned.
    elif x.dtype == tl.float32:
        x = (x.to(tl.int32, bitcast=True) ^ zero).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float64:
        x = (x.to(tl.int64, bitcast=True) ^ zero).to(tl.float64, bitcast=True)
    return x


@triton.jit
def _differs(first: tl.tensor, second: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The bits of a NaN mean nothing."""
    if not isinstance(first, tl.tensor):
        differs = _differs(first[0], second[0], rows)
        for index in tl.static_range(1, len(first)):
            differs |= _differs(first[index], second[index], rows)
    else:
        each = ((first != second) & ((first == first) | (second == second))).to(tl.int32)
        differs = (tl.max(each, 1) if len(rows.shape) else tl.max(each)) != 0
    return differs


@triton.jit
def twice(
    alarms: tl.tensor,
    words: tl.tensor,
    rows: tl.tensor,
    like: tl.tensor,
    compute: tl.constexpr,
    arguments: tl.tuple,
) -> tl.tensor:
    """Return `compute(*arguments)`: a tensor or a tuple, of the same shapes and types as `like`.

    With an alarm, a second result that differs raises it for `rows`: one row, or one for each of
    the result's. Both come from one piece of code, since two copies might add in different orders.
    """
    if words is None:
        result = compute(*arguments)
    else:
        zero, result, before = unknown_zero(words), like, like
        for turn in range(2 + zero):
            before = result
            own = turn & zero
            # In a variable, the constants among these would become tensors.
            result = compute(
                *[disguised(a, own) if isinstance(a, tl.tensor) else a for a in arguments]
            )
        raise_alarm(alarms, words, rows, _differs(before, result, rows))
    return result
