"""Starts the front-end process from rank 0. Rank 0's monitor then watches it, and ends it."""

import subprocess
import sys
import time
from pathlib import Path

import msgspec

from lockstep.config import FrontendArgs, Job, ServeTask
from lockstep.launch.sockets import listen
from lockstep.monitor.client import MonitorClient
from lockstep.monitor.protocol import FrontendStarted
from model.errors import ModelError
from ranks.leader.channel import FrontendChannel
from ranks.leader.protocol import FrontendReady

READY_TIMEOUT_SECONDS = 300
TOKENIZER_FILES = ("tokenizer.json", "tiktoken.model", "tokenizer.model")


class FrontendProcess:
    """Rank 0's handle on the front-end process, and on the channel to it."""

    def __init__(self, job: Job, monitor: MonitorClient) -> None:
        self._job = job
        self._monitor = monitor
        # The port is bound now, so that a busy one is reported before anything is loaded.
        self._http_socket = (
            listen(job.task.host, job.task.port) if isinstance(job.task, ServeTask) else None
        )

    def start(self, model_folder: Path) -> None:
        """Start the process, which loads the tokenizer while the ranks load the weights."""
        if not any((model_folder / name).exists() for name in TOKENIZER_FILES):
            raise ModelError(f"{model_folder} has no {' or '.join(TOKENIZER_FILES)}.")
        monitor = self._monitor
        inherited = [sock for sock in (monitor.frontend_socket, self._http_socket) if sock]
        # A session of its own keeps the front end from getting signals meant for the ranks.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lockstep.frontend"],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[sock.fileno() for sock in inherited],
            start_new_session=True,
        )
        self.channel = FrontendChannel()
        monitor.send(FrontendStarted(self._process.pid, self.channel.folder))
        args = FrontendArgs(
            job=self._job,
            model_folder=str(model_folder),
            channel_address=self.channel.address,
            http_fd=self._http_socket.fileno() if self._http_socket else None,
            monitor_fd=monitor.frontend_socket.fileno(),
            monitor_pid=monitor.process.pid,
            step_timeout=monitor.step_timeout,
        )
        assert self._process.stdin
        self._process.stdin.write(msgspec.json.encode(args) + b"\n")
        for sock in inherited:
            sock.close()

    def wait_until_ready(self) -> FrontendReady:
        """Return the front end's first message. Raises ModelError if it could not start."""
        deadline = time.monotonic() + READY_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            messages = self.channel.receive(wait=1)
            if messages and isinstance(ready := messages[0], FrontendReady):
                self.channel.unlink()
                if ready.error:
                    raise ModelError(ready.error)
                return ready
        raise ModelError("The front end did not start.")
