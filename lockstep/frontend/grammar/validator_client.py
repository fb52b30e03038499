"""The front end's end of one validation subprocess, which it ends if that falls silent."""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import PIPE
from collections.abc import Callable

import msgspec
import structlog

from lockstep.frontend.grammar.validator_protocol import Cancel, Outcome, Report, Trial

log = structlog.get_logger()

MODULE = "lockstep.frontend.grammar.validator_process"
MAX_LINE_BYTES = 16 << 20
# How long the subprocess may be silent: while it loads the tokenizer, and after that.
MAX_START_SECONDS = 30.0
MAX_SILENT_SECONDS = 5.0


class ValidatorClient:
    """Starts the subprocess. Once that has `ended`, every trial is reported as interrupted."""

    def __init__(self, compiler_arguments: Callable[[], list[object]]) -> None:
        self._reports: dict[int, asyncio.Future[Report]] = {}
        self._stdin: asyncio.StreamWriter | None = None
        self._started = asyncio.Event()  # Also set if it ends before it has started.
        self._task = asyncio.create_task(self._run(compiler_arguments))

    @property
    def ended(self) -> bool:
        return self._started.is_set() and self._stdin is None

    async def run_trial(self, trial: Trial) -> Report:
        """Cancelling this ends the trial's process."""
        await self._started.wait()
        if self.ended:
            return Report(trial.id, Outcome.INTERRUPTED)
        report = self._reports[trial.id] = asyncio.Future[Report]()
        self._send(trial)
        try:
            return await report
        finally:
            if self._reports.pop(trial.id, None):
                self._send(Cancel(trial.id))

    def _send(self, message: Trial | Cancel) -> None:
        if self._stdin and not self._stdin.is_closing():
            self._stdin.write(msgspec.json.encode(message) + b"\n")

    async def _run(self, compiler_arguments: Callable[[], list[object]]) -> None:
        try:
            arguments = await asyncio.to_thread(compiler_arguments)
            await self._serve(msgspec.json.encode(arguments))
            log.warning("the grammar validator has ended")
        except OSError as error:  # A timeout is one too.
            log.warning("the grammar validator does not answer", error=repr(error))
        finally:
            self._stdin = None
            self._started.set()
            for trial_id in list(self._reports):
                self._deliver(Report(trial_id, Outcome.INTERRUPTED))

    async def _serve(self, first_line: bytes) -> None:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", MODULE),
            stdin=PIPE,
            stdout=PIPE,
            limit=MAX_LINE_BYTES,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # It forks, so it may have no threads.
        )
        assert process.stdin and process.stdout
        try:
            process.stdin.write(first_line + b"\n")
            while line := await self._read_line(process.stdout):
                self._stdin = process.stdin
                self._started.set()
                if line != b"\n":
                    self._deliver(msgspec.json.decode(line, type=Report))
        finally:
            self._stdin = None
            self._started.set()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With its trials.
            with contextlib.suppress(ProcessLookupError):
                process.kill()  # It may not have made its process group yet.
            process.stdin.close()
            await process.wait()

    async def _read_line(self, stdout: asyncio.StreamReader) -> bytes:
        """Return a whole line, or nothing if the subprocess has ended."""
        async with asyncio.timeout(MAX_SILENT_SECONDS if self._stdin else MAX_START_SECONDS):
            line = await stdout.readline()
        return line if line.endswith(b"\n") else b""

    def _deliver(self, report: Report) -> None:
        future = self._reports.pop(report.id, None)
        if future and not future.done():
            future.set_result(report)
