"""Sends JSON responses, and words and logs errors in the protocol of the route that was asked."""

import msgspec
from starlette.responses import Response
from starlette.types import Scope

from lockstep.frontend.access_log import log_access
from lockstep.frontend.anthropic.errors import error_body
from lockstep.frontend.errors import ApiError
from lockstep.frontend.service import MESSAGES

ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(body: object, status: int = 200) -> Response:
    return Response(
        msgspec.json.encode(body), status, ERROR_HEADERS.get(status), "application/json"
    )


def is_anthropic(scope: Scope) -> bool:
    return str(scope["path"]).startswith(MESSAGES)


def refuse(scope: Scope, error: ApiError) -> Response:
    """The log gets neither the message nor the path, since both can hold a user's text."""
    route = getattr(scope.get("route"), "path", None)
    log_access("request refused", status=error.status, code=error.log_code, route=route)
    return json_response(error_body(error) if is_anthropic(scope) else error.body(), error.status)
