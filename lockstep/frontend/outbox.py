"""Decides when open requests go to the ranks, and which of them a crash is counted against.

Requests that were running in a crash go back a few at a time, and the next few only once those
have a new token. Ranks compute the same bits again, so a request that crashes them does so again
at that point, and the others are not blamed with it.
"""

from lockstep.frontend.open_request import OpenRequest
from lockstep.frontend.state import Gate

MAX_CRASHES = 2
# They go back one at a time, unless that would take more rounds than this.
MAX_ROUNDS = 32


class Outbox:
    def __init__(self) -> None:
        # Each of these is a set in the order of arrival.
        self._unsent: dict[OpenRequest, None] = {}
        self._suspects: dict[OpenRequest, None] = {}  # These are unsent too.
        self._on_trial: set[OpenRequest] = set()
        self._round_size = 1

    @property
    def num_unsent(self) -> int:
        return len(self._unsent)

    def add(self, requests: list[OpenRequest]) -> None:
        self._unsent |= dict.fromkeys(requests)

    def remove(self, request: OpenRequest) -> bool:
        """Forget a request that has ended. Returns whether the ranks have it."""
        self._on_trial.discard(request)
        self._suspects.pop(request, None)
        return self._unsent.pop(request, True) is not None

    def clear_of_suspicion(self, request: OpenRequest) -> bool:
        """Note that a request has a new token. Returns whether that lets others go."""
        if request not in self._on_trial:
            return False
        self._on_trial.remove(request)
        return not self._on_trial

    def take_back(self, requests: list[OpenRequest]) -> None:
        """Note that the ranks have none of these any more. They must be all the open requests."""
        self._unsent = dict.fromkeys(requests)
        self._suspects = {
            each: None for each in requests if each in self._suspects or each in self._on_trial
        }
        self._on_trial = set()
        for request in requests:
            request.is_running = False

    def count_crash(self, requests: list[OpenRequest]) -> list[OpenRequest]:
        """Do what `take_back` does, after a crash. Returns the requests that are to fail."""
        running = [each for each in requests if each.is_running]
        blamed = [each for each in running if each in self._on_trial] or running
        for request in blamed:
            request.crashes += 1
        self._suspects |= dict.fromkeys(blamed)
        self.take_back(requests)
        self._round_size = -(-len(self._suspects) // MAX_ROUNDS)
        return [each for each in blamed if each.crashes >= MAX_CRASHES]

    def due(self, gate: Gate) -> list[OpenRequest]:
        """Remove and return the requests that are to be sent now."""
        if gate is Gate.CLOSED or self._on_trial:
            return []
        if self._suspects:
            due = list(self._suspects)[: self._round_size]
            self._on_trial = set(due)
        else:
            due = [each for each in self._unsent if each.was_sent or gate is Gate.OPEN]
        for request in due:
            del self._unsent[request]
            self._suspects.pop(request, None)
        return due
