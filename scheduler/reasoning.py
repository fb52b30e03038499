"""Tracks where a sequence is relative to the tokens that start and end its reasoning."""

import enum
from typing import NamedTuple

import msgspec


class ReasoningStage(enum.IntEnum):
    BEFORE = 0
    THINKING = 1
    JUST_OUT = 2  # The next token is the first of the answer.
    ANSWERING = 3


class ReasoningState(NamedTuple):
    stage: ReasoningStage = ReasoningStage.ANSWERING
    length: int = 0  # How many tokens there are between the start and end tokens.
    after_lead: bool = False  # The only token so far is `ReasoningParams.lead_token`.


class ReasoningParams(msgspec.Struct, frozen=True):
    """How one request may reason. A sequence reasons at most once."""

    start_token: int
    end_token: int
    initial_stage: ReasoningStage = ReasoningStage.BEFORE  # Where the prompt leaves it.
    min_tokens: int = 0
    max_tokens: int | None = None
    # Set under a grammar, where any first token but `start_token` begins the answer.
    only_as_first_token: bool = False
    # White space that the model writes before `start_token`. It is no part of the answer.
    lead_token: int | None = None

    def allowed_lead(self, state: ReasoningState) -> int | None:
        """Return `lead_token` where it may come without beginning the answer, or else None."""
        is_first = state.stage is ReasoningStage.BEFORE and not state.after_lead
        return self.lead_token if is_first and self.only_as_first_token else None

    def advance(self, state: ReasoningState, token: int) -> ReasoningState:
        """Return the state after one more token."""
        if state.stage is ReasoningStage.THINKING:
            if token == self.end_token:
                return ReasoningState(ReasoningStage.JUST_OUT, state.length)
            return ReasoningState(ReasoningStage.THINKING, state.length + 1)
        if state.stage is ReasoningStage.BEFORE and token == self.start_token:
            return ReasoningState(ReasoningStage.THINKING)
        if state.stage is ReasoningStage.BEFORE and not self.only_as_first_token:
            return state
        if token == self.allowed_lead(state):
            return ReasoningState(ReasoningStage.BEFORE, after_lead=True)
        return ReasoningState(ReasoningStage.ANSWERING, state.length)


def initial_reasoning_state(reasoning: ReasoningParams | None) -> ReasoningState:
    return ReasoningState(reasoning.initial_stage) if reasoning else ReasoningState()
