"""Single instructions on 32-bit words that hold two bfloat16 values, the first in the low half.

The compiler finds none of them by itself. The interpreter gets each one's definition instead.
"""

import triton
import triton.language as tl

ONES, NEGATIVE_ZEROS = tl.constexpr(0x3F803F80), tl.constexpr(0x80008000 - 2**32)


@triton.jit
def _instruction(TEXT: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    zeros = tl.zeros_like(a)
    return tl.inline_asm_elementwise(
        TEXT, "=r,r,r,r", [a, zeros + b, zeros + c], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def permute(
    a: tl.tensor, b: tl.tensor, SELECTORS: tl.constexpr, INTERPRETED: tl.constexpr
) -> tl.tensor:
    """Each nibble of SELECTORS picks a byte of a (0 to 3) or of b (4 to 7).

    With 8 added, it picks eight copies of that byte's sign bit instead.
    """
    if INTERPRETED:
        result = tl.zeros_like(a)
        for place in tl.static_range(4):
            byte = (b if SELECTORS >> 4 * place & 4 else a) << 24 - 8 * (SELECTORS >> 4 * place & 3)
            result |= (byte >> (31 if SELECTORS >> 4 * place & 8 else 24) & 0xFF) << 8 * place
    else:
        result = _instruction("prmt.b32 $0, $1, $2, $3;", a, b, SELECTORS)
    return result


@triton.jit
def mask_and_flip(
    a: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr, INTERPRETED: tl.constexpr
) -> tl.tensor:
    if INTERPRETED:
        result = a & MASK ^ BITS
    else:
        result = _instruction("lop3.b32 $0, $1, $2, $3, (0xF0 & 0xCC) ^ 0xAA;", a, MASK, BITS)
    return result


@triton.jit
def _half(pairs: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return (pairs >> SHIFT << 16).to(tl.float32, bitcast=True)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, INTERPRETED: tl.constexpr) -> tl.tensor:
    """Return `a * b + c` for both halves. bfloat16 must hold the results exactly."""
    if INTERPRETED:
        result = tl.zeros_like(a)
        b, c = result + b, result + c
        for shift in tl.static_range(0, 32, 16):
            exact = _half(a, shift) * _half(b, shift) + _half(c, shift)
            result |= (exact.to(tl.int32, bitcast=True) >> 16 & 0xFFFF) << shift
    else:
        result = _instruction("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)
    return result


@triton.jit
def to_values(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return a matrix that is twice as wide."""
    if dtype == tl.bfloat16:
        bits = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        values = bits.to(tl.bfloat16, bitcast=True)
    else:
        values = tl.interleave(_half(pairs, 0), _half(pairs, 16))
    return values
