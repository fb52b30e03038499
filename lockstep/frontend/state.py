"""The server's state: whether it takes requests, and whether they go on to the ranks.

The ranks keep none of it, so ranks that have restarted are brought back to it from here.
"""

import asyncio
import enum
from collections.abc import Callable, Iterable
from typing import Literal

from lockstep.frontend.errors import ApiError
from lockstep.scheduler.request import ErrorCode, Failure

LOADING = Failure(ErrorCode.UNAVAILABLE, "The model is still loading.")
DRAINING = Failure(ErrorCode.UNAVAILABLE, "The server is draining.")
SHUTTING_DOWN = Failure(ErrorCode.UNAVAILABLE, "The server is shutting down.")

WakeTag = Literal["weights", "kv_cache", "scheduling"]


class Ranks(enum.Enum):
    ABSENT = enum.auto()
    LOADING = enum.auto()  # They are connected, and may not have the right weights yet.
    READY = enum.auto()


class Gate(enum.Enum):
    """Which requests go to the ranks."""

    OPEN = enum.auto()
    FINISHING = enum.auto()  # Only those that have been sent before.
    CLOSED = enum.auto()


class ServerState:
    """Anyone may read its fields. Only its own methods change them."""

    def __init__(self) -> None:
        self.ranks = Ranks.ABSENT
        self.has_started = False  # Whether any ranks have been ready.
        self.restarts = 0
        self.is_paused = False
        self.asleep: frozenset[WakeTag] = frozenset()
        self.has_dropped = False  # Whether the ranks have given back their memory, for a sleep.
        self.no_weights: Failure | None = None  # Why the right weights could not be loaded again.
        self.stopping: Failure | None = None  # What new requests get, once the drain has begun.
        self.is_closed = False
        self._control_gate: Gate | None = None  # While a control route is at work.
        self._changed = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self.ranks is Ranks.READY

    @property
    def is_stopped(self) -> bool:
        return self.is_paused or bool(self.asleep)

    @property
    def gate(self) -> Gate:
        if self.is_stopped or not self.is_ready:
            return Gate.CLOSED
        return self._control_gate or Gate.OPEN

    def check_available(self) -> None:
        """Raise an ApiError with status 503 unless the server takes requests."""
        if failure := self.stopping or self.no_weights or (not self.has_started and LOADING):
            raise ApiError.from_failure(failure)

    async def until_ready(self) -> bool:
        """Wait for start-up, or a restart, to end. Returns whether the server is still there."""
        await self._until(lambda: self.is_ready or self.is_closed)
        return not self.is_closed

    async def until_stopping(self) -> None:
        await self._until(lambda: self.stopping is not None)

    def ranks_connected(self) -> None:
        self.ranks = Ranks.LOADING

    def ranks_ready(self) -> None:
        """Note that the ranks have the right weights, unless they have gone meanwhile."""
        if self.ranks is Ranks.LOADING:
            self.ranks, self.has_started = Ranks.READY, True
            self._notify()

    def ranks_lost(self) -> None:
        self.ranks, self.restarts = Ranks.ABSENT, self.restarts + 1

    def set_control_gate(self, gate: Gate | None) -> None:
        self._control_gate = gate

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused

    def sleep(self, level: int) -> None:
        """Level 0 only stops scheduling. Any other has also freed the weights and the caches."""
        self.asleep |= {"weights", "kv_cache"} if level else {"scheduling"}
        self.has_dropped |= level > 0

    def still_asleep(self, woken: Iterable[WakeTag]) -> frozenset[WakeTag]:
        """Return what would sleep on if these tags were woken. No tag at all wakes everything."""
        return self.asleep - set(woken) if woken else frozenset()

    def wake(self, tags: Iterable[WakeTag]) -> None:
        """Wake these tags. Before the last one wakes, dropped weights must have been loaded."""
        self.asleep = self.still_asleep(tags)
        if self.has_dropped and not self.asleep:
            self.has_dropped, self.no_weights = False, None

    def set_no_weights(self, cause: Failure | None) -> None:
        self.no_weights = cause

    def drain(self) -> None:
        self.stopping = self.stopping or DRAINING
        self._notify()

    def close(self, cause: Failure) -> None:
        self.stopping, self.is_closed = cause, True
        self._notify()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
