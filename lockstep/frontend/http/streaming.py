"""Sends a reply over HTTP, as one JSON body or as a stream of server-sent events."""

import asyncio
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
        service, reply, stream = self._service, self._reply, _EventStream(send, self._reply)
        keeping_alive = asyncio.create_task(self._keep_alive(stream))
        try:
            async with aclosing(service.stream(reply.generation)) as deltas:
                async for delta in deltas:
                    await stream.open()
                    await stream.write(await service.word(partial(reply.add, delta), [delta]))
            last_chunks = reply.end()
        except ApiError as error:
            if not stream.has_headers:
                raise
            await stream.open()
            last_chunks = reply.fail(error)
        finally:
            keeping_alive.cancel()
        await stream.write(last_chunks, last=True)

    async def _keep_alive(self, stream: "_EventStream") -> None:
        with suppress(TimeoutError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if self._service.engine.is_holding:
                    await stream.send_bytes(KEEP_ALIVE)


class _EventStream:
    """The headers wait for the first bytes, so that an early error can still set the status."""

    def __init__(self, send: Send, reply: Reply) -> None:
        self.has_headers = False
        self._send = send
        self._reply = reply
        self._is_open = False

    async def open(self) -> None:
        """Send the reply's opening chunks, unless that has been done."""
        if not self._is_open:
            self._is_open = True
            await self.write(self._reply.start())

    async def write(self, chunks: list[Json], last: bool = False) -> None:
        data = b"".join(map(self._reply.encode, chunks))
        await self.send_bytes(data + self._reply.terminator if last else data, last)

    async def send_bytes(self, data: bytes, last: bool = False) -> None:
        async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
            if not self.has_headers:
                self.has_headers = True
                await self._send(
                    {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
                )
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})
