"""Decisions about one sequence: whether it is armed, and when it stops."""

from scheduler.reasoning import ReasoningStage
from scheduler.request import SamplingParams


def is_armed(
    sampling: SamplingParams, generated: int, stage: ReasoningStage, barred: bool = False
) -> bool:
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
        and stage not in (ReasoningStage.THINKING, ReasoningStage.JUST_OUT)
        and not barred
    )


def armed_drafts(drafts: list[int], sampling: SamplingParams, stage: ReasoningStage) -> list[int]:
    """Arming must hold for every row, and the row of a draft that opens thinking is not armed."""
    if (
        sampling.reasoning
        and stage is ReasoningStage.BEFORE
        and sampling.reasoning.start_token in drafts
    ):
        return drafts[: drafts.index(sampling.reasoning.start_token)]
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
