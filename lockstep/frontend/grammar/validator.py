"""Checks each new grammar in a subprocess, so that a bad one cannot crash or hang rank 0."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE, Process

from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar import validator_process
from lockstep.frontend.served_model import ServedModel
from scheduler.request import ErrorCode, Failure

MAX_WAITING = 256
CACHE_SIZE = 128
MAX_LINE_BYTES = 16 << 20

# What `validator_process.try_grammar` returns: either a "source" or an "error".
Result = dict[str, str]


class GrammarValidator:
    """Sends one grammar at a time to the validation subprocess, and caches the results.

    The subprocess starts when it is first needed, and again whenever a grammar has killed it.
    """

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._process: Process | None = None
        self._lock = asyncio.Lock()
        self._num_waiting = 0
        self._cache: dict[str, Result] = {}

    async def validate(self, text: str | None, vocab_size: int) -> str | None:
        """Return the grammar in the form that rank 0 compiles, or raise an ApiError."""
        if text is None:
            return None
        result = self._cache.get(text) or await self._enqueue(text, vocab_size)
        if "error" in result:
            message = f"The grammar or schema cannot be used: {result['error']}"
            raise ApiError.from_failure(Failure(ErrorCode.INVALID_GRAMMAR, message))
        return result["source"]

    async def _enqueue(self, text: str, vocab_size: int) -> Result:
        if self._num_waiting >= MAX_WAITING:
            message = f"{MAX_WAITING} grammars are waiting to be compiled. Try again shortly."
            raise ApiError.from_failure(Failure(ErrorCode.QUEUE_FULL, message))
        self._num_waiting += 1
        try:
            # Without the shield, a cancelled caller would leave its result in the pipe, and the
            # next caller would take it for its own.
            return await asyncio.shield(self._check_and_cache(text, vocab_size))
        finally:
            self._num_waiting -= 1

    async def _check_and_cache(self, text: str, vocab_size: int) -> Result:
        async with self._lock:
            if text not in self._cache:
                if len(self._cache) >= CACHE_SIZE:
                    del self._cache[next(iter(self._cache))]
                self._cache[text] = await self._check_in_subprocess(text, vocab_size)
            return self._cache[text]

    async def _check_in_subprocess(self, text: str, vocab_size: int) -> Result:
        messages: list[object] = [text]
        if self._process is None or self._process.returncode is not None:
            command = [sys.executable, "-P", "-m", validator_process.__name__]
            self._process = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, limit=MAX_LINE_BYTES
            )
            eos_tokens = sorted(self._model.eos_tokens)
            messages.insert(0, [self._model.tokenizer.to_json(), eos_tokens, vocab_size])
        process = self._process
        assert process.stdin and process.stdout
        process.stdin.writelines(json.dumps(message).encode() + b"\n" for message in messages)
        if line := await process.stdout.readline():
            return dict(json.loads(line))
        await process.wait()
        seconds = validator_process.MAX_CPU_SECONDS
        return {"error": f"it is too deep, or takes over {seconds} s to compile"}
