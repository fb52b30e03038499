"""A request's state between steps."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

from scheduler.cache.block_pool import hash_block, root_hash
from scheduler.cache.block_table import BlockTable
from scheduler.loop_detector import LoopDetector
from scheduler.reasoning import ReasoningStage, ReasoningState, initial_reasoning_state
from scheduler.request import Request

# Given a sequence's tokens so far, returns drafts without running a model.
Proposer = Callable[[list[int]], list[int]]


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    request: Request
    tokens: list[int]
    max_length: int  # The length at which it stops.
    block_table: BlockTable
    proposer: Proposer | None
    reasoning_state: ReasoningState
    loop_detector: LoopDetector | None = None
    admission: int = 0
    slot: int = -1
    starts_slot: bool = True
    # It is decoding, and has no thinking, watchdog or recurrent state to be looked after.
    plain_decode: bool = False
    armed: bool = False  # While it is steady, this never goes back.
    initial_state: int = 0  # While fresh, the recurrent state to start from.
    snapshot_lengths: list[int] = field(
        default_factory=list
    )  # Lengths at which to take prefix snapshots.
    latest_snapshot: bytes = b""  # The key of the last one taken in its answer.
    cached_tokens: int = 0
    num_cached_blocks: int = 0  # This many leading blocks have been offered to the prefix cache.
    block_hashes: list[bytes] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)
    drafts_to_verify: int = sys.maxsize  # Of those, at most this many are verified.
    acceptance_offset: float = 0.0  # By how much its drafts are likelier than the usual.

    @property
    def tokens_left(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def num_uncomputed(self) -> int:
        """Known tokens whose keys and values are not cached yet."""
        return len(self.tokens) - self.block_table.length

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def decoding(self) -> bool:
        return self.num_uncomputed == 1 and self.num_generated > 0

    @property
    def needs_prompt_logprobs(self) -> bool:
        """If so, every row of the prompt has to be computed, cached or not."""
        return self.request.sampling.prompt_logprobs is not None and not self.num_generated

    def append(self, token: int) -> int | None:
        """Returns where a loop began, if this token completes one."""
        self.tokens.append(token)
        before = self.reasoning_state.stage
        if thinking := self.request.sampling.reasoning:
            self.reasoning_state = thinking.advance(self.reasoning_state, token)
        inside = ReasoningStage.THINKING in (before, self.reasoning_state.stage)
        return self.loop_detector.observe(self.tokens, inside) if self.loop_detector else None

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens. The table is left to the caller."""
        del self.tokens[length:]
        del self.block_hashes[(length - 1) // self.block_table.block_size :]
        if thinking := self.request.sampling.reasoning:
            answer = self.tokens[len(self.request.prompt) :]
            self.reasoning_state = reduce(
                thinking.advance, answer, initial_reasoning_state(thinking)
            )

    def block_hash(self, index: int, lookahead: int) -> bytes:
        """The prefix cache's name for block `index`, which also depends on `lookahead` tokens."""
        size = self.block_table.block_size
        for first in range(len(self.block_hashes) * size, (index + 1) * size, size):
            parent = (
                self.block_hashes[-1] if self.block_hashes else root_hash(self.request.cache_salt)
            )
            self.block_hashes.append(
                hash_block(parent, self.tokens[first : first + size + lookahead])
            )
        return self.block_hashes[index]
