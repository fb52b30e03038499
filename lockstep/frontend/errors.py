"""Errors for clients."""

from lockstep.scheduler.request import ErrorCode, Failure

HTTP_STATUSES = {
    ErrorCode.INVALID_PROMPT: 400,
    ErrorCode.CONTEXT_LENGTH: 400,
    ErrorCode.INVALID_GRAMMAR: 400,
    ErrorCode.CLIENT_TOO_SLOW: 408,
    ErrorCode.QUEUE_FULL: 429,
    ErrorCode.UNAVAILABLE: 503,
}
UNCODED = {
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    409: "conflict",
    413: "request_too_large",
    500: "internal_error",
}
# Messages are cut to this length, because they may quote what the client sent.
MAX_MESSAGE_LENGTH = 500


class ApiError(Exception):
    """An error for a client, with its HTTP status and the `code` and `param` of its body."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message[:MAX_MESSAGE_LENGTH])
        self.status = status
        self.code = code
        self.param = param and param[:MAX_MESSAGE_LENGTH]

    @classmethod
    def from_failure(cls, failure: Failure) -> "ApiError":
        """Return the error for a failure such as the ranks report."""
        return cls(failure.message, HTTP_STATUSES.get(failure.code, 500), failure.code.value)

    @property
    def log_code(self) -> str:
        """The error's code, or if it has none, a word for its status."""
        return self.code or UNCODED.get(self.status, "invalid_request")

    def without_traceback(self) -> "ApiError":
        """Return a copy that keeps no frame alive, and so no parsed request either."""
        return ApiError(str(self), self.status, self.code, self.param)

    def body(self) -> dict[str, object]:
        """Return the JSON body of the error response, in OpenAI's format."""
        if self.status == 429:
            kind = "rate_limit_error"
        elif self.status >= 500:
            kind = "server_error"
        else:
            kind = "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }
