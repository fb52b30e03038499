"""The front end's connection to its supervisor: the launcher, or without one rank 0's monitor."""

import asyncio
import contextlib
import os
import signal
import socket

import structlog

from lockstep.config import FrontendArgs
from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.state import SHUTTING_DOWN
from lockstep.launch.signals import STOP_SIGNALS
from lockstep.monitor.protocol import (
    GRACE_SECONDS,
    ChannelOpened,
    Drain,
    Heartbeat,
    Restarting,
    SignalReceived,
    Stop,
    receive,
    send,
    ticks,
)
from lockstep.scheduler.request import ErrorCode, Failure

log = structlog.get_logger()


class HeartbeatClient:
    """Exchanges heartbeats, forwards signals, and tells the engine what becomes of the ranks."""

    def __init__(self, engine: EngineClient, args: FrontendArgs) -> None:
        # It is None if the server stops before rank 0 has found the model.
        self.model_folder: asyncio.Future[str | None] = asyncio.Future()
        self._engine = engine
        self._args = args
        self._silent_seconds = 0.0

    async def run(self) -> None:
        """Run until the server stops, and then fail all open requests with the cause."""
        connection = socket.socket(fileno=self._args.supervisor_fd)
        reader, writer = await asyncio.open_connection(sock=connection)
        loop = asyncio.get_running_loop()
        for signum in STOP_SIGNALS:
            loop.add_signal_handler(signum, send, writer, SignalReceived(signum))
        sending = asyncio.create_task(self._send_heartbeats(writer))
        cause = f"{self._args.supervisor} has gone"
        async for message in receive(reader):
            self._silent_seconds = 0
            match message:
                case ChannelOpened():
                    self._engine.connect(message.address)
                    self._found(message.model_folder)
                case Restarting():
                    self._engine.note_restart(message.cause)
                case Drain():
                    self._engine.drain(message.seconds)
                case Stop():
                    cause = message.cause
                    break
        sending.cancel()
        stopped = Failure(ErrorCode.UNAVAILABLE, f"The server has stopped: {cause}.")
        self._engine.close(stopped if cause else SHUTTING_DOWN)
        self._found(None)

    def _found(self, model_folder: str | None) -> None:
        if not self.model_folder.done():
            self.model_folder.set_result(model_folder)

    async def _send_heartbeats(self, writer: asyncio.StreamWriter) -> None:
        """Send heartbeats until the supervisor falls silent, and then kill it."""
        engine, args = self._engine, self._args
        async for seconds in ticks():
            send(writer, Heartbeat(engine.state.is_ready))
            if engine.state.has_started:
                self._silent_seconds += seconds
            if self._silent_seconds > args.step_timeout + GRACE_SECONDS:
                break
        log.critical(f"stopping: {args.supervisor} froze")
        # If our parent has changed it has exited, and the ids may have been reused.
        if os.getppid() == args.supervisor_pids[0]:
            for pid in args.supervisor_pids:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        writer.close()
