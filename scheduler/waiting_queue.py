"""The sequences that wait for a slot: their order, and the limits on how many there may be."""

from bisect import bisect_left, insort
from operator import attrgetter

from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.queue_load import QueueLoad
from lockstep.scheduler.request import ErrorCode, Failure, Request, validate_request
from lockstep.scheduler.sequence import Sequence

precedence = attrgetter("precedence")


class WaitingQueue:
    """Orders sequences by priority, and then by arrival. A preempted one gets its old place.

    A sequence that is held counts against the limits, but others pass it until it is released.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.ready: list[Sequence] = []
        self._config = config
        self._held: set[Sequence] = set()
        self._load = QueueLoad()

    def __len__(self) -> int:
        return len(self.ready) + len(self._held)

    def refusal(self, request: Request, free_slots: int) -> Failure | None:
        """Return why a request cannot join, or None. One that resumes had its room before."""
        config = self._config
        if request.resumed is None:
            if len(self) >= config.max_queue_size + free_slots:
                return queue_is_full(config.max_queue_size)
            if failure := self._load.refusal([request], config.max_queue_tokens):
                return failure
        return validate_request(
            request, config.vocab_size, config.max_seq_len, is_checked=self._load.holds
        )

    def add(self, sequence: Sequence) -> None:
        insort(self.ready, sequence, key=precedence)
        self._load.add(sequence.request, _own_tokens(sequence))

    def remove(self, sequence: Sequence) -> None:
        self.hold(sequence)
        self._held.remove(sequence)
        self._load.remove(sequence.request, _own_tokens(sequence))

    def hold(self, sequence: Sequence) -> None:
        if sequence not in self._held:
            del self.ready[bisect_left(self.ready, sequence.precedence, key=precedence)]
            self._held.add(sequence)

    def release(self, sequence: Sequence) -> None:
        self._held.remove(sequence)
        insort(self.ready, sequence, key=precedence)


def queue_is_full(max_queue_size: int) -> Failure:
    message = f"The queue is full ({max_queue_size} requests). Try again shortly."
    return Failure(ErrorCode.QUEUE_FULL, message)


def _own_tokens(sequence: Sequence) -> int:
    """A sequence that has been admitted before has a list of tokens to itself."""
    return len(sequence.tokens) if sequence.admission else 0
