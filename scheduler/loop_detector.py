"""The content-loop watchdog: finds an answer that repeats itself, and where to take it back to.

It reads one token at a time and decides from tokens alone, so neither drafts, batch-mates nor
preemption can change what it does.
"""

import enum
from collections import defaultdict, deque
from dataclasses import dataclass

from scheduler.step_plan import SnapshotWrite

PERIODS = range(2, 65)
REPEATS = 3
MAX_ROLLBACKS = 2


class LoopOutcome(enum.StrEnum):
    """What came of a loop. All but the first end the answer."""

    REWOUND = "rewound"
    STREAMED = "streamed"
    TOO_MANY = "too_many_rollbacks"
    NO_SNAPSHOT = "no_snapshot"


@dataclass(slots=True)
class Boundary:
    """Its snapshot is of the state before its row: running that row again gives the next pick."""

    position: int
    answer_length: int
    ring_index: int  # In the slot's ring.
    saved: bool = False


def loop_period(tokens: list[int], stretch: int) -> int | None:
    """The shortest period that the last `stretch` tokens end in three repeats of."""
    for period in PERIODS[: max(stretch // REPEATS - 1, 0)]:
        if tokens[-1] == tokens[-1 - period] and (
            tokens[-REPEATS * period : -period] == tokens[(1 - REPEATS) * period :]
        ):
            return period
    return None


class LoopDetector:
    """For one sequence. `depth` is its ring's, or None if the model needs no snapshots."""

    def __init__(
        self, sentence_end_tokens: frozenset[int], depth: int | None, streamed: bool
    ) -> None:
        self.banned: dict[int, list[int]] = defaultdict(list)  # By position.
        self._sentence_end_tokens = sentence_end_tokens
        self._depth = depth
        self._streamed = streamed
        self._boundaries: deque[Boundary] = deque(maxlen=depth)
        self._stretch = 0  # Tokens of answer since the prompt or the last thought.
        self._rollbacks = 0

    def observe(self, tokens: list[int], thinking: bool) -> int | None:
        """Note the last token. If it completes a loop, return where that loop began."""
        self._stretch = 0 if thinking else self._stretch + 1
        if period := loop_period(tokens, self._stretch):
            return len(tokens) - REPEATS * period
        if not thinking and tokens[-1] in self._sentence_end_tokens:
            before = self._boundaries[-1].ring_index if self._boundaries else -1
            cell = (before + 1) % (self._depth or 1)
            self._boundaries.append(Boundary(len(tokens) - 1, self._stretch, cell))
        return None

    def roll_back(self, tokens: list[int], loop: int) -> Boundary | LoopOutcome:
        """The boundary to go on from, or why there is none."""
        if self._streamed:
            return LoopOutcome.STREAMED
        if self._rollbacks == MAX_ROLLBACKS:
            return LoopOutcome.TOO_MANY
        while self._boundaries and self._boundaries[-1].position >= loop:
            self._boundaries.pop()
        if not self._boundaries:
            return LoopOutcome.NO_SNAPSHOT
        boundary = self._boundaries[-1]
        self._rollbacks += 1
        self._stretch = boundary.answer_length
        # All the way to the loop: a greedy answer would otherwise take the same road into it.
        for position in range(boundary.position + 1, loop + 1):
            self.banned[position].append(tokens[loop])
        return boundary

    def bans_from(self, position: int) -> bool:
        return bool(self.banned) and position <= max(self.banned)

    def allowed_drafts(self, drafts: list[int]) -> list[int]:
        """State is saved only before a row that is certain, so no boundary may be a draft."""
        ends = (at for at, draft in enumerate(drafts) if draft in self._sentence_end_tokens)
        return drafts[: next(ends, None)] if self._depth else drafts

    def snapshot_writes(self, start: int, end: int, first_in_ring: int) -> list[SnapshotWrite]:
        """The states to save among the known rows from `start` to `end`."""
        due = [b for b in self._boundaries if start <= b.position < end and not b.saved]
        for boundary in due:
            boundary.saved = True
        return [
            SnapshotWrite(boundary.position, first_in_ring + boundary.ring_index)
            for boundary in due
        ]

    def lose_ring(self) -> None:
        for boundary in self._boundaries:
            boundary.saved = False
