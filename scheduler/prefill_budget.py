"""Limits a step's prompt rows, by number and by the context they attend to, and divides them."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from lockstep.scheduler.sequence import Sequence

# However many others pass it, the oldest unfinished prompt keeps one part in this many.
OLDEST_SHARE = 4
# A GEMM's tile has this many rows, so padding up to it is free. Past it, one part in so many is.
ALWAYS_PADDED_ROWS, PADDING_SHARE = 128, 8


def attended_positions(start: int, rows: int) -> int:
    """Count the positions that `rows` rows attend to in all, if the first is at `start`."""
    return rows * start + rows * (rows + 1) // 2


def chunk_length(start: int, attention_budget: int) -> int:
    """Return the most rows from `start` on that fit the budget, but always at least one."""
    # This solves attended_positions(start, rows) <= attention_budget, a quadratic in `rows`.
    linear = 2 * start + 1
    return max((math.isqrt(linear**2 + 8 * attention_budget) - linear) // 2, 1)


class PrefillBudget(NamedTuple):
    """What is left for prompts in the step that is being planned."""

    rows: int
    positions: int | None  # See `SchedulerConfig.attention_budget`.

    def max_rows(self, start: int) -> int:
        """Return the length of the longest chunk that may begin at position `start`."""
        if self.positions is None or self.rows <= 0:
            return max(self.rows, 0)
        return min(self.rows, chunk_length(start, self.positions)) if self.positions > 0 else 0

    def less(self, rows: int, positions: int | None) -> "PrefillBudget":
        left = None if self.positions is None else self.positions - (positions or 0)
        return PrefillBudget(self.rows - rows, left)

    def oldest_share(self) -> "PrefillBudget":
        positions = self.positions and max(self.positions // OLDEST_SHARE, 1)
        return PrefillBudget(max(self.rows // OLDEST_SHARE, 1), positions)


def canonical_rows(rows: int, sizes: tuple[int, ...], is_cut: bool) -> int:
    """Return how many of a step's rows to run, so that they fill one of the graphs' `sizes`.

    Rows that are put off cost a prompt that `is_cut` anyway nothing, and any other one more step.
    So that one is padded instead, if the padding is small.
    """
    place = bisect_left(sizes, rows)
    if place in (0, len(sizes)) or sizes[place] == rows:
        return rows
    is_small = sizes[place] <= ALWAYS_PADDED_ROWS or sizes[place] - rows <= rows // PADDING_SHARE
    return rows if is_small and not is_cut else sizes[place - 1]


class Prompt(NamedTuple):
    """What is left to compute of a sequence's known tokens."""

    sequence: Sequence
    start: int
    rows: int


class Division(NamedTuple):
    """Where the division of a step's prompt rows stands."""

    budget: PrefillBudget
    oldest: Sequence | None  # The oldest unfinished prompt, until it has had its rows.
    kept: PrefillBudget  # The part of the budget that is kept for that one.
    max_chunk: int
    # Recurrent state in float16 can be carried to the next step for only one prompt.
    max_unfinished: int

    def chunks(self, prompts: list[Prompt]) -> Iterator[tuple[Prompt, int, "Division"]]:
        """Yield each prompt in turn with its rows, which may be none, and with what is then left.

        A prompt that the budget cuts short leaves nothing but what is kept for the oldest.
        """
        budget, oldest, kept, max_chunk, max_unfinished = self
        for prompt in prompts:
            oldest = None if prompt.sequence is oldest else oldest
            wanted = min(prompt.rows, max_chunk, prompt.sequence.max_rows(prompt.start))
            rows = min(wanted, (budget.less(*kept) if oldest else budget).max_rows(prompt.start))
            if prompt.sequence is self.oldest:
                rows = max(rows, 1)
            if rows < prompt.rows and max_unfinished <= bool(oldest):
                rows = 0
            elif rows < wanted:
                budget = kept if oldest else PrefillBudget(0, 0)
            else:
                budget = budget.less(rows, attended_positions(prompt.start, rows))
            max_unfinished -= 0 < rows < prompt.rows
            yield prompt, rows, Division(budget, oldest, kept, max_chunk, max_unfinished)
