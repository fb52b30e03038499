"""Sends a reply over HTTP, as one JSON body or as a stream of server-sent events."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import aclosing, suppress
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.refusals import json_response
from lockstep.frontend.protocol.endpoint import Reply
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.service import Service

SEND_TIMEOUT_SECONDS = 60
# While the ranks are away, a stream gets this comment, so that no proxy or client gives up.
KEEP_ALIVE, KEEP_ALIVE_SECONDS = b": keep-alive\n\n", 1.0
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

Result = TypeVar("Result")


async def while_connected(receive: Receive, work: Awaitable[Result]) -> Result:
    """Await `work`, but cancel it and raise ClientDisconnect if the client leaves first."""
    working = asyncio.ensure_future(work)
    # The body has been read, so the only message that can still arrive is a disconnect.
    disconnect = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        disconnect.cancel()
        del working, work  # An error's traceback holds this frame, and these would hold the error.


class GenerationResponse(Response):
    """Sends a reply, and aborts it as soon as the client leaves, even while it is queued."""

    def __init__(self, service: Service, reply: Reply) -> None:
        self._service = service
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await while_connected(receive, self._send(scope, receive, send))

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._reply.generation.streamed:
            with suppress(TimeoutError):  # The client has stopped reading.
                await self._stream(send)
        else:
            await json_response(await self._service.whole_reply(self._reply))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        stream = _EventStream(send, self._reply)
        async with asyncio.timeout(None) as deadline:
            watching = asyncio.create_task(self._watch(stream, deadline))
            try:
                await self._relay(stream)
            finally:
                watching.cancel()

    async def _relay(self, stream: "_EventStream") -> None:
        service, reply = self._service, self._reply
        try:
            async with aclosing(service.stream(reply.generation)) as deltas:
                async for delta in deltas:
                    chunks = stream.opening()
                    if delta.logprobs or delta.prompt_logprobs:
                        chunks += await service.word(partial(reply.add, delta), [delta])
                    else:
                        chunks += reply.add(delta)
                    await stream.write(chunks)
            last_chunks = reply.end()
        except ApiError as error:
            if not stream.has_headers:
                raise
            last_chunks = stream.opening() + reply.fail(error)
        await stream.write(last_chunks, last=True)

    async def _watch(self, stream: "_EventStream", deadline: asyncio.Timeout) -> None:
        """End a stream that is stuck in one send, and keep alive one that waits for the ranks.

        That is much cheaper than a timer for each send.
        """
        with suppress(TimeoutError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if stream.sending_since is not None:
                    if time.monotonic() - stream.sending_since > SEND_TIMEOUT_SECONDS:
                        break
                elif self._service.engine.is_holding:
                    async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
                        await stream.send_bytes(KEEP_ALIVE)
        deadline.reschedule(0)


class _EventStream:
    """The headers wait for the first bytes, so that an early error can still set the status."""

    def __init__(self, send: Send, reply: Reply) -> None:
        self.has_headers = False
        self.sending_since: float | None = None
        self._send = send
        self._reply = reply
        self._is_open = False

    def opening(self) -> list[Json]:
        """Return the reply's opening chunks the first time, and after that none."""
        was_open, self._is_open = self._is_open, True
        return [] if was_open else self._reply.start()

    async def write(self, chunks: list[Json], last: bool = False) -> None:
        data = b"".join(map(self._reply.encode, chunks))
        self.sending_since = time.monotonic()
        await self.send_bytes(data + self._reply.terminator if last else data, last)
        self.sending_since = None

    async def send_bytes(self, data: bytes, last: bool = False) -> None:
        if not self.has_headers:
            self.has_headers = True
            start = {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
