"""Which rank holds which experts, and how their outputs come back together.

Every rank has every row and computes the same routing, so dispatch moves nothing: a rank runs the
choices that fall in its share. Combine is one sum whose shape depends on the row count alone.
"""

# Each expert's weighted output is rounded to a multiple of this before any sum. Sums of such
# multiples are exact in float64 up to 2**25, so neither placement nor a transport's order can
# change a bit of them, and a NaN still spreads.
GRID = 2.0**-28


def share(count: int, rank: int, world: int) -> range:
    """A contiguous share of `count` things. Shares differ in size by at most one."""
    return range(count * rank // world, count * (rank + 1) // world)
