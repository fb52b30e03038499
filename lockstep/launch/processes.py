"""Keeps track of child processes, so that none is left behind."""

import contextlib
import ctypes
import signal
from collections.abc import Iterable

import psutil

# Options of Linux's prctl.
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent exits."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent exits, even if it is stopped then."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def descendants(without: int | None = None) -> list[psutil.Process]:
    """List this process's descendants, apart from the child `without` and its own."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [] if child.pid == without else [child, *child.children(recursive=True)]
    return found


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def is_frozen(pid: int) -> bool:
    """Return whether a process is stopped, by a signal such as SIGSTOP or by a debugger."""
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
