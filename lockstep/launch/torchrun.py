"""The launcher for `--ranks N`, which runs this same command under torchrun."""

import contextlib
import logging
import os
import signal
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from types import FrameType

import psutil
import structlog
from torch import distributed
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from lockstep.launch.hosts import HostsConfig
from lockstep.launch.signals import STOP_SIGNALS, Interrupted

log = structlog.get_logger()

# `gather_hosts` has just found every host, so each only has to import torch within this time.
RENDEZVOUS_TIMEOUT_SECONDS = 120
ORPHAN_TIMEOUT_SECONDS = 5
# Once one rank has exited, the rest are killed after this long. A working monitor ends its rank
# sooner than that.
KILL_DELAY_SECONDS = 10


def launch(
    hosts: HostsConfig, ranks: int, listener: socket.socket | None, arguments: list[str]
) -> int:
    """Run this host's ranks until they exit, and return the exit status.

    `ranks` counts the ranks of all hosts. `listener` is host 0's socket from `gather_hosts`.
    """
    # A rank that fails has already logged why, so torchrun's own tracebacks would add nothing.
    logging.disable(logging.ERROR)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    port = listener.getsockname()[1] if listener else hosts.master_port
    address = hosts.master_addr if hosts.nnodes > 1 else "127.0.0.1"
    # torchrun finds this store and shares it. One that it made would listen on every interface.
    store = listener and distributed.TCPStore(
        "127.0.0.1",
        port,
        world_size=None,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    torchrun_flags = [
        f"--nnodes={hosts.nnodes}",
        f"--node-rank={hosts.node_rank}",
        f"--nproc-per-node={ranks // hosts.nnodes}",
        f"--rdzv-endpoint={f'[{address}]' if ':' in address else address}:{port}",
        f"--rdzv-conf=timeout={RENDEZVOUS_TIMEOUT_SECONDS}",
        # With any other value torchrun makes a folder, which nothing would remove after a kill.
        f"--log-dir={os.devnull}",
    ]
    # torchrun expands its arguments as templates, in which $$ stands for $.
    arguments = [argument.replace("$", "$$") for argument in arguments]
    # torchrun runs off the main thread, where it installs no signal handlers. Its handler for
    # SIGTERM would kill the ranks 30 seconds into their drain, and then report a failure.
    signals = _forward_signals()
    options = run.parse_args([*torchrun_flags, "-m", "--", "lockstep", *arguments])
    running = ThreadPoolExecutor(1).submit(run.run, options)
    _wait_for_ranks(running)
    del store
    _reap_orphans()
    return _exit_status(running.exception(), signals)


def _forward_signals() -> list[int]:
    """Pass stop signals on to the ranks. Each one is also added to the list that is returned."""
    received: list[int] = []

    def forward(signum: int, frame: FrameType | None) -> None:
        received.append(signum)
        if not (ranks := psutil.Process().children()):
            raise Interrupted(signum)
        for rank in ranks:
            with contextlib.suppress(psutil.Error):
                rank.send_signal(signum)

    for signum in STOP_SIGNALS:
        signal.signal(signum, forward)
    return received


def _wait_for_ranks(running: Future[None]) -> None:
    """Wait for torchrun to finish, and kill whatever is left some time after any rank has exited.

    Nothing else would end a rank that is frozen together with its monitor.
    """
    ranks: set[psutil.Process] = set()
    while not wait([running], 1).done and all(rank.is_running() for rank in ranks):
        ranks.update(psutil.Process().children())
    if not wait([running], KILL_DELAY_SECONDS).done:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


def _reap_orphans() -> None:
    """Wait for the monitors and the front end, which can outlive their ranks by a moment.

    In a container they become children of this process, and would be killed when it exits.
    """
    deadline = time.monotonic() + ORPHAN_TIMEOUT_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.05)


def _exit_status(error: BaseException | None, signals: list[int]) -> int:
    if error is None:
        return 0
    if not isinstance(error, ChildFailedError):
        log.critical(f"torchrun failed: {str(error).partition(chr(10))[0]}")
        return 1
    rank, failure = error.get_first_failure()
    if -failure.exitcode in signals:  # The signal came before the rank had started its monitor.
        raise Interrupted(-failure.exitcode)
    if failure.exitcode < 0:
        log.error(f"rank {rank} was killed by {failure.signal_name()}")
    return max(int(failure.exitcode), 1)
