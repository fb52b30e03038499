"""Rank 0's handle on the front-end process."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from lockstep.jobs import Briefing, Job, Serve
from model.errors import ModelError
from ranks.link import FrontEndGone, Link
from ranks.messages import Closing, Hello
from ranks.options import Options
from scheduler.request import Failure

BACKLOG = 2048
HELLO_SECONDS = 300
EXIT_SECONDS = 5


class FrontEnd:
    def __init__(self, job: Job, options: Options) -> None:
        """Takes the port at once, so that a busy one is refused before anything is loaded."""
        self._job, self._options = job, options
        self._listener = _listen(job.task) if isinstance(job.task, Serve) else None
        self._process: subprocess.Popen[bytes] | None = None
        self._connected = False
        self.link = Link()

    def start(self, folder: Path) -> None:
        if not (folder / "tokenizer.json").exists():
            raise ModelError(f"{folder} has no tokenizer.json.")
        descriptors = [self._listener.fileno()] if self._listener else []
        # In a session of its own it gets no signal meant for the ranks. It ends when rank 0 says
        # so, or when this pipe closes because rank 0 is gone.
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lockstep.frontend"],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=descriptors,
            start_new_session=True,
        )
        self.link.peer_alive = lambda: process.poll() is None
        briefing = Briefing(
            job=self._job,
            folder=str(folder),
            address=self.link.address,
            listener=descriptors[0] if descriptors else None,
            step_timeout=self._options.step_timeout,
        )
        assert process.stdin
        process.stdin.write(msgspec.json.encode(briefing) + b"\n")
        if self._listener:
            self._listener.close()

    def await_hello(self) -> Hello:
        deadline = time.monotonic() + HELLO_SECONDS
        while time.monotonic() < deadline:
            try:
                messages = self.link.receive(wait=0.2)
            except FrontEndGone:
                break
            if messages and isinstance(hello := messages[0], Hello):
                self._connected = True
                self.link.unlink()
                if hello.problem:
                    raise ModelError(hello.problem)
                return hello
        raise ModelError("The front end did not start.")

    def close(self, failure: Failure) -> int:
        """End open requests with `failure`, and return the process's exit status."""
        self.link.unlink()
        if self._process is None:
            return 0
        self.link.send(Closing(failure))
        try:
            return self._process.wait(EXIT_SECONDS if self._connected else 0)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()


def _listen(job: Serve) -> socket.socket:
    family = socket.AF_INET6 if ":" in job.host else socket.AF_INET
    try:
        return socket.create_server((job.host, job.port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise ModelError(
            f"Cannot listen on {job.host} port {job.port}: {reason}. Change --host or --port."
        ) from None
