"""Decisions about one sequence: whether it is armed, and when it stops."""

from scheduler.reasoning import Stage
from scheduler.request import Sampling


def is_armed(sampling: Sampling, generated: int, stage: Stage, barred: bool = False) -> bool:
    """True only when the host's pick must be the argmax, so each rank can take it by itself.

    A tool call that is required is held to by a grammar. A spent thinking budget is still thinking.
    """
    return (
        sampling.temperature == 0
        and sampling.grammar is None
        and sampling.logprobs is None
        and not (sampling.prompt_logprobs is not None and generated == 0)
        and sampling.presence_penalty == sampling.frequency_penalty == 0
        and sampling.repetition_penalty == 1
        and not any(sampling.logit_bias.values())
        and generated >= sampling.min_tokens
        and stage not in (Stage.THINKING, Stage.JUST_OUT)
        and not barred
    )


def armed_drafts(drafts: list[int], sampling: Sampling, stage: Stage) -> list[int]:
    """Arming must hold for every row, and the row of a draft that opens thinking is not armed."""
    if sampling.thinking and stage is Stage.BEFORE and sampling.thinking.opener in drafts:
        return drafts[: drafts.index(sampling.thinking.opener)]
    return drafts


def apply_stops(
    tokens: list[int], stop_tokens: frozenset[int], room: int
) -> tuple[list[int], str | None]:
    """The tokens to keep of those a step produced, and the finish reason. The earliest wins."""
    if len(tokens) < room and stop_tokens.isdisjoint(tokens):
        return tokens, None
    for count, token in enumerate(tokens, 1):
        if token in stop_tokens:
            return tokens[:count], "stop"
        if count == room:
            return tokens[:count], "length"
    return tokens, None
