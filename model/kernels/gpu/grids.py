"""Integer arithmetic for launch grids and tile sizes."""

from typing import Any


def ceil_div(count: int, size: Any) -> int:
    """Divide and round up. `size` may be a `tl.constexpr`."""
    return -(-count // int(size))


def next_power_of_2(count: int) -> int:
    """Round up to a power of two, which each dimension of a Triton tensor must be."""
    return 1 << (count - 1).bit_length()


def dot_size(count: int) -> int:
    """Round up to a size that `tl.dot` accepts for a dimension: a power of two, at least 16."""
    return max(next_power_of_2(count), 16)


def row_warps(size: int) -> int:
    """Return the warps of a program that holds a whole row of that many values."""
    return min(max(next_power_of_2(size) // 512, 4), 16)
