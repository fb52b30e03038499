"""How `LLM` chooses tokens, and where an answer ends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """The fields and their defaults are vLLM's. They mean what they do in the HTTP API."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = 16  # None runs to the end of the context.
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    # One of the keys json, json_object, regex, choice and grammar, with its value.
    structured_outputs: dict[str, Any] | None = None
    receipt: bool = False  # Lockstep's own.


def request_fields(params: SamplingParams) -> dict[str, Any]:
    values = {field.name: getattr(params, field.name) for field in fields(SamplingParams)}
    for name, value in values.items():
        _check_finite(name, value)
    return values


def _check_finite(name: str, value: Any) -> None:
    """JSON has no such numbers, so on their way they would turn into absent values."""
    is_number = hasattr(value, "__float__") and not getattr(value, "ndim", 0)
    if isinstance(value, Mapping):
        for item in value.values():
            _check_finite(name, item)
    elif is_number and not abs(value) < math.inf:
        raise ValueError(f"`{name}` must be finite, not {value}.")
