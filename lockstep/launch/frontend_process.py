"""Rank 0's handle on the front-end process. The sentry watches it, and ends it."""

import subprocess
import sys
import time
from pathlib import Path

import msgspec

from lockstep.config import Briefing, Job, Serve
from lockstep.launch.sockets import listen
from lockstep.monitor.client import Guard
from lockstep.monitor.protocol import FrontEndStarted
from model.errors import ModelError
from ranks.leader.channel import FrontendChannel
from ranks.leader.protocol import FrontendReady

HELLO_SECONDS = 300


class FrontEnd:
    def __init__(self, job: Job, guard: Guard) -> None:
        """Takes the port at once, so that a busy one is refused before anything is loaded."""
        self._job, self._guard = job, guard
        self._listener = (
            listen(job.task.host, job.task.port) if isinstance(job.task, Serve) else None
        )

    def start(self, folder: Path) -> None:
        if not (folder / "tokenizer.json").exists():
            raise ModelError(f"{folder} has no tokenizer.json.")
        sockets = [each for each in (self._guard.front_end, self._listener) if each]
        # In a session of its own it gets no signal meant for the ranks.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lockstep.frontend"],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[each.fileno() for each in sockets],
            start_new_session=True,
        )
        self.link = FrontendChannel()
        self._guard.tell(FrontEndStarted(self._process.pid, self.link.folder))
        briefing = Briefing(
            job=self._job,
            folder=str(folder),
            address=self.link.address,
            listener=self._listener.fileno() if self._listener else None,
            sentry=self._guard.front_end.fileno(),
            sentry_pid=self._guard.process.pid,
            step_timeout=self._guard.step_timeout,
        )
        assert self._process.stdin
        self._process.stdin.write(msgspec.json.encode(briefing) + b"\n")
        for each in sockets:
            each.close()

    def await_hello(self) -> FrontendReady:
        deadline = time.monotonic() + HELLO_SECONDS
        while time.monotonic() < deadline:
            messages = self.link.receive(wait=1)
            if messages and isinstance(hello := messages[0], FrontendReady):
                self.link.unlink()
                if hello.error:
                    raise ModelError(hello.error)
                return hello
        raise ModelError("The front end did not start.")
