"""Errors in OpenAI's form."""

from scheduler.request import ErrorCode, Failure

STATUSES = {
    ErrorCode.INVALID_PROMPT: 400,
    ErrorCode.CONTEXT_LENGTH: 400,
    ErrorCode.INVALID_GRAMMAR: 400,
    ErrorCode.CLIENT_TOO_SLOW: 408,
    ErrorCode.QUEUE_FULL: 429,
    ErrorCode.UNAVAILABLE: 503,
}
LONGEST_MESSAGE = 500  # A message may quote what the client sent.


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message[:LONGEST_MESSAGE])
        self.status = status
        self.code = code
        self.param = param and param[:LONGEST_MESSAGE]

    @classmethod
    def of(cls, failure: Failure) -> "ApiError":
        return cls(failure.message, STATUSES.get(failure.code, 500), failure.code.value)

    def body(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }
