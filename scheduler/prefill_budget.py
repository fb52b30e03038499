"""Limits a step's prompt rows: by their number, and by the context that they attend to."""

import math
from typing import NamedTuple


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
        if self.positions is None:
            return self.rows
        return min(self.rows, chunk_length(start, self.positions))

    def after(self, start: int, rows: int, goes_on: bool) -> "PrefillBudget":
        """Return what is left after a chunk. A prompt that `goes_on` leaves nothing.

        Positions may remain that a new prompt's cheaper rows would fit in, but only the plan's
        last entry may be an unfinished prompt.
        """
        if goes_on:
            return PrefillBudget(0, 0)
        if self.positions is None:
            return PrefillBudget(self.rows - rows, None)
        positions = self.positions - attended_positions(start, rows)
        return PrefillBudget(self.rows - rows, positions) if positions > 0 else PrefillBudget(0, 0)
