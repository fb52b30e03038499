"""Finds an answer that repeats itself, and where to rewind it to: `--content-loop-watchdog`.

The detector reads one token at a time and decides from tokens alone. So drafts, other requests and
preemption cannot change what it does.
"""

import enum
from collections import defaultdict, deque
from dataclasses import dataclass

from lockstep.scheduler.step_plan import SnapshotWrite

PERIODS = range(2, 65)
REPEATS = 3
MAX_ROLLBACKS = 2


class LoopOutcome(enum.StrEnum):
    """What was done about a loop. All but the first end the answer. Metrics show these values."""

    REWOUND = "rewound"
    STREAMED = "streamed"
    TOO_MANY = "too_many_rollbacks"
    NO_SNAPSHOT = "no_snapshot"


@dataclass(slots=True)
class Boundary:
    """A sentence-end token that the answer can be rewound to.

    The recurrent state is saved before this token's row, so running that row again gives the
    logits for the token after it.
    """

    position: int
    answer_length: int
    ring_index: int  # Where in the slot's ring its state goes.
    saved: bool = False


def loop_period(tokens: list[int], answer_length: int) -> int | None:
    """Return the shortest period that the last `answer_length` tokens end in three repeats of."""
    for period in PERIODS[: max(answer_length // REPEATS - 1, 0)]:
        if tokens[-1] == tokens[-1 - period] and (
            tokens[-REPEATS * period : -period] == tokens[(1 - REPEATS) * period :]
        ):
            return period
    return None


class LoopDetector:
    """Watches one sequence."""

    def __init__(
        self, sentence_end_tokens: frozenset[int], ring_depth: int | None, streamed: bool
    ) -> None:
        """`ring_depth` is None for a model without recurrent state, which can rewind anywhere."""
        self.banned: dict[int, list[int]] = defaultdict(list)  # Tokens, by position.
        self._sentence_end_tokens = sentence_end_tokens
        self._ring_depth = ring_depth
        self._streamed = streamed
        self._boundaries: deque[Boundary] = deque(maxlen=ring_depth)
        self._answer_length = 0  # Counted from the end of the prompt or of the reasoning.
        self._rollbacks = 0

    def observe(self, tokens: list[int], thinking: bool) -> int | None:
        """Take in the last token. If it completes a loop, return where that loop began."""
        self._answer_length = 0 if thinking else self._answer_length + 1
        if period := loop_period(tokens, self._answer_length):
            return len(tokens) - REPEATS * period
        if not thinking and tokens[-1] in self._sentence_end_tokens:
            previous = self._boundaries[-1].ring_index if self._boundaries else -1
            ring_index = (previous + 1) % (self._ring_depth or 1)
            self._boundaries.append(Boundary(len(tokens) - 1, self._answer_length, ring_index))
        return None

    def roll_back(self, tokens: list[int], loop_start: int) -> Boundary | LoopOutcome:
        """Return the last boundary before the loop, or the reason why the answer must end."""
        if self._streamed:
            return LoopOutcome.STREAMED
        if self._rollbacks == MAX_ROLLBACKS:
            return LoopOutcome.TOO_MANY
        while self._boundaries and self._boundaries[-1].position >= loop_start:
            self._boundaries.pop()
        if not self._boundaries:
            return LoopOutcome.NO_SNAPSHOT
        boundary = self._boundaries[-1]
        self._rollbacks += 1
        self._answer_length = boundary.answer_length
        # The loop's first token is banned at every position up to the loop. Otherwise a greedy
        # answer would repeat the same tokens and enter the loop again.
        for position in range(boundary.position + 1, loop_start + 1):
            self.banned[position].append(tokens[loop_start])
        return boundary

    def bans_from(self, position: int) -> bool:
        """Return whether a token is banned at this position or a later one."""
        return bool(self.banned) and position <= max(self.banned)

    def allowed_drafts(self, drafts: list[int]) -> list[int]:
        """Cut the drafts before a sentence end, since state is saved only before a known token."""
        ends = (index for index, draft in enumerate(drafts) if draft in self._sentence_end_tokens)
        return drafts[: next(ends, None)] if self._ring_depth else drafts

    def snapshot_writes(self, start: int, end: int, first_in_ring: int) -> list[SnapshotWrite]:
        """List the states to save for the boundaries among the known rows from `start` to `end`."""
        writes = []
        for boundary in self._boundaries:
            if start <= boundary.position < end and not boundary.saved:
                boundary.saved = True
                writes.append(SnapshotWrite(boundary.position, first_in_ring + boundary.ring_index))
        return writes

    def forget_saved_states(self) -> None:
        """Note that the sequence has lost its slot, and with it the slot's ring."""
        for boundary in self._boundaries:
            boundary.saved = False
