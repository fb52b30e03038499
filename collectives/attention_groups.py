"""How the ranks are divided into attention groups, for data-parallel attention."""

from typing import NamedTuple


class AttentionGroups(NamedTuple):
    """Each group is `size` ranks in a row, which all hold its sequences and compute their rows."""

    num_groups: int = 1
    size: int = 1

    def group_of(self, rank: int) -> int:
        return rank // self.size

    def share(self, rows: int) -> int:
        """Return how many of its group's rows each rank sends. The last may have fewer to send."""
        return -(-rows // self.size)


def group_counts(world_size: int) -> list[int]:
    """List the numbers of groups into which the ranks can be divided, the fewest first."""
    return [count for count in range(1, world_size + 1) if world_size % count == 0]


def validate_num_groups(num_groups: int, world_size: int) -> str | None:
    """Return an error message unless the groups can all be of one size."""
    if world_size % num_groups == 0:
        return None
    return (
        f"--data-parallel-size {num_groups} does not divide the number of ranks, {world_size}. "
        f"These values would: {', '.join(map(str, group_counts(world_size)))}."
    )


def ranks_left_out_with(rank: int, num_groups: int, world_size: int) -> range:
    """Return the ranks that must go if one does. Groups are all of one size, so its whole one."""
    size = world_size // num_groups if num_groups > 1 else 1
    return range(rank - rank % size, rank - rank % size + size)
