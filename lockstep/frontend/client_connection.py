"""The task behind `lockstep.LLM`: answers the calls of the program that started the server."""

import asyncio
import contextlib
import math
import os
import signal
import socket
from functools import partial
from typing import Any

import msgspec
import structlog

from lockstep.api.outputs import CompletionOutput, RequestOutput
from lockstep.api.protocol import (
    CANCEL,
    GENERATE,
    LOAD_STAGED,
    READY,
    TENSORS,
    Answer,
    Call,
    Limits,
    ServedTensors,
    encode,
)
from lockstep.frontend.errors import ApiError
from lockstep.frontend.generation import Generation
from lockstep.frontend.http.tokens import tokenize
from lockstep.frontend.openai.logprobs import by_id
from lockstep.frontend.openai.schema import TokenizeRequest
from lockstep.frontend.protocol.events import Delta
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.service import PYTHON, Service, when_there_is_room

log = structlog.get_logger()

MAX_LINE_BYTES = 1 << 30


class _Generate(msgspec.Struct):
    """The body of a GENERATE call. Its prompt is one of the last three."""

    params: Json
    cache_salt: Any = None
    chat: Json | None = None
    token_ids: Any = None
    text: Any = None


class ClientConnection:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def run(self, connection: socket.socket) -> int:
        """Answer calls until the server stops, and return the exit status."""
        engine = self._service.engine
        reader, self._writer = await asyncio.open_connection(sock=connection, limit=MAX_LINE_BYTES)
        receiving = asyncio.create_task(self._receive(reader))
        await engine.state.until_stopping()
        while self._calls:
            await asyncio.wait(self._calls.values())
        receiving.cancel()
        return 0

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        """When the program has gone, stop the server as Ctrl-C would."""
        with contextlib.suppress(OSError, msgspec.DecodeError):
            while line := await reader.readline():
                call = msgspec.json.decode(line, type=Call)
                if call.route != CANCEL:
                    task = self._calls[call.id] = asyncio.create_task(self._answer(call))
                    task.add_done_callback(partial(self._calls.pop, call.id))
                elif call.id in self._calls:
                    self._calls[call.id].cancel()
        os.kill(os.getpid(), signal.SIGINT)

    async def _answer(self, call: Call) -> None:
        try:
            status, body = 200, encode(await self._dispatch(call.route, bytes(call.body)))
        except ApiError as error:
            if call.route == READY:  # The log has the cause, and the program reads that.
                return
            status, body = error.status, encode(str(error))
        except Exception:
            log.exception("a call failed")
            status, body = 500, encode("An internal error occurred; the log has the details.")
        if not self._writer.is_closing():
            self._writer.write(encode(Answer(call.id, status, msgspec.Raw(body))) + b"\n")

    async def _dispatch(self, route: str, data: bytes) -> object:
        service, engine = self._service, self._service.engine
        if route == GENERATE:
            return await self._generate(msgspec.json.decode(data, type=_Generate))
        if route == READY:
            await engine.state.until_ready()
            engine.state.check_available()
            return Limits(engine.limits.max_batch_size)
        if not service.controls:
            raise ApiError("This LLM was made with enable_weight_updates=False.")
        if route == TENSORS and (record := engine.record):
            config, names = record.model.configs["config.json"], [*record.weights.contents]
            return ServedTensors(config, names, str(await service.controller.new_staging_file()))
        control = service.load_staged if route == LOAD_STAGED else service.controls[route]
        return await service.control(control, data)

    async def _generate(self, call: _Generate) -> RequestOutput:
        service, prompt = self._service, call.text if call.token_ids is None else call.token_ids
        if call.chat:
            chat = msgspec.json.encode(call.chat)
            rendered = await service.read(chat, TokenizeRequest, partial(tokenize, service))
            prompt = rendered["tokens"]
        body = call.params | {"prompt": [prompt], "cache_salt": call.cache_salt}

        async def attempt() -> RequestOutput:
            generation = (await service.prepare(PYTHON, msgspec.json.encode(body))).generation
            choices = await service.run_to_end(generation)
            return await service.word(partial(_result, generation, choices), choices)

        return await when_there_is_room(attempt)


def _result(generation: Generation, choices: list[Delta]) -> RequestOutput:
    request, prompt_logprobs = generation.choices[0].request, None
    if request.sampling.prompt_logprobs is not None:
        scored = zip(request.prompt[1:], choices[0].prompt_logprobs, strict=False)
        prompt_logprobs = [None, *(by_id(*each, generation.tokenizer) for each in scored)]
    return RequestOutput(
        request_id=generation.id,
        prompt=None,
        prompt_token_ids=request.prompt,
        outputs=[_completion(generation, choice) for choice in choices],
        prompt_logprobs=prompt_logprobs,
        num_cached_tokens=generation.num_cached_tokens,
        weight_version=generation.served_by.weight_version,
        system_fingerprint=generation.served_by.fingerprint,
    )


def _completion(generation: Generation, choice: Delta) -> CompletionOutput:
    finish = choice.finish
    assert finish
    output = CompletionOutput(choice.index, choice.text, choice.tokens, finish.reason)
    output.stop_reason, output.receipt = finish.stop_reason, generation.receipt(choice.index)
    # It travels as text, which the program's side turns into an array.
    output.routed_experts = generation.traces[choice.index].routed_experts()  # type: ignore[assignment]
    if generation.choices[choice.index].request.sampling.logprobs is not None:
        scored = zip(choice.tokens, choice.logprobs, strict=True)
        output.logprobs = [by_id(*each, generation.tokenizer) for each in scored]
        output.cumulative_logprob = math.fsum(each.logprob for each in choice.logprobs)
    return output
