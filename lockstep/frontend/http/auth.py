"""The authentication middleware, through which every HTTP request passes first."""

import re
import uuid

import structlog
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep.config import FrontendConfig, Keys
from lockstep.frontend.access_log import IS_QUIET
from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.refusals import is_anthropic, refuse
from lockstep.frontend.tenants import Tenant, Tenants

PUBLIC_ROUTES = ("/health", "/metrics")
# A client's id is used only if it matches this. Other characters could have a meaning to whatever
# reads the log or the response's headers.
REQUEST_ID = re.compile(r"[A-Za-z0-9._:/+=-]{1,128}")


class AuthMiddleware:
    """Finds a request's tenant, and gives the request an id for the log and the response."""

    def __init__(self, app: ASGIApp, keys: Keys, config: FrontendConfig) -> None:
        self._app = app
        self._tenants = Tenants(keys)
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if REQUEST_ID.fullmatch(given) else uuid.uuid4().hex

        id_headers = [b"x-request-id", *([b"request-id"] if is_anthropic(scope) else [])]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = [(name, request_id.encode()) for name in id_headers]
                message["headers"] = [*message["headers"], *added]
            await send(message)

        IS_QUIET.set(scope["path"] in self._config.disable_access_log_for_endpoints)
        with structlog.contextvars.bound_contextvars(request_id=request_id):
            app, labels = self._app, {}
            try:
                if scope["path"] not in PUBLIC_ROUTES:
                    scope["user"] = tenant = self._tenant(headers)
                    labels = {"tenant": tenant.label}
            except ApiError as error:
                app = refuse(scope, error)
            with structlog.contextvars.bound_contextvars(**labels):
                await app(scope, receive, send_with_id)

    def _tenant(self, headers: Headers) -> Tenant:
        """OpenAI's clients send the key as a bearer token, and Anthropic's as `x-api-key`."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if tenant := self._tenants.find(key.strip().encode("latin-1")):
                return tenant
        if self._tenants.keyless is None:
            raise ApiError("The API key is missing or wrong.", 401, "invalid_api_key")
        # Any web page can make a browser send a request here, even if it cannot read the reply.
        origin = headers.get("origin")
        if origin is not None and {origin, "*"}.isdisjoint(self._config.allowed_origins):
            message = "This request comes from a web page that is not in --allowed-origins."
            raise ApiError(message, 403, "origin_not_allowed")
        return self._tenants.keyless
