"""The matrix product of two tiles."""

import triton
import triton.language as tl


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, INTERPRETED: tl.constexpr) -> tl.tensor:
    """Return `acc + a @ b`, in float32.

    Triton's interpreter gets a float64 product instead. Its bf16 product is wrong, and its float32
    product rounds a row according to its place in the tile, which a GPU's does not.
    """
    if INTERPRETED:
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        acc += tl.dot(a, b, out_dtype=tl.float64).to(tl.float32)
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc
