"""Where a sequence stands between the markers that open and close its reasoning."""

import enum
from typing import NamedTuple

import msgspec


class Stage(enum.IntEnum):
    BEFORE = 0
    THINKING = 1
    JUST_OUT = 2  # The next token is the answer's first.
    ANSWERING = 3


class Thought(NamedTuple):
    stage: Stage = Stage.ANSWERING
    length: int = 0  # Tokens between the markers.


class Thinking(msgspec.Struct, frozen=True):
    """A sequence thinks at most once."""

    opener: int
    closer: int
    initial: Stage = Stage.BEFORE  # As the prompt leaves it.
    floor: int = 0
    ceiling: int | None = None
    only_at_once: bool = False  # Under a grammar, any other first token begins the answer.

    def after(self, thought: Thought, token: int) -> Thought:
        if thought.stage is Stage.THINKING:
            if token == self.closer:
                return Thought(Stage.JUST_OUT, thought.length)
            return Thought(Stage.THINKING, thought.length + 1)
        if thought.stage is Stage.BEFORE and token == self.opener:
            return Thought(Stage.THINKING)
        if thought.stage is Stage.BEFORE and not self.only_at_once:
            return thought
        return Thought(Stage.ANSWERING, thought.length)


def first_thought(thinking: Thinking | None) -> Thought:
    return Thought(thinking.initial) if thinking else Thought()
