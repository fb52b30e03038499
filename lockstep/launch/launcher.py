"""The launcher: it owns a host's ports and the front end, and starts the ranks again after a fault.

It stands between the front end and rank 0's monitor, and passes on what they say to each other. It
decides whether a stop of the ranks is the server's end, and on which devices they start again.
"""

import asyncio
import contextlib
import os
import secrets
import shutil
import socket

import psutil
import structlog
from msgspec.structs import replace

from lockstep.config import Job, LauncherInfo, RankArgs
from lockstep.launch import processes
from lockstep.launch.blames import Blames
from lockstep.launch.frontend_process import FrontendProcess
from lockstep.launch.hosts import HostsConfig
from lockstep.launch.rank_group import RankGroup
from lockstep.launch.signals import STOP_SIGNALS, exit_status_for
from lockstep.launch.sockets import listen
from lockstep.launch.staging import new_staging_folder
from lockstep.layout import Layout
from lockstep.model.errors import ModelError
from lockstep.monitor import probes
from lockstep.monitor.protocol import (
    FRONTEND_FLUSH_SECONDS,
    ChannelOpened,
    Drain,
    FrontendExited,
    Heartbeat,
    Message,
    Planned,
    Restarting,
    SignalReceived,
    Stop,
    receive,
    send,
    ticks,
)

log = structlog.get_logger()

KILL_TIMEOUT_SECONDS = 5


class Launcher:
    def __init__(self, job: Job, hosts: HostsConfig, ranks: int, rank_args: RankArgs) -> None:
        self._job, self._hosts, self._ranks = job, hosts, ranks
        layout = Layout.whole(hosts.nnodes, ranks, rank_args.options.data_parallel_size)
        self._info = LauncherInfo(
            rank_args, layout, hosts.min_ranks is not None, "", secrets.token_hex(16), 0,
            new_staging_folder(), None,
        )  # fmt: skip
        self._blames = Blames(hosts.min_ranks if hosts.node_rank == 0 else None)
        self._planned: Planned | None = None  # For the present layout.
        self._frontend: asyncio.StreamWriter | None = None
        self._frontend_exited = asyncio.Event()
        self._frontend_is_up = False  # Whether it has got through its imports.
        self._is_ending = False  # Whether the next stop, or the last one, is the server's end.
        self._group = self._new_group()

    async def run(self) -> int:
        """Run the server to its end, and return the exit status. Raises ModelError."""
        processes.adopt_orphans()
        for signum in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(signum, self._on_signal, signum)
        tasks: list[asyncio.Task[None]] = []
        try:
            if (port := self._job.monitor.probe_port) is not None:
                listener = listen(self._job.monitor.host, port, "--probe-port")
                await probes.start_server(listener, self._live_and_ready)
            if self._hosts.node_rank == 0:
                reader = await self._start_frontend()
                tasks += map(asyncio.create_task, (self._receive(reader), self._send_heartbeats()))
            return await self._run_groups()
        except ModelError as error:
            send(self._frontend, Stop(1, str(error).rstrip(".")))
            raise
        finally:
            await self._clean_up()

    async def _run_groups(self) -> int:
        while True:
            status = await self._group.run()
            if self._is_ending:
                return status
            info, stop = self._group.info, self._group.stop
            culprit = stop.faulty_rank if stop else None
            layout = self._blames.after_fault(info.layout, culprit, self._planned)
            self._planned = self._planned if layout == info.layout else None
            served = info.layout if self._group.was_ready else info.last_served
            self._info = replace(
                self._info, restarts=info.restarts + 1, layout=layout, last_served=served
            )
            self._group = self._new_group()

    def _new_group(self) -> RankGroup:
        return RankGroup(self._hosts, self._ranks, self._info, self._on_ranks_message)

    async def _start_frontend(self) -> asyncio.StreamReader:
        ours, theirs = socket.socketpair()
        reader, self._frontend = await asyncio.open_connection(sock=ours)
        frontend = FrontendProcess(self._job, self._info.rank_args.options.step_timeout)
        pid = frontend.start("the launcher", theirs, [os.getpid()])
        self._info = self._group.info = replace(self._group.info, frontend_pid=pid)
        return reader

    def _live_and_ready(self) -> tuple[bool, bool]:
        return not (self._is_ending and self._group.stop), self._group.ready

    def _on_ranks_message(self, message: Message) -> None:
        if isinstance(message, Planned):
            self._planned = message
            return
        if isinstance(message, Drain):
            self._is_ending = True
        elif isinstance(message, ChannelOpened):
            self._info = replace(self._info, model_folder=message.model_folder)
        elif isinstance(message, Stop):
            restarts, most = self._group.info.restarts, self._hosts.max_restarts
            self._is_ending |= message.final or not message.cause or restarts >= most
            if not self._is_ending:
                log.error(f"restarting the ranks: {message.cause}", restart=restarts + 1, of=most)
                message = Restarting(message.cause)
        send(self._frontend, message)

    def _on_signal(self, signum: int) -> None:
        status = exit_status_for(signum, self._job.is_server)
        self._end(SignalReceived(signum), Stop(status))

    def _end(self, message: SignalReceived | FrontendExited, otherwise: Stop) -> None:
        """End the server through the ranks' monitors, or if they have none, at once."""
        group, was_ending, self._is_ending = self._group, self._is_ending, True
        if group.stop and was_ending:
            return
        if not group.stop and group.send_to_first(message):
            return
        if group.stop:  # The front end has been told of a restart, which will not come.
            send(self._frontend, otherwise)
        group.abandon(otherwise)

    async def _receive(self, frontend: asyncio.StreamReader) -> None:
        async for message in receive(frontend):
            if isinstance(message, SignalReceived):
                self._on_signal(message.signum)
            elif isinstance(message, Heartbeat):
                self._frontend_is_up = True
                self._group.send_to_first(message)
        self._frontend_exited.set()
        self._end(FrontendExited(), Stop(1, "the front end exited"))

    async def _send_heartbeats(self) -> None:
        async for _ in ticks():
            send(self._frontend, Heartbeat(self._group.ready))

    async def _clean_up(self) -> None:
        """Let the front end send its last errors, and then end every process that is left."""
        pid = self._info.frontend_pid
        processes.kill(processes.descendants(without=pid))
        if pid and self._frontend_is_up and not processes.is_frozen(pid):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._frontend_exited.wait(), FRONTEND_FLUSH_SECONDS)
        processes.kill(left := processes.descendants())
        psutil.wait_procs(left, KILL_TIMEOUT_SECONDS)
        shutil.rmtree(self._info.staging_folder, ignore_errors=True)
