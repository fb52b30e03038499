"""Sends each new grammar through the trial process, and replaces that process when it dies."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE, Process

from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar import validator_process
from lockstep.frontend.served_model import Profile
from scheduler.request import ErrorCode, Failure

MAX_WAITING = 256
REMEMBERED = 128
LONGEST_LINE = 16 << 20


class Vetting:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._process: Process | None = None
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._verdicts: dict[str, dict[str, str]] = {}

    async def approve(self, text: str | None, vocab_size: int) -> str | None:
        """The grammar as rank 0 should compile it."""
        if text is None:
            return None
        verdict = self._verdicts.get(text) or await self._queue(text, vocab_size)
        if "problem" in verdict:
            message = f"The grammar or schema cannot be used: {verdict['problem']}"
            raise ApiError.of(Failure(ErrorCode.INVALID_GRAMMAR, message))
        return verdict["source"]

    async def _queue(self, text: str, vocab_size: int) -> dict[str, str]:
        if self._waiting >= MAX_WAITING:
            message = f"{MAX_WAITING} grammars are waiting to be compiled. Try again shortly."
            raise ApiError.of(Failure(ErrorCode.QUEUE_FULL, message))
        self._waiting += 1
        try:
            # Shielded: a caller that left mid-trial would leave its verdict for the next to read.
            return await asyncio.shield(self._try(text, vocab_size))
        finally:
            self._waiting -= 1

    async def _try(self, text: str, vocab_size: int) -> dict[str, str]:
        async with self._turn:
            if text not in self._verdicts:
                if len(self._verdicts) >= REMEMBERED:
                    del self._verdicts[next(iter(self._verdicts))]
                self._verdicts[text] = await self._ask(text, vocab_size)
            return self._verdicts[text]

    async def _ask(self, text: str, vocab_size: int) -> dict[str, str]:
        messages: list[object] = [text]
        if self._process is None or self._process.returncode is not None:
            self._process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", validator_process.__name__,
                stdin=PIPE, stdout=PIPE, limit=LONGEST_LINE,
            )  # fmt: skip
            ends = sorted(self._profile.eos_tokens)
            messages.insert(0, [self._profile.tokenizer.to_json(), ends, vocab_size])
        process = self._process
        assert process.stdin and process.stdout
        process.stdin.writelines(json.dumps(message).encode() + b"\n" for message in messages)
        if line := await process.stdout.readline():
            return dict(json.loads(line))
        await process.wait()
        return {
            "problem": f"it is too deep, or takes over {validator_process.CPU_SECONDS} s to compile"
        }
