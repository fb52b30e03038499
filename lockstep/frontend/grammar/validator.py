"""Checks each new grammar in a subprocess, so that a bad one cannot crash or hang rank 0."""

import asyncio
import hashlib
import sys
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count

import msgspec

from lockstep.frontend.errors import MAX_MESSAGE_LENGTH, ApiError
from lockstep.frontend.grammar.checks import Check
from lockstep.frontend.grammar.validator_client import ValidatorClient
from lockstep.frontend.grammar.validator_protocol import Outcome, Report, Trial
from lockstep.frontend.served_model import ServedModel
from lockstep.scheduler.request import ErrorCode, Failure

MAX_WAITING = 256
CACHE_BYTES = 8 << 20
CACHE_ENTRY_BYTES = 300  # Beside the text of its report.
MAX_ATTEMPTS = 3
# Each grammar has a quick trial first, and a full one only if that is over its limits. So slow
# grammars wait for each other, and ordinary ones pass them.
QUICK_SECONDS, QUICK_BYTES = 0.2, 32 << 20
FULL_SECONDS, FULL_BYTES = 3, 96 << 20
OVER_LIMIT = f"it is too deep, or takes over {FULL_SECONDS} s or {FULL_BYTES >> 20} MiB"
SCHEMA_MISMATCH = "schema_mismatch"


class Lane:
    """Runs one trial at a time, within its limits.

    The oldest and the newest take turns. So one that comes after a burst does not wait for all of
    it, and none waits for ever.
    """

    def __init__(self, max_seconds: float, max_bytes: int) -> None:
        self.limits = max_seconds, max_bytes
        self._waiting: deque[asyncio.Event] = deque()
        self._current: asyncio.Event | None = None
        self._newest_is_next = True

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        mine = asyncio.Event()
        self._waiting.append(mine)
        if self._current is None:
            self._pass_on()
        try:
            await mine.wait()
            yield
        finally:
            if self._current is mine:
                self._pass_on()
            else:
                self._waiting.remove(mine)

    def _pass_on(self) -> None:
        self._current = None
        if self._waiting:
            self._current = self._waiting.pop() if self._newest_is_next else self._waiting.popleft()
            self._newest_is_next = not self._newest_is_next
            self._current.set()


@dataclass
class SharedWork:
    """The work on one grammar, which all who ask about it share."""

    task: asyncio.Task[Report]
    num_callers: int = 0


class GrammarValidator:
    """The subprocess starts when it is first needed, and again if it dies or stops."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._client: ValidatorClient | None = None
        self._lanes = Lane(QUICK_SECONDS, QUICK_BYTES), Lane(FULL_SECONDS, FULL_BYTES)
        self._trial_ids = count()
        # Both are by the grammar's hash. In the cache, the least recently used comes first.
        self._checks: dict[bytes, SharedWork] = {}
        self._cache: dict[bytes, Report] = {}
        self._cache_bytes = 0

    async def validate(
        self, text: str | None, vocab_size: int, frame: str | None = None
    ) -> str | None:
        """Return the grammar in the form that rank 0 compiles, or raise an ApiError.

        `text` is Lark or GBNF. `frame`, if given, is a Lark grammar around it, which calls it
        @answer. The work stops when all who wait for it have been cancelled.
        """
        if text is None:
            return None
        key = hashlib.sha256(msgspec.json.encode([text, frame])).digest()
        report = self._cache.get(key) or await self._join_check(key, text, frame, vocab_size)
        self._remember(key, report)
        if report.outcome is Outcome.VALID:
            return report.text
        message = f"The grammar or schema cannot be used: {report.text}"
        raise ApiError.from_failure(Failure(ErrorCode.INVALID_GRAMMAR, message))

    async def check_answer(self, check: Check, vocab_size: int) -> None:
        """Raise an ApiError unless a text fits its schema."""
        report = await self._check(check.text, None, vocab_size, check.schema)
        if report.outcome is Outcome.INVALID:
            message = f"{check.what} does not fit its schema: {report.text}"
            raise ApiError(message, 422, SCHEMA_MISMATCH)
        if report.outcome is not Outcome.VALID:
            message = f"{check.what} cannot be checked against its schema: {OVER_LIMIT}."
            raise ApiError(message, 422, SCHEMA_MISMATCH)

    async def _join_check(
        self, key: bytes, text: str, frame: str | None, vocab_size: int
    ) -> Report:
        if key not in self._checks:
            if len(self._checks) >= MAX_WAITING:
                message = f"{MAX_WAITING} grammars are waiting to be compiled. Try again shortly."
                raise ApiError.from_failure(Failure(ErrorCode.QUEUE_FULL, message))
            task = asyncio.create_task(self._check(text, frame, vocab_size))
            self._checks[key] = SharedWork(task)
        check = self._checks[key]
        check.num_callers += 1
        try:
            return await asyncio.shield(check.task)
        finally:
            check.num_callers -= 1
            if not check.num_callers:
                del self._checks[key]
                check.task.cancel()

    async def _check(
        self, text: str, frame: str | None, vocab_size: int, schema: str | None = None
    ) -> Report:
        for lane in self._lanes:
            async with lane.turn():
                trial = Trial(next(self._trial_ids), text, frame, *lane.limits, schema)
                report = await self._run_trial(trial, vocab_size)
            if report.outcome is Outcome.VALID:
                return report
            if report.outcome is Outcome.INVALID:
                return Report(report.id, report.outcome, report.text[:MAX_MESSAGE_LENGTH])
        return Report(report.id, report.outcome, f"{OVER_LIMIT} to compile")

    async def _run_trial(self, trial: Trial, vocab_size: int) -> Report:
        model = self._model
        for _ in range(MAX_ATTEMPTS):
            if self._client is None or self._client.ended:
                self._client = ValidatorClient(
                    lambda: [model.tokenizer.to_json(), sorted(model.eos_tokens), vocab_size]
                )
            report = await self._client.run_trial(trial)
            if report.outcome is not Outcome.INTERRUPTED:
                return report
        message = f"The grammar's check was interrupted {MAX_ATTEMPTS} times. Try again shortly."
        raise ApiError.from_failure(Failure(ErrorCode.UNAVAILABLE, message))

    def _remember(self, key: bytes, report: Report) -> None:
        if not self._cache.pop(key, None):
            self._cache_bytes += _size(report)
        self._cache[key] = report
        while self._cache_bytes > CACHE_BYTES:
            self._cache_bytes -= _size(self._cache.pop(next(iter(self._cache))))


def _size(report: Report) -> int:
    return CACHE_ENTRY_BYTES + sys.getsizeof(report.text)
