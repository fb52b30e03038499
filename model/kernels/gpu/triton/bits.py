"""Functions of a float's bits that several kernels share: sort keys, and hashes."""

import triton
import triton.language as tl

from lockstep.model.kernels.reference import evidence, keys

INT31 = tl.constexpr(keys.INT31)
INFINITY_BITS = tl.constexpr(keys.INFINITY_BITS)
COLUMN_FACTOR = tl.constexpr(evidence.COLUMN_FACTOR)


@triton.jit
def to_keys(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Pack floats and token ids into int64 keys, which sort by the float and then the lower id."""
    bits = values.to(tl.int32, bitcast=True)
    bits = tl.where(bits & INT31 == 0, 0, bits)  # -0 must tie with +0.
    return ((bits ^ ((bits >> 31) & INT31)).to(tl.int64) << 32) + (ids ^ INT31)


@triton.jit
def key_token(key: tl.tensor) -> tl.tensor:
    return ((key & INT31) ^ INT31).to(tl.int32)


@triton.jit
def column_factors(columns: tl.tensor) -> tl.tensor:
    """Return an odd factor for each column, so that one change cannot vanish from a sum."""
    return (2 * columns.to(tl.int64) + 1) * COLUMN_FACTOR & INT31


@triton.jit
def weighted_sum(values: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return tl.sum(values * column_factors(columns), 0)
