"""The threads that read requests, so that the event loop only ever moves bytes and tokens."""

import asyncio
import contextvars
import heapq
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

MAX_SMALL_BYTES = 32 << 10

Result = TypeVar("Result")


class Workers:
    """Small inputs have a thread to themselves, so they never wait for a large one."""

    def __init__(self) -> None:
        self._small, self._large = _Worker(), _Worker()

    async def run(self, work: Callable[[], Result], size: int) -> Result:
        """Run `work`, whose input has `size` bytes. If it is cancelled early, it never runs."""
        return await (self._small if size <= MAX_SMALL_BYTES else self._large).run(work, size)


class _Worker:
    """Runs one piece of work at a time, and shares its time fairly between those that wait.

    Pieces run in the order in which they would end if all were read at once, at equal speeds. So
    a smaller input overtakes larger ones, but small ones cannot hold a large one back for ever.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()
        self._share = 0.0  # How many bytes a piece that had always waited would have had read.
        self._busy = False

    async def run(self, work: Callable[[], Result], size: int) -> Result:
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()
        heapq.heappush(self._waiting, (self._share + size, next(self._arrivals), turn))
        if not self._busy:
            self._pass_turn()
        try:
            await turn
            self._share += size / (len(self._waiting) + 1)
            return await loop.run_in_executor(self._thread, contextvars.copy_context().run, work)
        finally:
            if not turn.cancelled():
                self._pass_turn()

    def _pass_turn(self) -> None:
        self._busy = False
        while self._waiting and not self._busy:
            turn = heapq.heappop(self._waiting)[2]
            if not turn.cancelled():
                self._busy = True
                turn.set_result(None)
