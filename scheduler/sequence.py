"""A request's state between steps."""

from collections.abc import Callable
from dataclasses import dataclass, field

from scheduler.blocks import block_key
from scheduler.prefill import BlockTable
from scheduler.request import Request
from scheduler.rules import INITIAL_ACCEPTANCE

# Given a sequence's tokens so far, returns drafts without running a model.
Guesser = Callable[[list[int]], list[int]]


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]
    end: int  # The length at which it stops.
    table: BlockTable
    guesser: Guesser | None
    admission: int = 0
    slot: int = -1
    fresh: bool = True
    cached_tokens: int = 0
    remembered: int = 0  # This many leading blocks have been offered to the prefix cache.
    keys: list[bytes] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)
    acceptance: float = INITIAL_ACCEPTANCE

    @property
    def room(self) -> int:
        return self.end - len(self.tokens)

    @property
    def pending(self) -> int:
        """Known tokens whose keys and values are not cached yet."""
        return len(self.tokens) - self.table.length

    @property
    def decoding(self) -> bool:
        return self.pending == 1 and len(self.tokens) > len(self.request.prompt)

    def key(self, index: int, lookahead: int) -> bytes:
        """The prefix cache's name for block `index`, which also depends on `lookahead` tokens."""
        size = self.table.block_size
        for first in range(len(self.keys) * size, (index + 1) * size, size):
            parent = self.keys[-1] if self.keys else b""
            self.keys.append(block_key(parent, self.tokens[first : first + size + lookahead]))
        return self.keys[index]
