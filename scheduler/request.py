"""What is asked of the scheduler, and what it gives back."""

import enum

import msgspec


class Sampling(msgspec.Struct, frozen=True):
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


class Request(msgspec.Struct, frozen=True, tag=True):
    id: str
    prompt: list[int]
    max_tokens: int | None = None  # None runs to the end of the context.
    stop_tokens: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()


class Code(enum.StrEnum):
    """Why a request failed. Clients see these values."""

    INVALID_PROMPT = "invalid_prompt"
    CONTEXT_LENGTH = "context_length_exceeded"
    QUEUE_FULL = "queue_full"
    UNAVAILABLE = "unavailable"
    VERDICT_MISMATCH = "verdict_mismatch"
    NOT_FINITE = "not_finite"
    COMMIT_FAILED = "commit_failed"


class Failure(msgspec.Struct, frozen=True):
    code: Code
    message: str


class Output(msgspec.Struct, frozen=True, array_like=True):
    """A request's news from one step. One with `finish` or `failure` is its last."""

    request: str
    tokens: list[int] = []
    cached_tokens: int = 0
    finish: str | None = None
    failure: Failure | None = None


def refusal(request: Request, vocab_size: int, max_seq_len: int) -> Failure | None:
    """Why this request can never run, if it cannot."""
    length = len(request.prompt)
    if length == 0:
        return Failure(Code.INVALID_PROMPT, "The prompt is empty.")
    wanted = request.max_tokens or 1
    if length + wanted > max_seq_len:
        return Failure(
            Code.CONTEXT_LENGTH,
            f"The prompt's {length} tokens and {wanted} more for the answer exceed the maximum "
            f"context length of {max_seq_len}. Shorten the prompt or lower max_tokens.",
        )
    for token in (min(request.prompt), max(request.prompt)):
        if not 0 <= token < vocab_size:
            return Failure(
                Code.INVALID_PROMPT,
                f"Token id {token} is outside the vocabulary (0 to {vocab_size - 1}).",
            )
    return None
