"""What the scheduler keeps about a request between steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

from lockstep.scheduler.cache.block_pool import hash_block, root_hash
from lockstep.scheduler.loop_detector import Boundary, LoopDetector
from lockstep.scheduler.reasoning import ReasoningStage, ReasoningState, initial_reasoning_state
from lockstep.scheduler.request import Request, TokenLogprobs

# Returns drafts without running a model. It is given a sequence's tokens so far, and if a step
# is in flight, the drafts that this verifies.
Proposer = Callable[[list[int], list[int] | None], list[int]]

NO_SLOT = -1
MASKED_REPLAY_ROWS = 64


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    request: Request
    priority: int  # The request's, unless it has waited so long that it was given a better one.
    arrival: int  # Its place in the order of arrival.
    # The prompt, and then the answer so far. Until its admission this is the request's own list,
    # which other choices share.
    tokens: list[int]
    max_length: int
    block_size: int
    proposer: Proposer | None
    reasoning_state: ReasoningState
    loop_detector: LoopDetector | None = None
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # Until the first token.
    replayed: list[tuple[int, int]] = field(default_factory=list)
    # The most rows of a replay's answer in a step, if each may need a mask of its own.
    masked_rows: int = MASKED_REPLAY_ROWS

    admission: int = 0  # 0 until it is first admitted.
    # These hold only while it has a slot. `Slots` has the rest of what a running sequence needs.
    group: int = 0
    slot: int = NO_SLOT
    blocks: list[int] = field(default_factory=list)
    planned: int = 0  # How many of its known tokens were cached, or have been planned as a prompt.
    starts_slot: bool = True  # Whether the ranks have yet to be told that it is there.
    initial_state: int = 0

    # The prefix cache's records.
    cached_tokens: int = 0  # How much of the prompt was a hit.
    num_cached_blocks: int = 0  # How many leading blocks have been offered to the cache.
    block_hashes: list[bytes] = field(default_factory=list)
    snapshot_lengths: list[int] = field(default_factory=list)  # Where to snapshot the prompt.
    latest_snapshot: bytes = b""  # The hash of the last snapshot taken in the answer.

    drafts: list[int] = field(default_factory=list)  # The latest that are known.
    acceptance_offset: float = 0.0  # Its acceptance rate, less that of all sequences.

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.request.sampling.prompt_logprobs is not None and not self.num_generated

    def max_rows(self, start: int) -> int:
        """Return the most rows that a chunk of its prompt may have, if it begins at `start`."""
        params = self.request.sampling
        if params.answer_start and (params.grammar is not None or params.has_token_limits):
            return max(params.answer_start - 1 - start, 0) + self.masked_rows
        return len(self.tokens)

    def append(self, token: int) -> int | None:
        """Add a token to the answer. If it completes a loop, return where the loop began."""
        self.tokens.append(token)
        stage_before = self.reasoning_state.stage
        if reasoning := self.request.sampling.reasoning:
            self.reasoning_state = reasoning.advance(self.reasoning_state, token)
        if self.loop_detector is None:
            return None
        thinking = ReasoningStage.THINKING in (stage_before, self.reasoning_state.stage)
        return self.loop_detector.observe(self.tokens, thinking)

    def replay(self, history: list[int]) -> None:
        """Come to where an earlier run was after these tokens, with the rewinds that it made."""
        self.tokens = list(self.tokens)
        for token in history:
            if (loop_start := self.append(token)) is not None:
                assert self.loop_detector
                if isinstance(
                    to := self.loop_detector.roll_back(self.tokens, loop_start), Boundary
                ):
                    self.truncate(to.position + 1)

    def truncate(self, length: int) -> None:
        """Drop all but the first `length` tokens. The caller must cut its blocks."""
        del self.tokens[length:]
        del self.block_hashes[(length - 1) // self.block_size :]
        if reasoning := self.request.sampling.reasoning:
            answer = self.tokens[len(self.request.prompt) :]
            initial = initial_reasoning_state(reasoning)
            self.reasoning_state = reduce(reasoning.advance, answer, initial)

    def block_hash(self, index: int, lookahead: int) -> bytes:
        """Return the hash of all tokens up to the end of a block, and of `lookahead` more."""
        size, hashes = self.block_size, self.block_hashes
        for first in range(len(hashes) * size, (index + 1) * size, size):
            parent = hashes[-1] if hashes else root_hash(self.request.cache_salt)
            hashes.append(hash_block(parent, self.tokens[first : first + size + lookahead]))
        return hashes[index]
