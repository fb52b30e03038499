"""The front end's line to rank 0's sentry: heartbeats both ways, signals up, and orders down."""

import asyncio
import contextlib
import os
import signal
import socket

import structlog

from lockstep.config import Briefing
from lockstep.frontend.engine_client import SHUTTING_DOWN, Engine
from lockstep.launch.signals import SIGNALS
from lockstep.monitor.protocol import Beat, Drain, Signalled, Stop, heard, tell, ticks
from scheduler.request import ErrorCode, Failure

log = structlog.get_logger()

# The sentry can say which rank is at fault, so it gets the first chance to.
GRACE_SECONDS = 0.75


class Lifeline:
    def __init__(self, engine: Engine, briefing: Briefing) -> None:
        self._engine = engine
        self._briefing = briefing
        self._silent = 0.0

    async def hold(self) -> None:
        """Until the server has stopped."""
        channel = socket.socket(fileno=self._briefing.sentry)
        reader, writer = await asyncio.open_connection(sock=channel)
        for number in SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, tell, writer, Signalled(number))
        beating = asyncio.create_task(self._beat(writer))
        cause = "rank 0's sentry has gone"
        async for message in heard(reader):
            self._silent = 0
            if isinstance(message, Drain):
                self._engine.drain(message.seconds)
            elif isinstance(message, Stop):
                cause = message.cause
                break
        beating.cancel()
        stopped = Failure(ErrorCode.UNAVAILABLE, f"The server has stopped: {cause}.")
        self._engine.close(stopped if cause else SHUTTING_DOWN)

    async def _beat(self, writer: asyncio.StreamWriter) -> None:
        rank0, ready = os.getppid(), self._engine.ready
        async for seconds in ticks():
            tell(writer, Beat(ready.is_set()))
            self._silent += seconds * ready.is_set()
            if self._silent > self._briefing.step_timeout + GRACE_SECONDS:
                break
        log.critical("stopping: rank 0's sentry froze")
        for pid in (rank0, self._briefing.sentry_pid) if os.getppid() == rank0 else ():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        writer.close()
