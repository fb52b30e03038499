"""Counts what waiting requests hold in memory, with the parts that their choices share once."""

from collections import Counter
from collections.abc import Iterator

from lockstep.scheduler.request import (
    LARGE_FIELDS,
    LARGE_SAMPLING_FIELDS,
    ErrorCode,
    Failure,
    Request,
)

# A token in a list takes as much memory as this many characters can.
CHARACTERS_PER_TOKEN = 10
# An entry of a set or a dict, or a list in a list, takes as much as this many tokens.
TOKENS_PER_ENTRY = 3


class QueueLoad:
    """The unit is a prompt's token. Parts are shared if they are the same object."""

    def __init__(self) -> None:
        self.tokens = 0
        self._holders: Counter[int] = Counter()  # By the part's id, which a holder keeps alive.

    def holds(self, part: object) -> bool:
        return id(part) in self._holders

    def refusal(self, requests: list[Request], max_tokens: int | None) -> Failure | None:
        """Return why there is no room for the requests, or None. An empty queue takes any."""
        if not (max_tokens and self.tokens):
            return None
        parts = {id(part): part for request in requests for part in _large_parts(request)}
        added = sum(_size(part) for part in parts.values() if not self.holds(part))
        if not added or self.tokens + added <= max_tokens:
            return None
        message = f"The queue is full ({max_tokens} prompt tokens). Try again shortly."
        return Failure(ErrorCode.QUEUE_FULL, message)

    def add(self, request: Request, own_tokens: int = 0) -> None:
        """`own_tokens` are those that the request holds beside its fields."""
        self.tokens += own_tokens
        for part in _large_parts(request):
            if not self.holds(part):
                self.tokens += _size(part)
            self._holders[id(part)] += 1

    def remove(self, request: Request, own_tokens: int = 0) -> None:
        self.tokens -= own_tokens
        for part in _large_parts(request):
            self._holders[id(part)] -= 1
            if not self._holders[id(part)]:
                del self._holders[id(part)]
                self.tokens -= _size(part)


Part = str | list[int] | list[list[int]] | frozenset[int] | dict[int, float]


def _large_parts(request: Request) -> Iterator[Part]:
    for owner, names in ((request, LARGE_FIELDS), (request.sampling, LARGE_SAMPLING_FIELDS)):
        yield from filter(None, (getattr(owner, name) for name in names))


def _size(part: Part) -> int:
    if isinstance(part, str):
        return len(part) // CHARACTERS_PER_TOKEN
    if not isinstance(part, list):
        return TOKENS_PER_ENTRY * len(part)
    if isinstance(part[0], int):
        return len(part)
    return sum(TOKENS_PER_ENTRY + len(run) for run in part if isinstance(run, list))
