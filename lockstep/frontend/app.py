"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from lockstep.frontend.errors import ApiError
from lockstep.frontend.generation import Generator, Piece
from lockstep.frontend.replies import DONE, Reply, event
from lockstep.frontend.schema import Body, ChatRequest, CompletionRequest, parse

MOST_BODY_BYTES = 4 << 20
BODY_SECONDS = 60
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions.
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(body: object, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status == 429 else None
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class Generated(Response):
    """Sends a generation, and aborts it as soon as the client leaves, even while it is queued."""

    def __init__(self, reply: Reply, pieces: AsyncGenerator[Piece, None]) -> None:
        self._reply = reply
        self._pieces = pieces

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
        async with aclosing(self._pieces) as pieces:
            if not self._reply.parameters.stream:
                whole = self._reply.whole([piece async for piece in pieces])
                await json_response(whole)(scope, receive, send)
                return
            # The headers wait for the first token, so that a refusal can still be a status.
            body = self._reply.events(await anext(pieces))
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            await send({"type": "http.response.body", "body": body, "more_body": True})
            last = b""
            try:
                async for piece in pieces:
                    body = self._reply.events(piece)
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            except ApiError as error:
                last = event(error.body()) + DONE
            await send({"type": "http.response.body", "body": last})


class Api:
    def __init__(self, generator: Generator, model: str) -> None:
        self._generator = generator
        self._engine = generator.engine
        self._model = model
        self._started = int(time.time())

    async def chat(self, request: Request) -> Response:
        body = await self._read(request, ChatRequest)
        prompt = await self._generator.tokenizer.encode_chat([m.plain() for m in body.messages])
        reply = Reply(self._model, True, prompt, body)
        return self._generate(reply, body.max_completion_tokens or body.max_tokens)

    async def completion(self, request: Request) -> Response:
        body = await self._read(request, CompletionRequest)
        prompt = body.single_prompt()
        if isinstance(prompt, str):
            prompt = await self._generator.tokenizer.encode(prompt)
        room = max(self._engine.limits.max_seq_len - len(prompt), 1)
        reply = Reply(self._model, False, prompt, body)
        return self._generate(reply, body.max_tokens or min(COMPLETION_TOKENS, room))

    async def models(self, request: Request) -> Response:
        self._engine.check_available()
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return json_response(self._card())

    async def health(self, request: Request) -> Response:
        self._engine.check_available()
        return Response()

    async def metrics(self, request: Request) -> Response:
        return Response(self._generator.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    def _generate(self, reply: Reply, max_tokens: int | None) -> Response:
        pieces = self._generator.pieces(reply.id, reply.prompt, max_tokens, reply.parameters)
        return Generated(reply, pieces)

    def _card(self) -> dict[str, object]:
        return {
            "id": self._model,
            "object": "model",
            "created": self._started,
            "owned_by": "lockstep",
            "max_model_len": self._engine.limits.max_seq_len,
        }

    def _check_model(self, name: str | None) -> None:
        if name is not None and name != self._model:
            message = f"This server serves `{self._model}`; the model `{name}` does not exist."
            raise ApiError(message, 404, "model_not_found", "model")
        self._engine.check_available()

    async def _read(self, request: Request, kind: type[Body]) -> Body:
        too_large = ApiError(f"The body is over the limit of {MOST_BODY_BYTES} bytes.", 413)
        if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
            raise too_large
        data = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    data += chunk
                    if len(data) > MOST_BODY_BYTES:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise ApiError(f"The body did not arrive within {BODY_SECONDS} s.", 408) from None
        body = parse(bytes(data), kind)
        self._check_model(body.model)
        return body


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.url.path}", error.status_code)
    if not isinstance(error, ApiError):
        error = ApiError("An internal error occurred; the server's log has the details.", 500)
    return json_response(error.body(), error.status)


def build_app(generator: Generator, model: str) -> Starlette:
    api = Api(generator, model)
    return Starlette(
        routes=[
            Route("/v1/chat/completions", api.chat, methods=["POST"]),
            Route("/v1/completions", api.completion, methods=["POST"]),
            Route("/v1/models", api.models),
            Route("/v1/models/{name:path}", api.model),
            Route("/health", api.health),
            Route("/metrics", api.metrics),
        ],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _on_error),
    )
