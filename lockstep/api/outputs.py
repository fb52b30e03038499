"""What `LLM.generate` and `LLM.chat` return."""

from typing import Any

import msgspec
import numpy as np


class Logprob(msgspec.Struct):
    logprob: float
    rank: int  # 1 is the likeliest token.
    decoded_token: str


class CompletionOutput(msgspec.Struct):
    """One of a prompt's answers."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length", or "abort" after a pause.
    # For each token, by id: that token first, and then the likeliest ones.
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    stop_reason: str | int | None = None  # The `stop` or the `stop_token_ids` that ended it.
    # [tokens, layers, top_k], for each token of the prompt and the answer but the last.
    routed_experts: np.ndarray | None = None
    receipt: dict[str, Any] | None = None


class RequestOutput(msgspec.Struct):
    """All that one prompt gave."""

    request_id: str
    prompt: str | None  # None if it was given as token ids, or as messages.
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # The first token's is None.
    num_cached_tokens: int = 0
    # These two are those of the weights which gave the last token.
    weight_version: str | None = None
    system_fingerprint: str = ""
