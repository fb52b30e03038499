"""Sends responses over HTTP, as one JSON body or as a stream of server-sent events."""

import asyncio
from contextlib import aclosing, suppress

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lockstep.frontend.errors import ApiError
from lockstep.frontend.openai.serialize import Generation
from lockstep.frontend.service import Service

SEND_TIMEOUT_SECONDS = 60
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(body: object, status: int = 200) -> Response:
    return Response(
        msgspec.json.encode(body), status, ERROR_HEADERS.get(status), "application/json"
    )


def _encode_events(*bodies: object) -> bytes:
    return b"".join(b"data: " + msgspec.json.encode(body) + b"\n\n" for body in bodies)


class GenerationResponse(Response):
    """Sends a generation, and aborts it as soon as the client leaves, even while it is queued."""

    def __init__(self, service: Service, generation: Generation) -> None:
        self._service = service
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.ensure_future(self._send(scope, receive, send))
        # The body has been read, so the only message that can still arrive is a disconnect.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            disconnect.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._generation.body.stream:
            with suppress(TimeoutError):  # The client has stopped reading.
                await self._stream(send)
        else:
            body = await self._service.full_response(self._generation)
            await json_response(body)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": more})

        generation, started = self._generation, False
        try:
            async with aclosing(self._service.stream(generation)) as deltas:
                async for delta in deltas:
                    # The headers wait for the first token, so an early error can set the status.
                    if not started:
                        started = True
                        await send(
                            {
                                "type": "http.response.start",
                                "status": 200,
                                "headers": STREAM_HEADERS,
                            }
                        )
                        await write(_encode_events(*generation.first_chunks()))
                    # Decoding a whole prompt's log-probabilities would block the event loop.
                    if delta.prompt_logprobs:
                        chunk = await asyncio.to_thread(generation.chunk, delta)
                    else:
                        chunk = generation.chunk(delta)
                    await write(_encode_events(chunk))
            last = _encode_events(*generation.last_chunks())
        except ApiError as error:
            if not started:
                raise
            last = _encode_events(error.body())
        await write(last + b"data: [DONE]\n\n", more=False)
