"""SIGINT and SIGTERM, for as long as there is no sentry to take them."""

import signal
from types import FrameType
from typing import NoReturn

SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def raise_on_signals() -> None:
    """A container's first process would otherwise ignore SIGTERM."""

    def interrupt(number: int, frame: FrameType | None) -> NoReturn:
        raise Interrupted(number)

    for number in SIGNALS:
        signal.signal(number, interrupt)


def status_after(number: int, serving: bool) -> int:
    """SIGTERM is how a server is meant to end, but it leaves a job unfinished."""
    return 0 if serving and number == signal.SIGTERM else 128 + number
