"""Rank 0's monitor, which watches all ranks and the front end, and decides when they stop."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket

import msgspec
import structlog

from lockstep.launch.processes import is_frozen
from lockstep.launch.signals import exit_status_for
from lockstep.monitor.base import Monitor
from lockstep.monitor.failure_detector import FailureDetector
from lockstep.monitor.protocol import (
    FRONTEND_FLUSH_SECONDS,
    Admitted,
    ChannelOpened,
    Drain,
    FrontendExited,
    FrontendStarted,
    Heartbeat,
    Message,
    MonitorArgs,
    Planned,
    RankHeartbeat,
    SignalReceived,
    Stop,
    rank_fault,
    receive,
    receive_registration,
    send,
)

log = structlog.get_logger()

# A secondary error waits this long, so that a report of the real cause can overtake it.
SECONDARY_ERROR_DELAY_SECONDS = 0.5
# A front end that is running but sends no heartbeats may only be busy, so it gets this long.
FRONTEND_BUSY_SECONDS = 30


class LeaderMonitor(Monitor):
    """The monitor to which the other monitors connect.

    It talks to the front end directly if rank 0 has started that, and otherwise via the launcher.
    """

    def __init__(self, args: MonitorArgs) -> None:
        super().__init__(args)
        self._detector = FailureDetector(
            args.world_size, args.step_timeout, args.config.join_timeout
        )
        self._workers: dict[int, asyncio.StreamWriter] = {}
        self._frontend_pid = args.launcher.frontend_pid if args.launcher else None
        self._frontend_writer: asyncio.StreamWriter | None = None
        self._channel: ChannelOpened | None = None
        self._frontend_exited = asyncio.Event()
        self._frontend_silent_seconds = 0.0
        self._draining = False
        self._server: asyncio.Server | None = None

    async def listen(self) -> None:
        if not self.launcher:
            frontend_socket = socket.socket(fileno=self.args.frontend_fd)
            self._from_frontend, self._frontend_writer = await asyncio.open_connection(
                sock=frontend_socket
            )
        if self.args.leader_fd is not None:
            listener = socket.socket(fileno=self.args.leader_fd)
            self._server = await asyncio.start_server(self._receive_from_worker, sock=listener)

    def on_rank_message(self, message: Message) -> None:
        if isinstance(message, FrontendStarted):
            self._frontend_pid = message.pid
            self.spawn(self._receive_from_frontend())
        elif isinstance(message, ChannelOpened):
            self._channel = message
            send(self.launcher or self._frontend_writer, message)
        elif isinstance(message, Planned):
            send(self.launcher, message)
        else:
            super().on_rank_message(message)

    def on_launcher_message(self, message: Message) -> None:
        if isinstance(message, Heartbeat | FrontendExited):
            self._on_frontend_message(message)
        else:
            super().on_launcher_message(message)

    def stop(self, stop: Stop) -> None:
        super().stop(msgspec.structs.replace(stop, final=stop.final or self._draining))

    def report(self, message: SignalReceived | Stop) -> None:
        match message:
            case Stop(secondary=True):
                loop = asyncio.get_running_loop()
                loop.call_later(SECONDARY_ERROR_DELAY_SECONDS, self.stop, message)
            case Stop():
                self.stop(message)
            case SignalReceived(signum) if signum == signal.SIGINT or not self.has_served:
                self.stop(Stop(exit_status_for(signum, self.args.is_server)))
            case SignalReceived() if not self._draining:
                self._draining, self.ready = True, False
                log.info("draining", seconds=self.args.config.shutdown_timeout)
                send(
                    self.launcher or self._frontend_writer, Drain(self.args.config.shutdown_timeout)
                )

    def tick(self, seconds: float, heartbeat: RankHeartbeat) -> None:
        self._detector.on_heartbeat(0, heartbeat)
        if stop := self._detector.tick(seconds) or self._check_frontend(seconds):
            self.stop(stop)
        self._broadcast(Heartbeat(self.ready))

    def broadcast_stop(self, stop: Stop) -> None:
        self._broadcast(stop)

    async def clean_up(self) -> None:
        if (pid := self._frontend_pid) and not self.args.launcher:
            if self.has_served and not is_frozen(pid):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._frontend_exited.wait(), FRONTEND_FLUSH_SECONDS)
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        if self._channel:
            shutil.rmtree(self._channel.socket_folder, ignore_errors=True)

    def _broadcast(self, message: Message) -> None:
        frontend = self._frontend_writer if self._frontend_pid else None
        for writer in (frontend, *self._workers.values()):
            send(writer, message)

    def _check_frontend(self, seconds: float) -> Stop | None:
        if self.has_served:
            self._frontend_silent_seconds += seconds
        silent_seconds = self._frontend_silent_seconds
        if not self._frontend_pid or silent_seconds <= self.args.step_timeout:
            return None
        if is_frozen(self._frontend_pid) or silent_seconds > FRONTEND_BUSY_SECONDS:
            return self._frontend_fault("froze")
        return None

    def _frontend_fault(self, what: str) -> Stop:
        return Stop(1, f"the front end {what}, with rank 0 {self.recorder.progress()}", final=True)

    def _on_frontend_message(self, message: Message) -> None:
        self._frontend_silent_seconds = 0
        match message:
            case SignalReceived():
                self.report(message)
            case Heartbeat():
                self.ready = message.ready and not self._draining
            case FrontendExited():
                self._frontend_exited.set()
                self.stop(self._frontend_fault("exited"))

    async def _receive_from_frontend(self) -> None:
        async for message in receive(self._from_frontend):
            self._on_frontend_message(message)
        self._on_frontend_message(FrontendExited())

    async def _receive_from_worker(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        messages = receive(reader)
        rank = await receive_registration(messages, self.args.ticket)
        if rank is None or rank in self._workers or not 0 < rank < self.args.world_size:
            writer.close()  # A stray connection, such as a port scan, must not stop the server.
            return
        self._workers[rank] = writer
        send(writer, Admitted(self.args.run_id, self.args.secret))
        if self._server and len(self._workers) == self.args.world_size - 1:
            self._server.close()  # The ticket, which was in the store, is now of no use.
        async for message in messages:
            if isinstance(message, RankHeartbeat):
                self._detector.on_heartbeat(rank, message)
            elif isinstance(message, SignalReceived | Stop):
                self.report(message)
        progress = self._detector.ranks[rank].progress
        self.stop(rank_fault(rank, "was cut off", progress, "its monitor has gone"))
