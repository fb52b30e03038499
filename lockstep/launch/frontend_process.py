"""Starts the front-end process: from the launcher, or without one from rank 0."""

import socket
import subprocess
import sys

import msgspec

from lockstep.config import ClientTask, FrontendArgs, Job, ServeTask
from lockstep.launch.sockets import listen


class FrontendProcess:
    def __init__(self, job: Job, step_timeout: float) -> None:
        """The port is bound now, so that a busy one is reported before anything is loaded."""
        self._job = job
        self._step_timeout = step_timeout
        self._task_socket = None
        if isinstance(job.task, ServeTask):
            self._task_socket = listen(job.task.host, job.task.port)
        elif isinstance(job.task, ClientTask):
            self._task_socket = socket.socket(fileno=job.task.fd)

    def start(self, supervisor: str, connection: socket.socket, supervisor_pids: list[int]) -> int:
        """Start the process, hand it `connection`, and return its id. See `FrontendArgs`."""
        inherited = [sock for sock in (connection, self._task_socket) if sock]
        # A session of its own keeps the front end from getting signals meant for others.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lockstep.frontend"],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[sock.fileno() for sock in inherited],
            start_new_session=True,
        )
        args = FrontendArgs(
            job=self._job,
            task_fd=self._task_socket.fileno() if self._task_socket else None,
            supervisor=supervisor,
            supervisor_fd=connection.fileno(),
            supervisor_pids=supervisor_pids,
            step_timeout=self._step_timeout,
        )
        assert self._process.stdin
        self._process.stdin.write(msgspec.json.encode(args) + b"\n")
        for sock in inherited:
            sock.close()
        return self._process.pid
