"""A rank's number and the size of its group, from the environment that torchrun sets."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @classmethod
    def from_environment(cls) -> "RankInfo":
        if "LOCAL_WORLD_SIZE" not in os.environ:
            return cls()
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return cls(*(int(os.environ[name]) for name in names))

    @property
    def one_host(self) -> bool:
        return self.world_size == self.local_world_size


def name_numbers(noun: str, numbers: list[int]) -> str:
    """Word a list for a message, such as `rank 3` or `ranks 1, 2 and 5`."""
    *most, last = map(str, numbers)
    return f"{noun}s {', '.join(most)} and {last}" if most else f"{noun} {last}"
