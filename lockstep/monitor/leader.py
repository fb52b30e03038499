"""Rank 0's monitor, which watches all ranks and the front end, and decides when they stop."""

import asyncio
import contextlib
import hmac
import os
import shutil
import signal
import socket

import structlog

from lockstep.launch.signals import exit_status_for
from lockstep.monitor.base import Monitor, is_frozen
from lockstep.monitor.failure_detector import FailureDetector
from lockstep.monitor.protocol import (
    Drain,
    FrontendStarted,
    Heartbeat,
    Message,
    MonitorArgs,
    RankHeartbeat,
    Register,
    SignalReceived,
    Stop,
    rank_fault,
    receive,
    send,
)
from ranks.tracing.progress import RankState

log = structlog.get_logger()

REGISTER_TIMEOUT_SECONDS = 10
# A secondary error waits this long, so that a report of the real cause can overtake it.
SECONDARY_ERROR_DELAY_SECONDS = 0.5
# The front end gets this long to send its last errors to the clients before it is killed.
FRONTEND_FLUSH_SECONDS = 3
# A front end that is running but sends no heartbeats may only be busy, so it gets this long.
FRONTEND_BUSY_SECONDS = 30


class LeaderMonitor(Monitor):
    """The monitor to which the other monitors and the front end connect."""

    def __init__(self, args: MonitorArgs) -> None:
        super().__init__(args)
        self._detector = FailureDetector(
            args.world_size, args.step_timeout, args.config.join_timeout
        )
        self._workers: dict[int, asyncio.StreamWriter] = {}
        self._frontend: FrontendStarted | None = None
        self._frontend_writer: asyncio.StreamWriter | None = None
        self._frontend_exited = asyncio.Event()
        self._frontend_silent_seconds = 0.0
        self._draining = False

    @property
    def _has_loaded(self) -> bool:
        return self.recorder.progress().state is RankState.SERVING

    async def listen(self) -> None:
        if self.args.leader_fd is not None:
            listener = socket.socket(fileno=self.args.leader_fd)
            await asyncio.start_server(self._receive_from_worker, sock=listener)

    def on_rank_message(self, message: Message) -> None:
        if isinstance(message, FrontendStarted):
            self._frontend = message
            self.spawn(self._receive_from_frontend())
        else:
            super().on_rank_message(message)

    def report(self, message: SignalReceived | Stop) -> None:
        match message:
            case Stop(secondary=True):
                loop = asyncio.get_running_loop()
                loop.call_later(SECONDARY_ERROR_DELAY_SECONDS, self.stop, message)
            case Stop():
                self.stop(message)
            case SignalReceived(signum) if signum == signal.SIGINT or not self._has_loaded:
                self.stop(Stop(exit_status_for(signum, self.args.is_server)))
            case SignalReceived() if not self._draining:
                self._draining, self.ready = True, False
                log.info("draining", seconds=self.args.config.shutdown_timeout)
                send(self._frontend_writer, Drain(self.args.config.shutdown_timeout))

    def tick(self, seconds: float, heartbeat: RankHeartbeat) -> None:
        self._detector.on_heartbeat(0, heartbeat)
        if stop := self._detector.tick(seconds) or self._check_frontend(seconds):
            self.stop(stop)
        self._broadcast(Heartbeat(self.ready))

    def broadcast_stop(self, stop: Stop) -> None:
        self._broadcast(stop)

    async def clean_up(self) -> None:
        if not (frontend := self._frontend):
            return
        if self._has_loaded and not is_frozen(frontend.pid):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._frontend_exited.wait(), FRONTEND_FLUSH_SECONDS)
        with contextlib.suppress(OSError):
            os.killpg(frontend.pid, signal.SIGKILL)
        shutil.rmtree(frontend.socket_folder, ignore_errors=True)

    def _broadcast(self, message: Message) -> None:
        for writer in (self._frontend_writer, *self._workers.values()):
            send(writer, message)

    def _check_frontend(self, seconds: float) -> Stop | None:
        if self._has_loaded:
            self._frontend_silent_seconds += seconds
        silent_seconds = self._frontend_silent_seconds
        if not self._frontend or silent_seconds <= self.args.step_timeout:
            return None
        if is_frozen(self._frontend.pid) or silent_seconds > FRONTEND_BUSY_SECONDS:
            return Stop(1, f"the front end froze, with rank 0 {self.recorder.progress()}")
        return None

    async def _receive_from_frontend(self) -> None:
        frontend_socket = socket.socket(fileno=self.args.frontend_fd)
        reader, self._frontend_writer = await asyncio.open_connection(sock=frontend_socket)
        async for message in receive(reader):
            self._frontend_silent_seconds = 0
            if isinstance(message, SignalReceived):
                self.report(message)
            elif isinstance(message, Heartbeat):
                self.ready = message.ready and not self._draining
        self._frontend_exited.set()
        self.stop(Stop(1, f"the front end exited, with rank 0 {self.recorder.progress()}"))

    async def _receive_from_worker(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        messages, first = receive(reader), None
        with contextlib.suppress(TimeoutError):
            first = await asyncio.wait_for(anext(messages, None), REGISTER_TIMEOUT_SECONDS)
        if not (
            isinstance(first, Register)
            and hmac.compare_digest(first.secret.encode(), self.args.secret.encode())
        ):
            writer.close()  # A stray connection, such as a port scan, must not stop the server.
            return
        rank = first.rank
        self._workers[rank] = writer
        async for message in messages:
            if isinstance(message, RankHeartbeat):
                self._detector.on_heartbeat(rank, message)
            elif isinstance(message, SignalReceived | Stop):
                self.report(message)
        progress = self._detector.ranks[rank].progress
        self.stop(rank_fault(rank, "was cut off", progress, "its monitor has gone"))
