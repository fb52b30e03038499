"""One start of a host's ranks, as the launcher sees it: their torchrun, and their monitors."""

import asyncio
import contextlib
import gc
import os
import secrets
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import psutil
import structlog

from lockstep.config import LAUNCHER_VARIABLE, LauncherInfo
from lockstep.launch import processes
from lockstep.launch.hosts import HostsConfig, Start, gather_hosts
from lockstep.launch.imports import freeze_imports
from lockstep.monitor.protocol import (
    GRACE_SECONDS,
    TICK_SECONDS,
    Heartbeat,
    Message,
    Stop,
    receive,
    receive_registration,
    send,
    ticks,
)

log = structlog.get_logger()

# A rank's exit is left to its monitor to report for this long. That is less than the delay with
# which monitors take torchrun's SIGTERM.
REPORT_SECONDS = 2 * TICK_SECONDS
# After a stop, whatever is left is killed after this long. A working monitor ends its rank sooner.
KILL_DELAY_SECONDS = 10
# A monitor can outlive its rank by a moment, in which it writes a flight record.
ORPHAN_TIMEOUT_SECONDS = 5


class RankGroup:
    def __init__(
        self,
        hosts: HostsConfig,
        ranks: int,
        info: LauncherInfo,
        on_message: Callable[[Message], None],
    ) -> None:
        """`on_message` gets what is meant for the front end, and then one `Stop`."""
        self.info = msgspec.structs.replace(info, address=f"\0lockstep-{secrets.token_hex(8)}")
        self.ready = self.was_ready = False
        self.stop: Stop | None = None
        self._hosts, self._ranks = hosts, ranks
        self._step_timeout = info.rank_args.options.step_timeout
        self._on_message = on_message
        self._monitors: dict[int, asyncio.StreamWriter] = {}
        self._silent_seconds: dict[int, float] = {}
        self._processes: dict[psutil.Process, int] = {}  # The ranks.
        self._abandoned = asyncio.Event()

    @property
    def _own_ranks(self) -> list[int]:
        return self.info.layout.ranks_on(self._hosts.node_rank)

    def send_to_first(self, message: Message) -> bool:
        """Send a message to the monitor of this host's first rank. Returns whether it is there."""
        first = self._own_ranks[0]
        send(self._monitors.get(first), message)
        return first in self._monitors

    def abandon(self, stop: Stop) -> None:
        """Stop ranks that have no monitors yet to do it, or that have not been started."""
        self._declare(stop)
        self.stop = stop
        self._abandoned.set()

    async def run(self) -> int:
        """Run the ranks until they have all gone, and return the exit status.

        Raises ModelError if the hosts do not come together.
        """
        with contextlib.closing(
            await asyncio.start_unix_server(self._receive_from_monitor, self.info.address)
        ):
            # Unlike the loop's own threads, this one is not waited for if it is abandoned.
            thread = ThreadPoolExecutor(1)
            running = asyncio.wrap_future(thread.submit(self._gather_and_run))
            thread.shutdown(wait=False)
            others = map(asyncio.create_task, (self._abandoned.wait(), self._watch()))
            ends: list[asyncio.Future[Any]] = [running, *others]
            _, pending = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            if not self._abandoned.is_set():
                status, cause, by_signal = running.result()
                await self._end_orphans()
        if self._abandoned.is_set():  # Perhaps only while the orphans were ending.
            assert self.stop
            return self.stop.status
        if not self.stop:
            self._declare(Stop(status, cause))
        elif self.stop.cause and by_signal:  # A monitor cannot tell which signal it was.
            log.error(cause)
        assert self.stop
        return status or self.stop.status

    def _gather_and_run(self) -> tuple[int, str, bool]:
        gc.collect()  # The last start's store may still hold --master-port.
        timeout = self.info.rank_args.monitor.join_timeout
        start = Start(self.info.restarts, self.info.layout)
        gathered = gather_hosts(self._hosts, self._ranks, timeout, start)
        restarts, layout = gathered.start
        self.info = msgspec.structs.replace(self.info, restarts=restarts, layout=layout)
        os.environ[LAUNCHER_VARIABLE] = msgspec.json.encode(self.info).decode()
        with contextlib.nullcontext() if "torch" in sys.modules else freeze_imports():
            from lockstep.launch.torchrun import run_torchrun

        return run_torchrun(self._hosts, len(self._own_ranks), gathered)

    def _declare(self, stop: Stop) -> None:
        """Stop for a reason that the launcher has found itself. Any monitors log it."""
        if stop.cause and not (self.stop or self._has_live_monitor()):
            log.critical(f"stopping: {stop.cause}", culprit=stop.faulty_rank)
        self._on_stop(stop)

    def _has_live_monitor(self) -> bool:
        return any(seconds < self._step_timeout for seconds in self._silent_seconds.values())

    def _on_stop(self, stop: Stop) -> None:
        if self.stop is None:
            self.stop, self.ready = stop, False
            # While they start up, the monitors may not have found each other yet.
            for monitor in self._monitors.values():
                send(monitor, stop)
            self._on_message(stop)

    async def _receive_from_monitor(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        messages = receive(reader)
        with contextlib.closing(writer):
            if (rank := await receive_registration(messages, self.info.secret)) is None:
                return
            self._monitors[rank], self._silent_seconds[rank] = writer, 0
            if self.stop:
                send(writer, self.stop)
            async for message in messages:
                self._silent_seconds[rank] = 0
                if isinstance(message, Stop):
                    self._on_stop(message)
                elif isinstance(message, Heartbeat):
                    self.ready = message.ready and not self.stop
                    self.was_ready |= self.ready
                elif not self.stop:
                    self._on_message(message)
            del self._monitors[rank], self._silent_seconds[rank]

    async def _watch(self) -> None:
        """Notice the faults that leave no monitor to report them, and end what cannot exit."""
        exited_seconds = stopped_seconds = 0.0
        async for seconds in ticks():
            self._find_ranks()
            for rank in self._silent_seconds:
                self._silent_seconds[rank] += seconds
                if self._silent_seconds[rank] > self._step_timeout + GRACE_SECONDS:
                    self._declare(Stop(1, f"rank {rank}'s monitor froze", rank))
            if exited := [rank for each, rank in self._processes.items() if not each.is_running()]:
                exited_seconds += seconds
                if exited_seconds > REPORT_SECONDS:
                    self._declare(Stop(1, f"rank {exited[0]} exited", exited[0]))
            if self.stop:
                stopped_seconds += seconds
                is_late = stopped_seconds > KILL_DELAY_SECONDS
                left = processes.descendants(without=self.info.frontend_pid)
                processes.kill(each for each in left if is_late or processes.is_frozen(each.pid))

    def _find_ranks(self) -> None:
        if len(self._processes) < len(self._own_ranks):
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    if child.cmdline()[1:] == ["-u", "-m", "lockstep.launch"]:
                        self._processes[child] = int(child.environ()["RANK"])

    async def _end_orphans(self) -> None:
        left = processes.descendants(without=self.info.frontend_pid)
        processes.kill(each for each in left if processes.is_frozen(each.pid))
        _, alive = await asyncio.to_thread(psutil.wait_procs, left, ORPHAN_TIMEOUT_SECONDS)
        processes.kill(alive)
