"""Makes start-up end the same way on every rank: all go on, or all stop with one message."""

import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

import msgspec
import structlog
import torch

from lockstep.collectives.group import Group
from lockstep.model.errors import ModelError

log = structlog.get_logger()

T = TypeVar("T")

POLL_SECONDS = 1.0


class StartupError(Exception):
    """Raised on all ranks at once, after the reason has been logged."""


class Consensus:
    """Each method is a collective, so all ranks must call the same ones in the same order."""

    def __init__(self, group: Group, logs_errors: bool, survives_bugs: bool = False) -> None:
        """With `survives_bugs` any exception is an action's failure, and not only the expected."""
        self._survives_bugs = survives_bugs
        self._group = group
        self._logs_errors = logs_errors

    def run(self, action: Callable[[], T]) -> T:
        """Run an action that has no collectives. If it fails on any rank, it fails on all."""
        my_error = ""
        try:
            result = action()
        except (ModelError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            my_error = str(error) or type(error).__name__
        except Exception as error:
            if not self._survives_bugs:
                raise
            log.exception("an unexpected error")
            my_error = f"{type(error).__name__}: {error}"
        messages = self._group.all_gather_bytes(my_error.encode(errors="replace"))
        errors = [message.decode() for message in messages]
        if not any(errors):
            return result
        rank, first_error = next((rank, text) for rank, text in enumerate(errors) if text)
        if self._logs_errors:
            log.error(f"cannot start: {first_error}", found_on_rank=rank)
        # torchrun kills the other ranks as soon as one exits, so wait until all have logged.
        self._group.all_gather_bytes(b"")
        raise StartupError(first_error)

    def run_long(self, action: Callable[[], None]) -> None:
        """Like `run`, for an action that may take hours.

        The ranks keep meeting while it runs. So no collective times out, and a failure on one rank
        stops the others without waiting for their actions.
        """
        errors: list[Exception] = []

        def work() -> None:
            try:
                action()
            except Exception as error:
                errors.append(error)

        def is_running() -> bool:
            thread.join(POLL_SECONDS)
            running = thread.is_alive()
            if errors:
                raise errors[0]
            return running

        # The context holds the fields of this rank's log lines.
        thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
        thread.start()
        while any(self._group.all_gather_bytes(b"running" if self.run(is_running) else b"")):
            pass

    def require_equal(self, settings: dict[str, object]) -> None:
        """Fail unless every rank passes the same value under each name."""
        messages = self._group.all_gather_bytes(msgspec.json.encode(settings))
        self.run(lambda: _check_equal([msgspec.json.decode(message) for message in messages]))


def _check_equal(by_rank: list[dict[str, object]]) -> None:
    for rank, theirs in enumerate(by_rank):
        for name, value in by_rank[0].items():
            if theirs.get(name) != value:
                raise ModelError(
                    f"The ranks differ in {name}: rank 0 has {_shown(value)}, but rank {rank} has "
                    f"{_shown(theirs.get(name))}. Start all ranks alike."
                )


def _shown(value: object) -> object:
    return "the default" if value is None else value
