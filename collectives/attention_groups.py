"""How the ranks are divided into attention groups, for data-parallel attention."""

from typing import NamedTuple


class AttentionGroups(NamedTuple):
    """Each group is `size` ranks in a row, which all hold its sequences and compute their rows.

    It has `replicas` copies of attention and of the other dense layers. Each copy is split over
    `tp_size` ranks in a row.
    """

    num_groups: int = 1
    size: int = 1
    replicas: int = 1

    @classmethod
    def of(cls, world_size: int, num_groups: int, min_replicas: int = 1) -> "AttentionGroups":
        """Take the fewest replicas that divide a group and are enough, or one for each rank."""
        size = world_size // num_groups
        return cls(num_groups, size, next((n for n in divisors(size) if n >= min_replicas), size))

    @property
    def tp_size(self) -> int:
        return self.size // self.replicas

    def group_of(self, rank: int) -> int:
        return rank // self.size

    def tp_ranks(self, rank: int) -> range:
        """Return the ranks that share a replica with this one, which is among them."""
        first = rank - rank % self.tp_size
        return range(first, first + self.tp_size)

    def share(self, rows: int) -> int:
        """Return how many of its group's rows each rank sends. The last may have fewer to send."""
        return -(-rows // self.size)


def divisors(ranks: int) -> list[int]:
    """List the numbers of equal parts into which that many ranks can be divided, fewest first."""
    return [count for count in range(1, ranks + 1) if ranks % count == 0]


def validate_num_groups(num_groups: int, world_size: int) -> str | None:
    """Return an error message unless the groups can all be of one size."""
    if world_size % num_groups == 0:
        return None
    return (
        f"--data-parallel-size {num_groups} does not divide the number of ranks, {world_size}. "
        f"These values would: {', '.join(map(str, divisors(world_size)))}."
    )


def validate_replicas(replicas: int | None, num_groups: int, world_size: int) -> str | None:
    """Return an error message unless the groups, and their replicas, can all be of one size."""
    size = world_size // num_groups
    if (error := validate_num_groups(num_groups, world_size)) or size % (replicas or 1) == 0:
        return error
    return (
        f"--attention-replicas {replicas} does not divide the {size} rank(s) of an attention "
        f"group. These values would: {', '.join(map(str, divisors(size)))}."
    )


def ranks_left_out_with(rank: int, num_groups: int, world_size: int) -> range:
    """Return the ranks that must go if one does. Groups are all of one size, so its whole one."""
    size = world_size // num_groups if num_groups > 1 else 1
    return range(rank - rank % size, rank - rank % size + size)
