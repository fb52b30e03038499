"""What is asked of the scheduler, and what it gives back."""

import enum
from array import array

import msgspec

from scheduler.reasoning import ReasoningParams


class SamplingParams(msgspec.Struct, frozen=True):
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    # How many alternatives to report beside each token; None reports nothing.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: str | None = None
    reasoning: ReasoningParams | None = None


class Request(msgspec.Struct, frozen=True):
    id: str
    prompt: list[int]
    max_tokens: int | None = None  # None runs to the end of the context.
    stop_tokens: frozenset[int] = frozenset()
    sampling: SamplingParams = msgspec.field(default_factory=SamplingParams)
    cache_salt: str = ""
    streamed: bool = False  # If so, a token that has been given out cannot be taken back.


class ErrorCode(enum.StrEnum):
    """Why a request failed. Clients see these values."""

    INVALID_PROMPT = "invalid_prompt"
    CONTEXT_LENGTH = "context_length_exceeded"
    INVALID_GRAMMAR = "invalid_grammar"
    CLIENT_TOO_SLOW = "client_too_slow"
    QUEUE_FULL = "queue_full"
    UNAVAILABLE = "unavailable"
    VERDICT_MISMATCH = "verdict_mismatch"
    NOT_FINITE = "not_finite"
    COMMIT_FAILED = "commit_failed"


class Failure(msgspec.Struct, frozen=True):
    code: ErrorCode
    message: str


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True):
    logprob: float
    rank: int
    # The likeliest tokens, as int32 and float32: a long prompt's lists would take far more room.
    ids: bytes
    logprobs: bytes

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(zip(array("i", self.ids), array("f", self.logprobs), strict=True))


class RequestOutput(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A request's news from one step. One with `finish` or `failure` is its last."""

    request_id: str
    tokens: list[int] = []
    cached_tokens: int = 0
    finish_reason: str | None = None
    failure: Failure | None = None
    logprobs: list[TokenLogprobs] = []  # One for each token; there may be more, from past a stop.
    # With the first token: one for each of the prompt's but its first.
    prompt_logprobs: list[TokenLogprobs] = []
    rewound_to: int | None = None  # Of all the answer so far, only this many tokens stand.


def validate_request(request: Request, vocab_size: int, max_seq_len: int) -> Failure | None:
    """Why this request can never run, if it cannot."""
    length = len(request.prompt)
    if length == 0:
        return Failure(ErrorCode.INVALID_PROMPT, "The prompt is empty.")
    wanted = request.max_tokens or 1
    if length + wanted > max_seq_len:
        return Failure(
            ErrorCode.CONTEXT_LENGTH,
            f"The prompt's {length} tokens and {wanted} more for the answer exceed the maximum "
            f"context length of {max_seq_len}. Shorten the prompt or lower max_tokens.",
        )
    named = (*request.sampling.logit_bias, *request.stop_tokens)
    for token in (min(request.prompt), max(request.prompt), *named):
        if not 0 <= token < vocab_size:
            return Failure(
                ErrorCode.INVALID_PROMPT,
                f"Token id {token} is outside the vocabulary (0 to {vocab_size - 1}).",
            )
    return None
