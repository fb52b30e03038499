"""The tag that identifies a collective, and the errors for ranks that are not in the same one."""

import enum
import struct
from collections.abc import Iterator
from dataclasses import dataclass


class Phase(enum.IntEnum):
    """The parts of a step. Metrics and flight records show these names."""

    START = 0
    ANNOUNCE = 1
    VERIFY = 2
    PROPOSE = 3
    VERDICT = 4


class Kind(enum.IntEnum):
    """The kinds of collective. Flight records and error messages show these names."""

    BROADCAST = 0
    EXCHANGE = 1  # An all-gather of byte messages.
    SUM = 2  # An all-reduce.
    GATHER = 3  # An all-gather of tensors.
    DISPATCH = 4  # An all-gather of the attention groups' rows.
    COMBINE = 5  # A reduce-scatter or a routed return, which gives each group its rows' sums.
    SHARDS = 6  # An all-gather of the columns that the ranks of one replica have computed.
    SCATTER = 7  # An all-to-all, which brings whole rows of logits to the ranks that sample them.


@dataclass(slots=True)
class Tag:
    """Identifies a collective. Ranks that arrive with different tags are out of order."""

    step: int
    phase: int
    kind: int
    size: int  # In bytes; 0 for messages, whose length may differ between ranks.

    def __iter__(self) -> Iterator[int]:
        return iter((self.step, self.phase, self.kind, self.size))

    def __str__(self) -> str:
        size = f" of {self.size} bytes" if self.size else ""
        phase = Phase(self.phase).name.lower()
        return f"the {Kind(self.kind).name.lower()}{size} in {phase} of step {self.step}"


# What goes before a rank's data on the wire: the tag, and then the length of its message.
LABEL = struct.Struct("<5q")
TAG_BYTES = 32


class CollectiveError(RuntimeError):
    """The ranks can no longer work together."""


class Disagreement(CollectiveError):
    """All ranks are alive, but they are not computing the same thing."""

    def __init__(self, message: str, faulty_rank: int | None = None) -> None:
        super().__init__(message)
        self.faulty_rank = faulty_rank


class OrderError(Disagreement):
    """The ranks are in different collectives."""


def check_order(tags: list[Tag]) -> None:
    """Raise unless every rank's tag equals rank 0's."""
    for rank, tag in enumerate(tags):
        if tag != tags[0]:
            raise OrderError(f"rank 0 is in {tags[0]}, but rank {rank} is in {tag}")
