"""What every sentry does: it watches its own rank, answers probes, and sees that the rank ends."""

import asyncio
import contextlib
import mmap
import os
import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import psutil
import structlog

from lockstep.launch.signals import SIGNALS
from lockstep.monitor import flight_records, probes
from lockstep.monitor.protocol import (
    Message,
    Mismatch,
    Orders,
    Sighting,
    Signalled,
    Stop,
    fault,
    heard,
    tell,
    ticks,
)
from ranks.tracing.flight_recorder import FlightRecorder
from ranks.tracing.progress import RankState

log = structlog.get_logger()

# A full disk or a blocked log must not hold up the end.
RECORD_SECONDS = 3
EXIT_SECONDS = 1


class Sentry(ABC):
    def __init__(self, orders: Orders) -> None:
        self.orders = orders
        self.recorder = FlightRecorder(mmap.mmap(orders.recorder, 0, prot=mmap.PROT_READ))
        self.ready = False
        self._rank = os.getppid()
        self._stop: asyncio.Future[Stop] = asyncio.Future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._recording = asyncio.Lock()

    async def open(self) -> None:  # noqa: B027
        """Begin to listen to others."""

    @abstractmethod
    def report(self, message: Signalled | Stop) -> None:
        """Bring it to the one who decides."""

    @abstractmethod
    def tick(self, seconds: float, sighting: Sighting) -> None: ...

    def spread(self, stop: Stop) -> None:  # noqa: B027
        """Tell others of the end."""

    async def clear_up(self) -> None:  # noqa: B027
        """End whatever else this sentry answers for."""

    def from_rank(self, message: Message) -> None:
        if isinstance(message, Stop):
            self.report(message)
        elif isinstance(message, Mismatch):
            self.start(self._record("the ranks disagreed", message.step))

    def stop(self, stop: Stop) -> None:
        """The first cause stands."""
        if not self._stop.done():
            self._stop.set_result(stop)
            self.spread(stop)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def run(self, channel: socket.socket) -> None:
        orders, loop = self.orders, asyncio.get_running_loop()
        loop.add_reader(orders.signals, self._on_signals)
        for number in SIGNALS:
            loop.add_signal_handler(number, self.report, Signalled(number))
        if orders.probes is not None:
            await probes.answer(socket.socket(fileno=orders.probes), self._state)
        await self.open()
        reader, writer = await asyncio.open_connection(sock=channel)
        rank = self.start(self._hear_rank(reader))
        keeping_time = self.start(self._keep_time())

        stop = await self._stop
        keeping_time.cancel()
        ends = [self.start(self._account_for(stop)), self.start(self.clear_up())]
        await asyncio.wait(ends[:1], timeout=RECORD_SECONDS)
        await asyncio.wait(ends[1:])
        tell(writer, stop)
        await asyncio.wait([rank], timeout=0 if is_frozen(self._rank) else EXIT_SECONDS)
        if os.getppid() == self._rank and not rank.done():
            os.kill(self._rank, signal.SIGKILL)

    def _state(self) -> tuple[bool, bool]:
        return not self._stop.done(), self.ready and not self._stop.done()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.stop(Stop(1, f"the sentry of rank {self.orders.rank} failed: {error!r}"))

    def _on_signals(self) -> None:
        numbers = os.read(self.orders.signals, 64)
        if not numbers:
            asyncio.get_running_loop().remove_reader(self.orders.signals)
        for number in set(numbers).intersection(SIGNALS):
            self.report(Signalled(number))

    async def _hear_rank(self, reader: asyncio.StreamReader) -> None:
        kills = _kills_for_memory()
        async for message in heard(reader):
            self.from_rank(message)
        hint = "the kernel has killed a process for lack of memory" * (_kills_for_memory() > kills)
        self.report(fault(self.orders.rank, "exited", self.recorder.progress(), hint))

    async def _keep_time(self) -> None:
        orders = self.orders
        async for seconds in ticks():
            position = self.recorder.progress()
            self.tick(seconds, Sighting(position, is_frozen(self._rank)))
            with contextlib.suppress(psutil.Error):
                if orders.launcher not in (None, psutil.Process(self._rank).ppid()):
                    self.report(fault(orders.rank, "lost its torchrun", position))

    async def _account_for(self, stop: Stop) -> None:
        if stop.cause:
            where = {}
            if stop.position:
                where = {"step": stop.position.step, "phase": stop.position.phase}
            event = f"stopping: {stop.cause}"
            await asyncio.to_thread(log.critical, event, culprit=stop.culprit, **where)
        if stop.cause and self.recorder.progress().state is RankState.SERVING:
            await self._record(stop.cause, None)
        async with self._recording:  # A mismatch may be on its way to the disk.
            pass

    async def _record(self, cause: str, mismatch: int | None) -> None:
        # The steps are fetched at once, before the rank has gone far.
        steps, position = self.recorder.steps(), self.recorder.progress()
        orders = self.orders
        head = flight_records.Flight(
            flight_records.FORMAT,
            orders.run,
            orders.rank,
            orders.world_size,
            cause,
            mismatch,
            str(position),
        )
        async with self._recording:
            await asyncio.to_thread(
                flight_records.write, head, steps, orders.secret, orders.oversight
            )


def is_frozen(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def _kills_for_memory() -> int:
    with contextlib.suppress(OSError):
        counters = dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))
        return int(counters.get("oom_kill", 0))
    return 0
