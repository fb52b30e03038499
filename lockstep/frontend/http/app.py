"""The HTTP routes."""

import asyncio
import time
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.auth import AuthMiddleware
from lockstep.frontend.http.body import check_size, parse_json_object
from lockstep.frontend.http.streaming import GenerationResponse, json_response
from lockstep.frontend.openai.schema import DetokenizeRequest, TokenizeRequest
from lockstep.frontend.service import CHAT, COMPLETIONS, Service
from lockstep.frontend.text.chat_template import chat_prompt
from ranks.startup.expert_profile import FORMAT, ExpertProfile

BODY_TIMEOUT_SECONDS = 60


class Api:
    """The handlers of the routes."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._engine = service.engine
        self._tokenizer = service.model.tokenizer
        self._start_time = int(time.time())

    async def generate(self, request: Request) -> Response:
        generation = await self._service.prepare(request.scope["path"], await _read_body(request))
        return GenerationResponse(self._service, generation)

    async def tokenize(self, request: Request) -> Response:
        body = self._service.parse(await _read_body(request), TokenizeRequest)
        if (body.prompt is None) == (body.messages is None):
            raise ApiError("Give either `prompt` or `messages`.")
        if body.prompt is None:
            tokens = await chat_prompt(body, self._service.model)
        else:
            tokens = await self._tokenizer.encode(body.prompt, body.add_special_tokens)
        token_strings = self._tokenizer.token_strings(tokens) if body.return_token_strs else None
        return json_response(
            {
                "count": len(tokens),
                "max_model_len": self._engine.limits.max_seq_len,
                "tokens": tokens,
                "token_strs": token_strings,
            }
        )

    async def detokenize(self, request: Request) -> Response:
        tokens = self._service.parse(await _read_body(request), DetokenizeRequest).tokens
        limits = self._engine.limits
        if len(tokens) > limits.max_seq_len:
            raise ApiError(f"{len(tokens)} tokens exceed the context of {limits.max_seq_len}.")
        if max(tokens, default=0) >= limits.vocab_size:
            raise ApiError(f"Token id {max(tokens)} is outside the vocabulary.", param="tokens")
        return json_response({"prompt": self._tokenizer.decode(tokens, keep_special=True)})

    async def models(self, request: Request) -> Response:
        self._engine.check_available()
        cards = [self._model_card(name) for name in self._service.model.names]
        return json_response({"object": "list", "data": cards})

    async def model(self, request: Request) -> Response:
        self._service.check_model(request.path_params["name"])
        return json_response(self._model_card(request.path_params["name"]))

    async def health(self, request: Request) -> Response:
        self._engine.check_available()
        return Response()

    async def metrics(self, request: Request) -> Response:
        text = await self._service.metrics.render()
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def expert_profile(self, request: Request) -> Response:
        if not self._engine.expert_load.by_expert:
            self._engine.check_available()
            raise ApiError("No request has been run yet, so there is no load to save.", 409)
        return json_response(ExpertProfile(FORMAT, self._engine.expert_load.by_expert))

    def _model_card(self, name: str) -> dict[str, object]:
        return {
            "id": name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "lockstep",
            "max_model_len": self._engine.limits.max_seq_len,
        }


async def _read_body(request: Request) -> dict[str, Any]:
    """Return the request's JSON object, within the limits on its size and time."""
    check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                data += chunk
                check_size(len(data))
    except (TimeoutError, ClientDisconnect):
        raise ApiError(f"The body did not arrive within {BODY_TIMEOUT_SECONDS} s.", 408) from None
    return parse_json_object(bytes(data))


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.url.path}", error.status_code)
    if not isinstance(error, ApiError):
        error = ApiError("An internal error occurred; the server's log has the details.", 500)
    return json_response(error.body(), error.status)


def build_app(service: Service, api_keys: list[str]) -> ASGIApp:
    """Return the ASGI application. Without `api_keys` it requires no key."""
    api = Api(service)
    routes = [
        Route(CHAT, api.generate, methods=["POST"]),
        Route(COMPLETIONS, api.generate, methods=["POST"]),
        Route("/tokenize", api.tokenize, methods=["POST"]),
        Route("/detokenize", api.detokenize, methods=["POST"]),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/health", api.health),
        Route("/metrics", api.metrics),
        Route("/expert-profile", api.expert_profile),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _on_error)
    return AuthMiddleware(Starlette(routes=routes, exception_handlers=handlers), api_keys)
