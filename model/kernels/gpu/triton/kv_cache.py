"""Converts values to and from a KV cache, as model/kernels/kv_cache.py defines.

FP8 is converted by integer arithmetic, because Ampere has no instructions for it.
"""

import triton
import triton.language as tl

from lockstep.model.kernels import kv_cache

E4M3_MAX = tl.constexpr(kv_cache.E4M3_MAX)


@triton.jit
def store_cached(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 values in a cache."""
    if pointers.dtype.element_ty == tl.uint8:
        magnitude = tl.minimum(tl.abs(values), E4M3_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        # The ulp of 2^14 equals that of a subnormal E4M3 value, so adding 2^14 rounds to one.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(magnitude < 2.0**-6, subnormal, normal)
        code |= values.to(tl.int32, bitcast=True) >> 24 & 0x80
        tl.store(pointers, tl.where(tl.abs(values) < float("inf"), code, 0x7F).to(tl.uint8), mask)
    else:
        tl.store(pointers, values, mask)


@triton.jit
def load_cached(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Load a cache's values in the model's dtype, with zeros outside the mask."""
    if pointers.dtype.element_ty == tl.uint8:
        # Shifting the bits into a float16 gives the value / 256. For NaN, whose seven bits are all
        # set, adding 1 carries into the float16's highest exponent bit.
        half = tl.load(pointers, mask, 0).to(tl.int8).to(tl.int32) << 7 & 0xBF80
        half |= (half + 0x80) & 0x4000
        values = (half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0).to(dtype)
    else:
        values = tl.load(pointers, mask, 0.0)
    return values
