"""Handles SIGINT and SIGTERM until a monitor takes them over, and maps them to exit statuses."""

import signal
from types import FrameType
from typing import NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Interrupted(KeyboardInterrupt):
    """Raised in the main thread when a stop signal arrives."""

    def __init__(self, signum: int) -> None:
        self.signum = signum


def raise_on_signals() -> None:
    """Make the stop signals raise `Interrupted`.

    Without a handler, the first process in a container would ignore SIGTERM.
    """

    def interrupt(signum: int, frame: FrameType | None) -> NoReturn:
        raise Interrupted(signum)

    for signum in STOP_SIGNALS:
        signal.signal(signum, interrupt)


def exit_status_for(signum: int, is_server: bool) -> int:
    """Return the exit status after a signal.

    SIGTERM is the normal way to stop a server, but it leaves `lockstep generate` unfinished.
    """
    return 0 if is_server and signum == signal.SIGTERM else 128 + signum
