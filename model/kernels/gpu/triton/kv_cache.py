"""Converts values to and from a KV cache, as model/kernels/kv_cache.py defines, and adds them up.

FP8 is converted by integer arithmetic, because Ampere has no instructions for it.
"""

import triton
import triton.language as tl

from lockstep.model.kernels import kv_cache

E4M3_MAX = tl.constexpr(kv_cache.E4M3_MAX)
FIRST_VALUE = tl.constexpr(4096)  # Its place in a token's sum, after the key.
STEP_WORDS = tl.constexpr(16)
SALT_FACTOR = tl.constexpr(0x1E3779B1)


@triton.jit
def _to_cached(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert float32 values for a cache of that type."""
    if dtype == tl.uint8:
        magnitude = tl.minimum(tl.abs(values), E4M3_MAX)
        bits = magnitude.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        # The ulp of 2^14 equals that of a subnormal E4M3 value, so adding 2^14 rounds to one.
        subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(magnitude < 2.0**-6, subnormal, normal)
        code |= values.to(tl.int32, bitcast=True) >> 24 & 0x80
        values = tl.where(tl.abs(values) < float("inf"), code, 0x7F)
    return values.to(dtype)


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


@triton.jit
def terms_of(stored: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Return what the values at these places add to a sum beside a cache or a state.

    Each 32-bit word has an odd factor, so the sum is the same whether it is taken by value or by
    word. A word's upper half counts twice, or flips of the highest bit in two words would cancel.
    """
    BITS: tl.constexpr = stored.dtype.primitive_bitwidth
    unsigned: tl.constexpr = tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.uint32
    at = places.to(tl.uint32)
    words = stored.to(unsigned, bitcast=True).to(tl.uint32) << at % (32 // BITS) * BITS
    index = at // (32 // BITS)
    factors = (2 * (index % STEP_WORDS) + 1) * (2 * (index - index % STEP_WORDS) + 1)
    return ((words + (words >> 16)) * factors).to(tl.int32, bitcast=True)


@triton.jit
def read_terms(starts: tl.tensor, SIZE: tl.constexpr, FIRST_PLACE: tl.constexpr) -> tl.tensor:
    """Read SIZE values from each of `starts`, and return terms that add up to each one's sum.

    Call it just after a product has read them. Taking them out of its operand would spill.
    """
    PER_WORD: tl.constexpr = 32 // starts.dtype.element_ty.primitive_bitwidth
    d = tl.arange(0, STEP_WORDS)[None, :]
    terms = tl.zeros((starts.shape[0], STEP_WORDS), tl.int32)
    if tl.constexpr(SIZE) % (PER_WORD * STEP_WORDS):
        for first in tl.static_range(0, SIZE, STEP_WORDS):
            values = tl.load(starts[:, None] + first + d, first + d < SIZE, 0)
            terms += terms_of(values, d + FIRST_PLACE + first)
    else:  # This takes two instructions for a word.
        pointers = starts.to(tl.pointer_type(tl.int32), bitcast=True)[:, None] + d
        for first in tl.static_range(0, SIZE // PER_WORD, STEP_WORDS):
            words = tl.load(pointers + first)
            upper = (words.to(tl.uint32, bitcast=True) >> 16).to(tl.int32, bitcast=True)
            terms += (words + upper) * (2 * (FIRST_PLACE // PER_WORD + first) + 1)
        terms *= 2 * d + 1
    return terms


@triton.jit
def total_of(terms: tl.tensor) -> tl.tensor:
    """Add up all the terms. Triton's interpreter cannot let such a sum wrap round by itself."""
    return tl.sum(terms.to(tl.int64)).to(tl.int32)


@triton.jit
def salt(position: tl.tensor) -> tl.tensor:
    """A token's sum includes this, so that it is wrong at any other position."""
    return (tl.cast(position, tl.int32) + 1) * SALT_FACTOR


@triton.jit
def store_cached(
    pointers: tl.tensor, values: tl.tensor, places: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Store rows of float32 values in a cache, and return each row's sum."""
    cached = _to_cached(values, pointers.dtype.element_ty)
    tl.store(pointers, cached, mask)
    return tl.sum(tl.where(mask, terms_of(cached, places), 0), 1)


@triton.jit
def last_checked(row: tl.tensor, positions: tl.tensor, block_table_offsets: tl.tensor) -> tl.tensor:
    """Return the position of the row before, if that is of the same sequence, or else -1.

    A row checks only the tokens after it, so a step checks each token in the first row to see it.
    """
    before = tl.load(block_table_offsets + row - 1, row > 0, -1)
    return tl.load(positions + row - 1, before == tl.load(block_table_offsets + row), -1)
