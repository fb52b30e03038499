"""The front end's connection to rank 0's monitor."""

import asyncio
import contextlib
import os
import signal
import socket

import structlog

from lockstep.config import FrontendArgs
from lockstep.frontend.engine_client import SHUTTING_DOWN, EngineClient
from lockstep.launch.signals import STOP_SIGNALS
from lockstep.monitor.protocol import Drain, Heartbeat, SignalReceived, Stop, receive, send, ticks
from scheduler.request import ErrorCode, Failure

log = structlog.get_logger()

# The front end waits this much longer than the step timeout, so that the monitor, which can name
# the faulty rank, reports first.
GRACE_SECONDS = 0.75


class HeartbeatClient:
    """Exchanges heartbeats with the monitor, forwards signals to it, and obeys Drain and Stop."""

    def __init__(self, engine: EngineClient, args: FrontendArgs) -> None:
        self._engine = engine
        self._args = args
        self._monitor_silent_seconds = 0.0

    async def run(self) -> None:
        """Run until the server stops, and then fail all open requests with the cause."""
        monitor_socket = socket.socket(fileno=self._args.monitor_fd)
        reader, writer = await asyncio.open_connection(sock=monitor_socket)
        loop = asyncio.get_running_loop()
        for signum in STOP_SIGNALS:
            loop.add_signal_handler(signum, send, writer, SignalReceived(signum))
        sending = asyncio.create_task(self._send_heartbeats(writer))
        cause = "rank 0's monitor has gone"
        async for message in receive(reader):
            self._monitor_silent_seconds = 0
            if isinstance(message, Drain):
                self._engine.drain(message.seconds)
            elif isinstance(message, Stop):
                cause = message.cause
                break
        sending.cancel()
        stopped = Failure(ErrorCode.UNAVAILABLE, f"The server has stopped: {cause}.")
        self._engine.close(stopped if cause else SHUTTING_DOWN)

    async def _send_heartbeats(self, writer: asyncio.StreamWriter) -> None:
        """Send heartbeats until the monitor falls silent, and then kill both it and rank 0."""
        rank0_pid, ready = os.getppid(), self._engine.ready
        async for seconds in ticks():
            send(writer, Heartbeat(ready.is_set()))
            if ready.is_set():
                self._monitor_silent_seconds += seconds
            if self._monitor_silent_seconds > self._args.step_timeout + GRACE_SECONDS:
                break
        log.critical("stopping: rank 0's monitor froze")
        # If rank 0 is no longer our parent it has exited, and the ids may have been reused.
        if os.getppid() == rank0_pid:
            for pid in (rank0_pid, self._args.monitor_pid):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        writer.close()
