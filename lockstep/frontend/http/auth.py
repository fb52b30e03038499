"""The authentication middleware, through which every HTTP request passes first."""

import hashlib
import hmac
import re
import uuid

import structlog
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep.frontend.access_log import IS_QUIET
from lockstep.frontend.errors import ApiError
from lockstep.frontend.http.refusals import is_anthropic, refuse

PUBLIC_ROUTES = ("/health", "/metrics")
# A client's id is used only if it matches this. Other characters could have a meaning to whatever
# reads the log or the response's headers.
REQUEST_ID = re.compile(r"[A-Za-z0-9._:/+=-]{1,128}")


class AuthMiddleware:
    """Checks the API key, and gives each request an id for the log and the response headers."""

    def __init__(self, app: ASGIApp, api_keys: list[str], quiet_paths: list[str]) -> None:
        """Requests to `quiet_paths` are left out of the access log."""
        self._app = app
        self._quiet_paths = quiet_paths
        # Digests all have the same length, so the time of a comparison reveals no key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in api_keys]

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

        IS_QUIET.set(scope["path"] in self._quiet_paths)
        with structlog.contextvars.bound_contextvars(request_id=request_id):
            app = self._app
            if scope["path"] not in PUBLIC_ROUTES and not self._is_authorized(headers):
                error = ApiError("The API key is missing or wrong.", 401, "invalid_api_key")
                app = refuse(scope, error)
            await app(scope, receive, send_with_id)

    def _is_authorized(self, headers: Headers) -> bool:
        """OpenAI's clients send the key as a bearer token, and Anthropic's as `x-api-key`."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        digests = [hashlib.sha256(key.strip().encode("latin-1")).digest() for key in keys]
        matches = sum(hmac.compare_digest(new, known) for new in digests for known in self._digests)
        return not self._digests or matches > 0
