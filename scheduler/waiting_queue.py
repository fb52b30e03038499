"""The sequences that wait for a slot, in the order in which they get one."""

from bisect import bisect_left, insort
from operator import attrgetter

from scheduler.sequence import Sequence

precedence = attrgetter("precedence")


class WaitingQueue:
    """Orders sequences by priority, and then by arrival. A preempted one gets its old place."""

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []

    def __len__(self) -> int:
        return len(self.sequences)

    def add(self, sequence: Sequence) -> None:
        insort(self.sequences, sequence, key=precedence)

    def remove(self, sequence: Sequence) -> None:
        del self.sequences[bisect_left(self.sequences, sequence.precedence, key=precedence)]
