"""The authentication middleware, through which every HTTP request passes first."""

import hashlib
import hmac
import re
import uuid

import structlog
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.streaming import json_response

PUBLIC_ROUTES = ("/health", "/metrics")
# A client's id is used only if it matches this. Other characters could have a meaning to whatever
# reads the log or the response's headers.
REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


class AuthMiddleware:
    """Checks the API key, and gives each request an id for the log and the response headers."""

    def __init__(self, app: ASGIApp, api_keys: list[str]) -> None:
        self._app = app
        # Digests all have the same length, so the time of a comparison reveals no key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        request_id = given if REQUEST_ID.fullmatch(given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        app = self._app
        if scope["path"] not in PUBLIC_ROUTES and not self._is_authorized(
            headers.get("authorization", "")
        ):
            error = ApiError("The API key is missing or wrong.", 401, "invalid_api_key")
            app = json_response(error.body(), error.status)
        with structlog.contextvars.bound_contextvars(request_id=request_id):
            await app(scope, receive, send_with_id)

    def _is_authorized(self, authorization: str) -> bool:
        scheme, _, key = authorization.partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        matches = sum(hmac.compare_digest(digest, known) for known in self._digests)
        return not self._digests or (scheme.lower() == "bearer" and matches > 0)
