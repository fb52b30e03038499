"""Where a sequence stands between the markers that open and close its reasoning."""

import enum
from typing import NamedTuple

import msgspec


class ReasoningStage(enum.IntEnum):
    BEFORE = 0
    THINKING = 1
    JUST_OUT = 2  # The next token is the answer's first.
    ANSWERING = 3


class ReasoningState(NamedTuple):
    stage: ReasoningStage = ReasoningStage.ANSWERING
    length: int = 0  # Tokens between the markers.


class ReasoningParams(msgspec.Struct, frozen=True):
    """A sequence thinks at most once."""

    start_token: int
    end_token: int
    initial_stage: ReasoningStage = ReasoningStage.BEFORE  # As the prompt leaves it.
    min_tokens: int = 0
    max_tokens: int | None = None
    only_as_first_token: bool = False  # Under a grammar, any other first token begins the answer.

    def advance(self, thought: ReasoningState, token: int) -> ReasoningState:
        if thought.stage is ReasoningStage.THINKING:
            if token == self.end_token:
                return ReasoningState(ReasoningStage.JUST_OUT, thought.length)
            return ReasoningState(ReasoningStage.THINKING, thought.length + 1)
        if thought.stage is ReasoningStage.BEFORE and token == self.start_token:
            return ReasoningState(ReasoningStage.THINKING)
        if thought.stage is ReasoningStage.BEFORE and not self.only_as_first_token:
            return thought
        return ReasoningState(ReasoningStage.ANSWERING, thought.length)


def initial_reasoning_state(thinking: ReasoningParams | None) -> ReasoningState:
    return ReasoningState(thinking.initial_stage) if thinking else ReasoningState()
