"""The rank's side of the connection to its monitor."""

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

from lockstep.collectives.rank_info import RankInfo
from lockstep.config import LauncherInfo, RankArgs
from lockstep.launch.signals import STOP_SIGNALS
from lockstep.launch.sockets import all_interfaces, listen
from lockstep.launch.staging import new_staging_folder
from lockstep.monitor.protocol import (
    LeaderAddress,
    Message,
    MonitorArgs,
    Stop,
    encode_line,
    rank_fault,
)
from lockstep.ranks.tracing import flight_recorder

log = structlog.get_logger()

# This is longer than all the monitor's own timeouts for stopping, so a monitor that has not
# replied by then must be frozen.
REPLY_TIMEOUT_SECONDS = 8


class MonitorClient:
    """Starts a rank's monitor process, and sends it messages.

    Once this exists, SIGINT and SIGTERM go to the monitor, and the rank exits when the monitor
    tells it to.
    """

    def __init__(
        self, rank_info: RankInfo, rank_args: RankArgs, launcher: LauncherInfo | None
    ) -> None:
        self._rank = rank_info.rank
        self.launcher = launcher
        self.staging_folder = launcher.staging_folder if launcher else new_staging_folder()
        recorder_fd = os.memfd_create("lockstep-recorder")
        os.ftruncate(recorder_fd, flight_recorder.SIZE)
        self.recorder = flight_recorder.FlightRecorder(mmap.mmap(recorder_fd, 0))
        signals_fd, wakeup_fd = os.pipe()
        self._socket, monitor_stdin = socket.socketpair()
        # Rank 0 hands this socket to a front end that it starts, which talks to the monitor on it.
        self.frontend_socket, to_frontend = socket.socketpair()

        config = rank_args.monitor
        probe_fd = leader_fd = None
        if config.probe_port is not None and rank_info.local_rank == 0 and not launcher:
            probe_fd = listen(config.host, config.probe_port, "--probe-port").detach()
        run_id = time.strftime("%Y%m%dT%H%M%S-", time.gmtime()) + secrets.token_hex(2)
        ticket = secrets.token_hex(16)
        # The rendezvous passes rank 0's token to `connect_to_leader` on every rank.
        self.connection_token = ""
        if rank_info.rank == 0 and rank_info.world_size > 1:
            # Only the launcher knows at which address the other hosts reach this one.
            host = os.environ["MASTER_ADDR"] if launcher else all_interfaces()
            listener = listen("127.0.0.1" if rank_info.one_host else host, 0)
            self.connection_token = f"{listener.getsockname()[1]} {ticket}"
            leader_fd = listener.detach()

        args = MonitorArgs(
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            launcher_pid=os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None,
            run_id=run_id,
            secret=secrets.token_hex(16),
            ticket=ticket,
            step_timeout=rank_args.options.step_timeout,
            is_server=rank_args.is_server,
            config=config,
            logs=rank_args.logs,
            recorder_fd=recorder_fd,
            signals_fd=signals_fd,
            probe_fd=probe_fd,
            leader_fd=leader_fd,
            frontend_fd=to_frontend.detach(),
            launcher=launcher,
            staging_folder=self.staging_folder,
        )
        self.process = _start_monitor(args, monitor_stdin.detach())
        self._socket.sendall(encode_line(args))
        _redirect_signals(wakeup_fd)
        threading.Thread(target=self._exit_when_told, daemon=True).start()

    def send(self, message: Message) -> None:
        """Send a message to the monitor without blocking."""
        with contextlib.suppress(OSError):  # `_exit_when_told` deals with a monitor that has gone.
            self._socket.sendall(encode_line(message), socket.MSG_DONTWAIT)

    def connect_to_leader(self, address: str, connection_token: str) -> None:
        """Have the monitor connect to rank 0's monitor, which is on the host at `address`."""
        port, ticket = connection_token.split()
        self.send(LeaderAddress(address, int(port), ticket))

    def fault(self, what: str, detail: str = "") -> Stop:
        """Return a `Stop` that blames this rank, at the point that it has reached."""
        return rank_fault(self._rank, what, self.recorder.progress(), detail)

    def exit(self, stop: Stop | None) -> NoReturn:
        """Propose `stop` to the monitor, and wait to be told to exit.

        With None the rank proposes nothing, and waits for the stop that rank 0 proposes.
        """
        if stop:
            self.send(stop)
        time.sleep(REPLY_TIMEOUT_SECONDS)
        self._exit_without_monitor(stop.cause if stop else "")

    def _exit_when_told(self) -> None:
        try:
            stop = msgspec.json.decode(self._socket.makefile("rb").readline(), type=Stop)
        except (OSError, msgspec.MsgspecError):
            self._exit_without_monitor("")
        os._exit(stop.status)  # In a normal exit, a communicator's destructor can wait for ever.

    def _exit_without_monitor(self, cause: str) -> NoReturn:
        log.critical(f"stopping: {cause or self.fault('lost its monitor').cause}", rank=self._rank)
        self.process.kill()  # The front end stops when its connection to the monitor closes.
        os._exit(1)


def _start_monitor(args: MonitorArgs, stdin_fd: int) -> subprocess.Popen[bytes]:
    """Start the monitor process, and hand over the file descriptors that `args` names."""
    fds = (args.recorder_fd, args.signals_fd, args.probe_fd, args.leader_fd, args.frontend_fd)
    inherited = [fd for fd in fds if fd is not None]
    # In a session of its own, the monitor outlives whatever is done to the rank's process group.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "lockstep.monitor"],
        stdin=stdin_fd,
        pass_fds=inherited,
        start_new_session=True,
    )
    for fd in (*inherited, stdin_fd):
        os.close(fd)
    return process


def _redirect_signals(wakeup_fd: int) -> None:
    """Make the stop signals do nothing but write their number to the monitor's pipe.

    A handler in Python cannot run while the rank is blocked inside Gloo, but the interpreter
    writes to its wakeup descriptor at once.
    """
    os.set_blocking(wakeup_fd, False)
    signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)
    for signum in STOP_SIGNALS:
        signal.signal(signum, lambda signum, frame: None)
