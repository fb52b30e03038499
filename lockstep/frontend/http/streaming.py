"""How a reply is sent over HTTP."""

import asyncio
from contextlib import aclosing, suppress

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lockstep.frontend.errors import ApiError
from lockstep.frontend.openai.serialize import Reply
from lockstep.frontend.service import Service

SEND_SECONDS = 60
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(body: object, status: int = 200) -> Response:
    return Response(
        msgspec.json.encode(body), status, ERROR_HEADERS.get(status), "application/json"
    )


def _events(*bodies: object) -> bytes:
    return b"".join(b"data: " + msgspec.json.encode(body) + b"\n\n" for body in bodies)


class Generated(Response):
    """Sends a generation, and aborts it as soon as the client leaves, even while it is queued."""

    def __init__(self, service: Service, reply: Reply) -> None:
        self._service = service
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.ensure_future(self._send(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # The body is read: only a disconnect is left.
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            leaving.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._reply.body.stream:
            with suppress(TimeoutError):  # The client has stopped reading.
                await self._stream(send)
        else:
            await json_response(await self._service.whole(self._reply))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            async with asyncio.timeout(SEND_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": more})

        reply, started = self._reply, False
        try:
            async with aclosing(self._service.deltas(reply)) as deltas:
                async for delta in deltas:
                    # The headers wait for the first token, so that a refusal can still be a status.
                    if not started:
                        started = True
                        await send(
                            {
                                "type": "http.response.start",
                                "status": 200,
                                "headers": STREAM_HEADERS,
                            }
                        )
                        await write(_events(*reply.first_chunks()))
                    if delta.prompt_scores:  # Spelling them out can take long.
                        await write(_events(await asyncio.to_thread(reply.chunk, delta)))
                    else:
                        await write(_events(reply.chunk(delta)))
            last = _events(*reply.last_chunks())
        except ApiError as error:
            if not started:
                raise
            last = _events(error.body())
        await write(last + b"data: [DONE]\n\n", more=False)
