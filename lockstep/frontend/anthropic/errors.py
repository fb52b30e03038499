"""Errors in Anthropic's format."""

from lockstep.frontend.errors import ApiError
from lockstep.frontend.protocol.options import Json
from lockstep.scheduler.request import ErrorCode

# On this code, Anthropic's client sends the whole conversation again.
THREAD_NOT_FOUND = "thread_not_found"
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    message = str(error)
    if error.code == ErrorCode.CONTEXT_LENGTH:
        message = f"prompt is too long: {message}"  # On these words, agents shorten their history.
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": message} | details}
