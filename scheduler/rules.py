"""Decisions about one sequence: whether it is armed, and when it stops."""

import sys

from lockstep.scheduler.reasoning import ReasoningStage
from lockstep.scheduler.request import SamplingParams


def is_armed(
    sampling: SamplingParams,
    num_generated: int = sys.maxsize,
    stage: ReasoningStage = ReasoningStage.ANSWERING,
    has_bans: bool = False,
) -> bool:
    """Return whether the next token must be the argmax, so that it needs no sampler.

    A required tool call is enforced by a grammar, so it needs no condition of its own. A sequence
    whose reasoning budget is spent still counts as thinking, since its end token is forced.
    `bad_words` and `allowed_token_ids` are masks, as a grammar is. Digests need whole rows of
    logits, as log-probabilities do.
    `has_bans` says that the loop detector has banned a token at this position or a later one.
    With the defaults, this says whether the sequence will ever be armed for good.
    """
    return (
        sampling.temperature == 0
        and sampling.grammar is None
        and not sampling.has_token_limits
        and sampling.logprobs is None
        and not sampling.digests
        and not (sampling.prompt_logprobs is not None and num_generated == 0)
        and not sampling.has_penalties
        and not any(sampling.logit_bias.values())
        and num_generated >= sampling.min_tokens
        and stage not in (ReasoningStage.THINKING, ReasoningStage.JUST_OUT)
        and not has_bans
    )


def may_start_reasoning(sampling: SamplingParams, stage: ReasoningStage) -> bool:
    return sampling.reasoning is not None and stage is ReasoningStage.BEFORE


def armed_drafts(drafts: list[int], sampling: SamplingParams, stage: ReasoningStage) -> list[int]:
    """Cut the drafts before one that would start reasoning, whose row would not be armed."""
    reasoning = sampling.reasoning
    if reasoning and stage is ReasoningStage.BEFORE and reasoning.start_token in drafts:
        return drafts[: drafts.index(reasoning.start_token)]
    return drafts


def apply_stops(
    tokens: list[int], stop_tokens: frozenset[int], tokens_left: int
) -> tuple[list[int], str | None]:
    """Cut a step's tokens at the earliest stop. Returns those to keep, and the finish reason."""
    if len(tokens) < tokens_left and stop_tokens.isdisjoint(tokens):
        return tokens, None
    for count, token in enumerate(tokens, 1):
        if token in stop_tokens:
            return tokens[:count], "stop"
        if count == tokens_left:
            return tokens[:count], "length"
    return tokens, None
