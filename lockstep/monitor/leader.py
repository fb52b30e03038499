"""Rank 0's sentry is the hub. It hears all the others and the front end, and decides for all."""

import asyncio
import contextlib
import hmac
import os
import shutil
import signal
import socket

import structlog

from lockstep.launch.signals import status_after
from lockstep.monitor.base import Sentry, is_frozen
from lockstep.monitor.failure_detector import Watch
from lockstep.monitor.protocol import (
    Beat,
    Drain,
    FrontEndStarted,
    Greeting,
    Message,
    Orders,
    Sighting,
    Signalled,
    Stop,
    fault,
    heard,
    tell,
)
from ranks.tracing.progress import RankState

log = structlog.get_logger()

GREETING_SECONDS = 10
SYMPTOM_SECONDS = 0.5
# For the front end to send its last errors.
FLUSH_SECONDS = 3
# A front end that runs but says nothing may only be busy.
BUSY_SECONDS = 30


class Hub(Sentry):
    def __init__(self, orders: Orders) -> None:
        super().__init__(orders)
        self._watch = Watch(orders.world_size, orders.step_timeout, orders.oversight.join_timeout)
        self._workers: dict[int, asyncio.StreamWriter] = {}
        self._front_end: FrontEndStarted | None = None
        self._to_front_end: asyncio.StreamWriter | None = None
        self._front_end_gone = asyncio.Event()
        self._front_end_silent = 0.0
        self._draining = False

    @property
    def _served(self) -> bool:
        return self.recorder.progress().state is RankState.SERVING

    async def open(self) -> None:
        if self.orders.hub is not None:
            await asyncio.start_server(
                self._hear_worker, sock=socket.socket(fileno=self.orders.hub)
            )

    def from_rank(self, message: Message) -> None:
        if isinstance(message, FrontEndStarted):
            self._front_end = message
            self.start(self._hear_front_end())
        else:
            super().from_rank(message)

    def report(self, message: Signalled | Stop) -> None:
        match message:
            case Stop(symptom=True):
                asyncio.get_running_loop().call_later(SYMPTOM_SECONDS, self.stop, message)
            case Stop():
                self.stop(message)
            case Signalled(number) if number == signal.SIGINT or not self._served:
                self.stop(Stop(status_after(number, self.orders.serving)))
            case Signalled() if not self._draining:
                self._draining, self.ready = True, False
                log.info("draining", seconds=self.orders.oversight.shutdown_timeout)
                tell(self._to_front_end, Drain(self.orders.oversight.shutdown_timeout))

    def tick(self, seconds: float, sighting: Sighting) -> None:
        self._watch.see(0, sighting)
        if stop := self._watch.tick(seconds) or self._check_front_end(seconds):
            self.stop(stop)
        for writer in (self._to_front_end, *self._workers.values()):
            tell(writer, Beat(self.ready))

    def spread(self, stop: Stop) -> None:
        for writer in (self._to_front_end, *self._workers.values()):
            tell(writer, stop)

    async def clear_up(self) -> None:
        if not (front_end := self._front_end):
            return
        if self._served and not is_frozen(front_end.pid):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._front_end_gone.wait(), FLUSH_SECONDS)
        with contextlib.suppress(OSError):
            os.killpg(front_end.pid, signal.SIGKILL)
        shutil.rmtree(front_end.folder, ignore_errors=True)

    def _check_front_end(self, seconds: float) -> Stop | None:
        self._front_end_silent += seconds * self._served
        silent, patience = self._front_end_silent, self.orders.step_timeout
        if not self._front_end or silent <= patience:
            return None
        if is_frozen(self._front_end.pid) or silent > BUSY_SECONDS:
            return Stop(1, f"the front end froze, with rank 0 {self.recorder.progress()}")
        return None

    async def _hear_front_end(self) -> None:
        channel = socket.socket(fileno=self.orders.front_end)
        reader, self._to_front_end = await asyncio.open_connection(sock=channel)
        async for message in heard(reader):
            self._front_end_silent = 0
            if isinstance(message, Signalled):
                self.report(message)
            elif isinstance(message, Beat):
                self.ready = message.ready and not self._draining
        self._front_end_gone.set()
        self.stop(Stop(1, f"the front end exited, with rank 0 {self.recorder.progress()}"))

    async def _hear_worker(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        messages, greeting = heard(reader), None
        with contextlib.suppress(TimeoutError):
            greeting = await asyncio.wait_for(anext(messages, None), GREETING_SECONDS)
        if not (
            isinstance(greeting, Greeting)
            and hmac.compare_digest(greeting.secret.encode(), self.orders.secret.encode())
        ):
            writer.close()  # A stray, such as a port scan, must not bring the server down.
            return
        rank = greeting.rank
        self._workers[rank] = writer
        async for message in messages:
            if isinstance(message, Sighting):
                self._watch.see(rank, message)
            elif isinstance(message, Signalled | Stop):
                self.report(message)
        position = self._watch.ranks[rank].position
        self.stop(fault(rank, "was cut off", position, "its sentry has gone"))
