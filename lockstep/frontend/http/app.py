"""The HTTP routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from lockstep.config import Keys
from lockstep.frontend.anthropic.schema import MessagesRequest
from lockstep.frontend.errors import ApiError
from lockstep.frontend.http import tokens
from lockstep.frontend.http.auth import AuthMiddleware
from lockstep.frontend.http.body import BodyBuffer
from lockstep.frontend.http.refusals import json_response, refuse
from lockstep.frontend.http.streaming import GenerationResponse, while_connected
from lockstep.frontend.openai.schema import DetokenizeRequest, TokenizeRequest
from lockstep.frontend.protocol.options import Json
from lockstep.frontend.protocol.parameters import Body
from lockstep.frontend.service import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOKEN_IDS, Service
from lockstep.ranks.startup.expert_profile import FORMAT, ExpertProfile
from lockstep.scheduler.request import ErrorCode

FAIRNESS_HEADER, MAX_FAIRNESS_ID = "x-gateway-inference-fairness-id", 256

Handler = Callable[[Request], Awaitable[Response]]


class Api:
    """The handlers of the routes."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._engine = service.engine
        self._bodies = BodyBuffer()
        self._start_time = int(time.time())

    async def generate(self, request: Request) -> Response:
        fairness_id = _fairness_id(request)
        async with self._bodies.receive(request) as data:
            route = request.scope["path"]
            preparing = self._service.prepare(route, data, request.user, fairness_id)
            reply = await while_connected(request.receive, preparing)
        return GenerationResponse(self._service, reply)

    async def verify(self, request: Request) -> Response:
        async with self._bodies.receive(request) as data:
            verifying = self._service.verify(data, request.user, _fairness_id(request))
            return json_response(await while_connected(request.receive, verifying))

    async def control(self, request: Request) -> Response:
        _require_admin(request)
        lists = {name: request.query_params.getlist(name) for name in request.query_params}
        query = {name: values if values[1:] else values[0] for name, values in lists.items()}
        route = self._service.controls[request.scope["path"]]
        async with self._bodies.receive(request) as data:
            return json_response(await self._service.control(route, data, query))

    def answering(self, body_type: type[Body], answer: Callable[[Service, Body], Json]) -> Handler:
        """Return the handler of a route that needs no ranks."""

        async def handle(request: Request) -> Response:
            async with self._bodies.receive(request) as data:
                reading = self._service.read(data, body_type, partial(answer, self._service))
                return json_response(await while_connected(request.receive, reading))

        return handle

    async def stored_response(self, request: Request) -> Response:
        store, response_id = self._service.store.of(request.user), request.path_params["id"]
        if (stored := store.get(response_id)) is None:
            raise ApiError(f"The response `{response_id}` is not stored here.", 404)
        if request.method != "DELETE":
            return json_response(msgspec.Raw(stored.response))
        store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def models(self, request: Request) -> Response:
        self._engine.state.check_available()
        cards = [self._model_card(name) for name in self._service.model.names]
        return json_response({"object": "list", "data": cards})

    async def model(self, request: Request) -> Response:
        self._service.check_model(request.path_params["name"])
        return json_response(self._model_card(request.path_params["name"]))

    async def health(self, request: Request) -> Response:
        self._engine.state.check_available()
        if not self._engine.state.is_ready:
            raise ApiError("The ranks are restarting.", 503, ErrorCode.UNAVAILABLE.value)
        return Response()

    async def metrics(self, request: Request) -> Response:
        text = await self._service.metrics.render()
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def expert_profile(self, request: Request) -> Response:
        _require_admin(request)
        if not self._engine.expert_load.by_expert:
            self._engine.state.check_available()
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


def _fairness_id(request: Request) -> str:
    fairness_id = request.headers.get(FAIRNESS_HEADER, "")
    if len(fairness_id) > MAX_FAIRNESS_ID:
        raise ApiError(f"The header {FAIRNESS_HEADER} is over {MAX_FAIRNESS_ID} characters.")
    return fairness_id


def _require_admin(request: Request) -> None:
    if not request.user.is_admin:
        raise ApiError("This route needs the server's --admin-key.", 403, "admin_key_required")


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        error = ApiError("The client has left.", 408)
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.url.path}", error.status_code)
    if not isinstance(error, ApiError):
        error = ApiError("An internal error occurred; the server's log has the details.", 500)
    return refuse(request.scope, error)


def build_app(service: Service, keys: Keys) -> ASGIApp:
    """Return the ASGI application."""
    api, config = Api(service), service.config
    posts = dict.fromkeys((CHAT, COMPLETIONS, RESPONSES, MESSAGES, TOKEN_IDS), api.generate) | {
        f"{MESSAGES}/count_tokens": api.answering(MessagesRequest, tokens.count_tokens),
        "/v1/verify": api.verify,
        "/tokenize": api.answering(TokenizeRequest, tokens.tokenize),
        "/detokenize": api.answering(DetokenizeRequest, tokens.detokenize),
    }
    routes = [
        *(Route(path, handler, methods=["POST"]) for path, handler in posts.items()),
        *(Route(path, api.control, methods=[to.method]) for path, to in service.controls.items()),
        Route(RESPONSES + "/{id}", api.stored_response, methods=["GET", "DELETE"]),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/health", api.health),
        Route("/metrics", api.metrics),
        Route("/expert-profile", api.expert_profile),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _on_error)
    routed = Starlette(routes=routes, exception_handlers=handlers)
    app = AuthMiddleware(routed, keys, config)
    if not config.allowed_origins:
        return app
    # This comes before the key is checked, because a browser sends none in its preflight request.
    return CORSMiddleware(
        app,
        allow_origins=config.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )
