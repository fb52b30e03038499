"""`--ranks N`: run this same command under torchrun, without its tracebacks."""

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

from lockstep.launch.hosts import Hosts
from lockstep.launch.signals import SIGNALS, Interrupted

log = structlog.get_logger()

# The roll call has just found every host, and each now has only torch to import.
RENDEZVOUS_SECONDS = 120
ORPHAN_SECONDS = 5
LINGER_SECONDS = 10  # Longer than a sentry takes to end its rank.


def launch(hosts: Hosts, ranks: int, listener: socket.socket | None, arguments: list[str]) -> int:
    logging.disable(logging.ERROR)  # A rank that fails has said why.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    port = listener.getsockname()[1] if listener else hosts.master_port
    address = hosts.master_addr if hosts.nnodes > 1 else "127.0.0.1"
    # torchrun finds this store and uses it. Its own would listen on every interface.
    store = listener and distributed.TCPStore(
        "127.0.0.1", port, None, True,
        wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach(),
    )  # fmt: skip
    group = [
        f"--nnodes={hosts.nnodes}",
        f"--node-rank={hosts.node_rank}",
        f"--nproc-per-node={ranks // hosts.nnodes}",
        f"--rdzv-endpoint={f'[{address}]' if ':' in address else address}:{port}",
        f"--rdzv-conf=timeout={RENDEZVOUS_SECONDS}",
    ]
    # Off the main thread, torchrun leaves signals alone. It would answer SIGTERM by killing the
    # ranks 30 seconds into their drain, and by failing.
    signals = _forward_signals()
    options = run.parse_args([*group, "-m", "--", "lockstep", *arguments])
    running = ThreadPoolExecutor(1).submit(run.run, options)
    _see_out(running)
    del store
    _await_orphans()
    return _status(running.exception(), signals)


def _forward_signals() -> list[int]:
    received: list[int] = []

    def forward(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if not (ranks := psutil.Process().children()):
            raise Interrupted(number)
        for rank in ranks:
            with contextlib.suppress(psutil.Error):
                rank.send_signal(number)

    for number in SIGNALS:
        signal.signal(number, forward)
    return received


def _see_out(running: Future[None]) -> None:
    """Kill what lingers once a rank has gone: a rank that is frozen, and its sentry with it."""
    ranks: set[psutil.Process] = set()
    while not wait([running], 1).done and all(rank.is_running() for rank in ranks):
        ranks.update(psutil.Process().children())
    if not wait([running], LINGER_SECONDS).done:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


def _await_orphans() -> None:
    """In a container they fall to this process, and would be killed when it exits."""
    deadline = time.monotonic() + ORPHAN_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.05)


def _status(error: BaseException | None, signals: list[int]) -> int:
    if error is None:
        return 0
    if not isinstance(error, ChildFailedError):
        log.critical(f"torchrun failed: {str(error).partition(chr(10))[0]}")
        return 1
    rank, failure = error.get_first_failure()
    if -failure.exitcode in signals:  # Before it had a sentry.
        raise Interrupted(-failure.exitcode)
    if failure.exitcode < 0:
        log.error(f"rank {rank} was killed by {failure.signal_name()}")
    return max(int(failure.exitcode), 1)
