"""A rank's handle on its sentry. From here on the rank exits when the sentry says so."""

import contextlib
import mmap
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import NoReturn

import msgspec
import structlog

from collectives.rank_info import RankInfo
from lockstep.config import Job, Serve
from lockstep.launch.signals import SIGNALS
from lockstep.launch.sockets import everywhere, listen
from lockstep.monitor.protocol import Meet, Message, Orders, Stop, fault, line
from ranks.tracing import flight_recorder

log = structlog.get_logger()

# For the sentry's own deadlines to pass, after which it must be frozen.
ANSWER_SECONDS = 8


class Guard:
    def __init__(self, rank_info: RankInfo, job: Job, step_timeout: float) -> None:
        self._rank = rank_info.rank
        self.step_timeout = step_timeout
        memory = os.memfd_create("lockstep-recorder")
        os.ftruncate(memory, flight_recorder.SIZE)
        self.recorder = flight_recorder.FlightRecorder(mmap.mmap(memory, 0))
        signals, wakeup = os.pipe()
        self._channel, theirs = socket.socketpair()
        self.front_end, to_front_end = socket.socketpair()

        leads, oversight = rank_info.rank == 0, job.oversight
        probes = hub = None
        if oversight.probe_port is not None and rank_info.local_rank == 0:
            probes = listen(oversight.host, oversight.probe_port, "--probe-port").detach()
        run, secret = time.strftime("%Y%m%dT%H%M%S-", time.gmtime()), secrets.token_hex(16)
        run += secrets.token_hex(2)
        self.invitation = ""
        if leads and rank_info.world_size > 1:
            listener = listen("127.0.0.1" if rank_info.one_host else everywhere(), 0)
            self.invitation = f"{listener.getsockname()[1]} {run} {secret}"
            hub = listener.detach()

        descriptors = (memory, signals, probes, hub, to_front_end.detach())
        given = [descriptor for descriptor in descriptors if descriptor is not None]
        # In a session of its own, it outlives whatever is done to the rank's process group.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lockstep.monitor"],
            stdin=theirs.fileno(),
            pass_fds=given,
            start_new_session=True,
        )
        for descriptor in (*given, theirs.detach()):
            os.close(descriptor)
        launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        serving = isinstance(job.task, Serve)
        orders = Orders(
            rank_info.rank, rank_info.world_size, launcher, run, secret, step_timeout, serving,
            oversight, job.logs, *descriptors,
        )  # fmt: skip
        self._channel.sendall(line(orders))

        # Python's own handlers wait while a rank is inside Gloo. This write does not.
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in SIGNALS:
            signal.signal(number, lambda number, frame: None)
        threading.Thread(target=self._obey, daemon=True).start()

    def tell(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # `_obey` deals with a sentry that has gone.
            self._channel.sendall(line(message), socket.MSG_DONTWAIT)

    def meet(self, address: str, invitation: str) -> None:
        port, run, secret = invitation.split()
        self.tell(Meet(address, int(port), run, secret))

    def fault(self, what: str, detail: str = "") -> Stop:
        return fault(self._rank, what, self.recorder.progress(), detail)

    def end(self, stop: Stop | None) -> NoReturn:
        """Propose an end, or with None wait for rank 0's."""
        if stop:
            self.tell(stop)
        time.sleep(ANSWER_SECONDS)
        self._abandon(stop.cause if stop else "")

    def _obey(self) -> None:
        try:
            stop = msgspec.json.decode(self._channel.makefile("rb").readline(), type=Stop)
        except (OSError, msgspec.MsgspecError):
            self._abandon("")
        os._exit(stop.status)  # A communicator's destructor can wait for ever.

    def _abandon(self, cause: str) -> NoReturn:
        log.critical(f"stopping: {cause or self.fault('lost its sentry').cause}", rank=self._rank)
        self.process.kill()  # The front end takes this as its sign to stop.
        os._exit(1)
