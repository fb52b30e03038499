"""The server behind an `LLM`: its process, and the socket to its front end.

The front end stops the server when that socket closes, however the user's process has ended.
"""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable

import msgspec

from lockstep.api.protocol import CANCEL, Answer, Call, encode
from lockstep.config import CLIENT_VARIABLE, LAUNCHER_VARIABLE

# A trainer's own torchrun sets these, and the server would take itself for one of its ranks.
TORCHRUN_VARIABLES = (
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE",
    "MASTER_ADDR", "MASTER_PORT", "ROLE_", "TORCHELASTIC_", LAUNCHER_VARIABLE,
)  # fmt: skip
EXIT_TIMEOUT_SECONDS = 30
LAST_LOG_LINES = 20
STOPPED = 503

OnAnswer = Callable[[Answer], None]


class Server:
    def __init__(self, arguments: list[str], environment: dict[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, it does not get a Ctrl-C that is meant for one call.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lockstep", "serve", *arguments],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=_clean_environment() | environment | {CLIENT_VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._owner = os.getpid()
        _SERVERS.add(self)
        self._ids = itertools.count()
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._waiting: dict[int, OnAnswer] = {}
        self._end: str | None = None  # Why there will be no more answers.
        self._log: deque[str] = deque(maxlen=LAST_LOG_LINES)
        self._logging = threading.Thread(target=self._pass_log_on, daemon=True)
        self._logging.start()
        threading.Thread(target=self._receive, daemon=True).start()

    def check_owner(self) -> None:
        """Call this before taking a lock, which a forked child may have inherited as held."""
        if os.getpid() != self._owner:
            raise RuntimeError(
                f"This LLM belongs to process {self._owner}, and cannot be used after a fork. Use "
                "it from that process's threads, or make another one here."
            )

    def disown(self) -> None:
        """In a forked child: let go of the server, so that it still ends with the parent."""
        assert self._process.stderr
        with open(os.devnull, "rb") as nothing:
            if self._socket.fileno() >= 0:
                os.dup2(nothing.fileno(), self._socket.fileno(), inheritable=False)
            if not self._process.stderr.closed:
                os.dup2(nothing.fileno(), self._process.stderr.fileno(), inheritable=False)

    def call(self, route: str, body: object, on_answer: OnAnswer) -> int:
        """Send a call, and return its id. `on_answer` is called once, on another thread."""
        self.check_owner()
        call = Call(next(self._ids), route, msgspec.Raw(encode(body)))
        with self._lock:
            if self._end:
                raise RuntimeError(self._end)
            self._waiting[call.id] = on_answer
        self._send(call)
        return call.id

    def cancel(self, call_id: int) -> None:
        if self._waiting.pop(call_id, None):
            self._send(Call(call_id, CANCEL, msgspec.Raw(b"null")))

    def close(self) -> None:
        """Stop the server, and wait until all its processes have gone."""
        if os.getpid() != self._owner:  # A forked child, such as a data loader's, is exiting.
            return
        self._end = self._end or "This LLM has been closed."
        self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._logging.join(EXIT_TIMEOUT_SECONDS)  # Each of the processes holds the log's pipe.
        self._socket.close()

    def _send(self, call: Call) -> None:
        # If the server has gone, `_receive` answers the call.
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(encode(call) + b"\n")

    def _receive(self) -> None:
        with contextlib.suppress(OSError, msgspec.DecodeError), self._socket.makefile("rb") as file:
            for line in file:
                answer = msgspec.json.decode(line, type=Answer)
                if on_answer := self._waiting.pop(answer.id, None):
                    on_answer(answer)
        self._logging.join(EXIT_TIMEOUT_SECONDS)
        with self._lock:
            self._end = self._end or f"The server has stopped:\n{''.join(self._log).rstrip()}"
        while self._waiting:
            call_id, on_answer = self._waiting.popitem()
            on_answer(Answer(call_id, STOPPED, msgspec.Raw(encode(self._end))))

    def _pass_log_on(self) -> None:
        """Copy the log to `sys.stderr`, which in a notebook is not the process's own."""
        assert self._process.stderr
        with open(
            self._process.stderr.fileno(), errors="replace", newline="", closefd=False
        ) as log:
            for line in log:  # A progress bar's lines end in a carriage return.
                if line.endswith("\n"):
                    self._log.append(line)
                with contextlib.suppress(OSError, ValueError):
                    print(line, end="", file=sys.stderr, flush=True)
        self._process.stderr.close()


def _disown_servers() -> None:
    for server in _SERVERS:
        server.disown()


_SERVERS = weakref.WeakSet[Server]()
os.register_at_fork(after_in_child=_disown_servers)


def _clean_environment() -> dict[str, str]:
    """Return this process's environment, without what would mislead the server's processes."""
    own = {k: v for k, v in os.environ.items() if not k.startswith(TORCHRUN_VARIABLES)}
    return {"NCCL_SOCKET_IFNAME": "lo"} | own  # These ranks' trainer is on their host.
