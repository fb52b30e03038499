"""What every monitor does: it watches its own rank, answers probes, and ends the rank."""

import asyncio
import contextlib
import mmap
import os
import shutil
import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import psutil
import structlog

from lockstep.launch.processes import is_frozen
from lockstep.launch.signals import STOP_SIGNALS
from lockstep.monitor import flight_records, probes
from lockstep.monitor.protocol import (
    Heartbeat,
    Message,
    Mismatch,
    MonitorArgs,
    RankHeartbeat,
    Register,
    SignalReceived,
    Stop,
    rank_fault,
    receive,
    send,
    ticks,
)
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.ranks.tracing.progress import RankState

log = structlog.get_logger()

# The last log line and flight record get this long, so that a full disk or a blocked log cannot
# keep the server from stopping.
RECORD_TIMEOUT_SECONDS = 3
# A rank that has been told to exit is killed after this long.
EXIT_TIMEOUT_SECONDS = 1
# torchrun sends SIGTERM to the other ranks when one has died. Under the launcher that signal waits
# this long, so that it is not taken for a user's wish to stop for good.
SIGTERM_DELAY_SECONDS = 1.5


class Monitor(ABC):
    """The part that `LeaderMonitor` and `WorkerMonitor` have in common."""

    def __init__(self, args: MonitorArgs) -> None:
        self.args = args
        self.recorder = FlightRecorder(mmap.mmap(args.recorder_fd, 0, prot=mmap.PROT_READ))
        self.ready = False
        self.launcher: asyncio.StreamWriter | None = None
        self._has_served = False
        self._rank_pid = os.getppid()
        self._stop: asyncio.Future[Stop] = asyncio.Future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._record_lock = asyncio.Lock()

    @property
    def has_served(self) -> bool:
        """Whether start-up has ended. The rank may be loading again, for new weights."""
        self._has_served |= self.recorder.progress().state >= RankState.SERVING
        return self._has_served

    async def listen(self) -> None:  # noqa: B027
        """Start accepting connections from the other monitors."""

    @abstractmethod
    def report(self, message: SignalReceived | Stop) -> None:
        """Pass a signal or a proposed stop to the monitor that decides, which may be this one."""

    @abstractmethod
    def tick(self, seconds: float, heartbeat: RankHeartbeat) -> None:
        """Send heartbeats and check timeouts. `heartbeat` describes this monitor's own rank."""

    def broadcast_stop(self, stop: Stop) -> None:  # noqa: B027
        """Tell the other processes that the server is stopping."""

    async def clean_up(self) -> None:  # noqa: B027
        """End any process, apart from the rank, that this monitor is responsible for."""

    def on_rank_message(self, message: Message) -> None:
        """Handle a message from this monitor's own rank."""
        if isinstance(message, Stop):
            self.report(message)
        elif isinstance(message, Mismatch):
            self.spawn(self._write_flight_record("the ranks disagreed", message.step))

    def on_launcher_message(self, message: Message) -> None:
        if isinstance(message, SignalReceived | Stop):
            self.report(message)

    def stop(self, stop: Stop) -> None:
        """Begin to stop. Only the first call counts, so the first cause is the one reported."""
        if not self._stop.done():
            self._stop.set_result(stop)
            send(self.launcher, stop)
            self.broadcast_stop(stop)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a background task. If it raises, the server stops."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    async def run(self, rank_socket: socket.socket) -> None:
        """Watch the rank until the server stops, and then make sure that the rank exits."""
        args, loop = self.args, asyncio.get_running_loop()
        loop.add_reader(args.signals_fd, self._on_rank_signals)
        for signum in STOP_SIGNALS:
            loop.add_signal_handler(signum, self.report, SignalReceived(signum))
        if args.probe_fd is not None:
            await probes.start_server(socket.socket(fileno=args.probe_fd), self._live_and_ready)
        if args.launcher:
            from_launcher, self.launcher = await asyncio.open_unix_connection(args.launcher.address)
            send(self.launcher, Register(args.rank, args.launcher.secret))
            self.spawn(self._receive_from_launcher(from_launcher))
        await self.listen()
        reader, writer = await asyncio.open_connection(sock=rank_socket)
        rank_connection = self.spawn(self._receive_from_rank(reader))
        ticking = self.spawn(self._tick_forever())

        stop = await self._stop
        ticking.cancel()
        recording = self.spawn(self._log_and_record(stop))
        cleaning = self.spawn(self.clean_up())
        await asyncio.wait([recording], timeout=RECORD_TIMEOUT_SECONDS)
        await asyncio.wait([cleaning])
        send(writer, stop)
        timeout = 0 if is_frozen(self._rank_pid) else EXIT_TIMEOUT_SECONDS
        await asyncio.wait([rank_connection], timeout=timeout)
        # If the rank is no longer our parent it has exited, and its id may have been reused.
        if os.getppid() == self._rank_pid and not rank_connection.done():
            os.kill(self._rank_pid, signal.SIGKILL)
        if self.launcher is None:  # Otherwise the next ranks may need the files.
            shutil.rmtree(args.staging_folder, ignore_errors=True)

    def _live_and_ready(self) -> tuple[bool, bool]:
        live = not self._stop.done()
        return live, live and self.ready

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.stop(Stop(1, f"the monitor of rank {self.args.rank} failed: {error!r}"))

    def _on_rank_signals(self) -> None:
        signums = os.read(self.args.signals_fd, 64)
        if not signums:
            asyncio.get_running_loop().remove_reader(self.args.signals_fd)
        for signum in set(signums).intersection(STOP_SIGNALS):
            # The signal can come before the launcher has been reached, so its address decides.
            delay = SIGTERM_DELAY_SECONDS if self.args.launcher and signum == signal.SIGTERM else 0
            asyncio.get_running_loop().call_later(delay, self.report, SignalReceived(signum))

    async def _receive_from_launcher(self, reader: asyncio.StreamReader) -> None:
        async for message in receive(reader):
            self.on_launcher_message(message)
        self.launcher = None  # `_tick_forever` reports the loss.

    async def _receive_from_rank(self, reader: asyncio.StreamReader) -> None:
        """Handle the rank's messages. The connection closes only when the rank has exited."""
        oom_kills_before = _count_oom_kills()
        async for message in receive(reader):
            self.on_rank_message(message)
        hint = ""
        if _count_oom_kills() > oom_kills_before:
            hint = "the kernel has killed a process for lack of memory"
        self.report(rank_fault(self.args.rank, "exited", self.recorder.progress(), hint))

    async def _tick_forever(self) -> None:
        args = self.args
        async for seconds in ticks():
            progress = self.recorder.progress()
            self.tick(seconds, RankHeartbeat(progress, is_frozen(self._rank_pid)))
            send(self.launcher, Heartbeat(self.has_served and self.ready))
            with contextlib.suppress(psutil.Error):
                if args.launcher_pid not in (None, psutil.Process(self._rank_pid).ppid()):
                    self.report(rank_fault(args.rank, "lost its torchrun", progress))

    async def _log_and_record(self, stop: Stop) -> None:
        """If the stop is a fault, log its cause and write a flight record."""
        if stop.cause:
            # The keys `culprit`, `step` and `phase` are part of the JSON log's public format.
            fields: dict[str, object] = {"culprit": stop.faulty_rank}
            if stop.progress:
                fields |= {"step": stop.progress.step, "phase": stop.progress.phase}
            await asyncio.to_thread(log.critical, f"stopping: {stop.cause}", **fields)
            if self.has_served:
                await self._write_flight_record(stop.cause, None)
        # The record of an earlier mismatch may still be being written, so wait for it.
        async with self._record_lock:
            pass

    async def _write_flight_record(self, cause: str, mismatch_step: int | None) -> None:
        # The steps are copied before taking the lock, because a live rank keeps overwriting them.
        steps, progress = self.recorder.steps(), self.recorder.progress()
        args = self.args
        header = flight_records.FlightRecord(
            format=flight_records.FORMAT,
            run=args.run_id,
            rank=args.rank,
            ranks=args.world_size,
            cause=cause,
            mismatch=mismatch_step,
            position=str(progress),
        )
        async with self._record_lock:
            await asyncio.to_thread(flight_records.write, header, steps, args.secret, args.config)


def _count_oom_kills() -> int:
    """Return how many processes this host's kernel has killed for lack of memory."""
    with contextlib.suppress(OSError):
        counters = dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))
        return int(counters.get("oom_kill", 0))
    return 0
