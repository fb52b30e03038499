"""How a kernel reports wrong rows. It takes an `Alarm` as `alarms` and `words`, or two Nones."""

import triton
import triton.language as tl

from lockstep.model.kernels import types
from lockstep.model.kernels.types import AlarmWord

ANY_MATRIX = tl.constexpr(types.ANY_MATRIX)
CODE = tl.constexpr(AlarmWord.CODE.value)
STRIDE = tl.constexpr(AlarmWord.STRIDE.value)
RECOMPUTED = tl.constexpr(AlarmWord.RECOMPUTED.value)
GLITCH_BITS = tl.constexpr(AlarmWord.GLITCH_BITS.value)
GLITCH_MATRIX = tl.constexpr(AlarmWord.GLITCH_MATRIX.value)
GLITCH_ROW = tl.constexpr(AlarmWord.GLITCH_ROW.value)
GLITCH_COLUMN = tl.constexpr(AlarmWord.GLITCH_COLUMN.value)


@triton.jit
def raise_alarm(alarms: tl.tensor, words: tl.tensor, rows: tl.tensor, is_wrong: tl.tensor) -> None:
    """Report those of `rows` that are wrong. It may be one row, or a vector of them."""
    if (tl.max(is_wrong.to(tl.int32)) if len(is_wrong.shape) else is_wrong.to(tl.int32)) != 0:
        flags = alarms + rows * tl.load(words + STRIDE)
        tl.atomic_max(flags, tl.load(words + CODE), is_wrong, sem="relaxed")


@triton.jit
def glitch_bits(words: tl.tensor) -> tl.tensor:
    return tl.load(words + GLITCH_BITS).to(tl.int32)


@triton.jit
def strike(
    results: tl.tensor,
    words: tl.tensor,
    bits: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """Flip a glitch's `bits` in the result that it names, if that is one of these."""
    if bits != 0:
        matrix = tl.load(words + GLITCH_MATRIX).to(tl.int32)
        is_struck = (rows == tl.load(words + GLITCH_ROW).to(tl.int32)) & (
            (matrix == ANY_MATRIX) | (matrices == matrix)
        )
        is_struck &= columns == tl.load(words + GLITCH_COLUMN).to(tl.int32)
        flipped = results.to(tl.int32, bitcast=True) ^ tl.where(is_struck, bits, 0)
        results = flipped.to(tl.float32, bitcast=True)
    return results
