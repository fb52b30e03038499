"""A request's state between steps."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

from scheduler.cache.block_pool import block_key, root_key
from scheduler.cache.block_table import BlockTable
from scheduler.loop_detector import Watchdog
from scheduler.reasoning import Stage, Thought, first_thought
from scheduler.request import Request

# Given a sequence's tokens so far, returns drafts without running a model.
Guesser = Callable[[list[int]], list[int]]


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]
    end: int  # The length at which it stops.
    table: BlockTable
    guesser: Guesser | None
    thought: Thought
    watchdog: Watchdog | None = None
    admission: int = 0
    slot: int = -1
    fresh: bool = True
    # It is decoding, and has no thinking, watchdog or recurrent state to be looked after.
    steady: bool = False
    armed: bool = False  # While it is steady, this never goes back.
    source: int = 0  # While fresh, the recurrent state to start from.
    marks: list[int] = field(default_factory=list)  # Lengths at which to take prefix snapshots.
    latest: bytes = b""  # The key of the last one taken in its answer.
    cached_tokens: int = 0
    remembered: int = 0  # This many leading blocks have been offered to the prefix cache.
    keys: list[bytes] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)
    bought: int = sys.maxsize  # Of those, at most this many are verified.
    luck: float = 0.0  # By how much its drafts are likelier than the usual.

    @property
    def room(self) -> int:
        return self.end - len(self.tokens)

    @property
    def pending(self) -> int:
        """Known tokens whose keys and values are not cached yet."""
        return len(self.tokens) - self.table.length

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def decoding(self) -> bool:
        return self.pending == 1 and self.generated > 0

    @property
    def scores_prompt(self) -> bool:
        """If so, every row of the prompt has to be computed, cached or not."""
        return self.request.sampling.prompt_logprobs is not None and not self.generated

    def append(self, token: int) -> int | None:
        """Returns where a loop began, if this token completes one."""
        self.tokens.append(token)
        before = self.thought.stage
        if thinking := self.request.sampling.thinking:
            self.thought = thinking.after(self.thought, token)
        inside = Stage.THINKING in (before, self.thought.stage)
        return self.watchdog.read(self.tokens, inside) if self.watchdog else None

    def cut(self, length: int) -> None:
        """Forget all but the first `length` tokens. The table is left to the caller."""
        del self.tokens[length:]
        del self.keys[(length - 1) // self.table.block_size :]
        if thinking := self.request.sampling.thinking:
            answer = self.tokens[len(self.request.prompt) :]
            self.thought = reduce(thinking.after, answer, first_thought(thinking))

    def key(self, index: int, lookahead: int) -> bytes:
        """The prefix cache's name for block `index`, which also depends on `lookahead` tokens."""
        size = self.table.block_size
        for first in range(len(self.keys) * size, (index + 1) * size, size):
            parent = self.keys[-1] if self.keys else root_key(self.request.cache_salt)
            self.keys.append(block_key(parent, self.tokens[first : first + size + lookahead]))
        return self.keys[index]
