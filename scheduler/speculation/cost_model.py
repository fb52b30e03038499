"""Estimates what drafts add to a step's time, from the times of the steps themselves.

A decoding step is taken to cost `rows ** growth + pass_cost * passes` times as much as one without
drafts, where `rows` is the mean for a sequence and `passes` counts the drafter's forward passes.
The power is there because, in a sparse model, the first extra rows read the most new experts.
Only the ratio of each step's time to the one before is used, so the machine's speed and the length
of the contexts cancel out.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

# Growth stays below 1 so that the likeliest drafts are always tried. If none were ever verified,
# the estimate could never recover.
MIN_GROWTH, MAX_GROWTH = 0.05, 0.9
# An error in the logarithm of a ratio is clipped to this. A larger one has some other cause.
MAX_ERROR = 0.7
FIRST_LEARNING_RATE, MIN_LEARNING_RATE = 0.8, 0.08
DAMPING = 0.05  # Keeps an update small when the two steps barely differ.


class StepShape(NamedTuple):
    """What a step that only decodes has to compute."""

    sequences: int
    drafts: int  # Verified, over all sequences.
    passes: int  # Of the drafter.

    @property
    def rows(self) -> float:
        return 1 + self.drafts / self.sequences


@dataclass(slots=True)
class CostCurve:
    growth: float = 0.6
    pass_cost: float = 0.1
    updates: int = 0
    plain_seconds: float = 0.0  # What the last step would have taken without drafts.

    def __call__(self, rows: float, passes: int) -> float:
        return math.pow(rows, self.growth) + self.pass_cost * passes

    def learn(self, before: StepShape, after: StepShape, ratio: float) -> None:
        """Take one normalised gradient step towards the measured ratio of two steps' times."""
        (old, *old_slopes), (new, *new_slopes) = map(self._log_cost, (before, after))
        by_growth, by_pass_cost = (b - a for a, b in zip(old_slopes, new_slopes, strict=True))
        error = max(min(math.log(ratio) - (new - old), MAX_ERROR), -MAX_ERROR)
        rate = max(FIRST_LEARNING_RATE / math.sqrt(1 + self.updates), MIN_LEARNING_RATE)
        step = error * rate / (by_growth**2 + by_pass_cost**2 + DAMPING)
        self.growth = min(max(self.growth + step * by_growth, MIN_GROWTH), MAX_GROWTH)
        self.pass_cost = max(self.pass_cost + step * by_pass_cost, 0.0)
        self.updates += 1

    def _log_cost(self, shape: StepShape) -> tuple[float, float, float]:
        """Return the logarithm of the cost, and its derivatives by `growth` and `pass_cost`."""
        cost = self(shape.rows, shape.passes)
        by_growth = self(shape.rows, 0) * math.log(shape.rows)
        return math.log(cost), by_growth / cost, shape.passes / cost


class CostModel:
    """Keeps a curve for each power of two of the batch size.

    Extra rows cost a large batch less, since it reads every expert anyway.
    """

    def __init__(self) -> None:
        self._curves: dict[int, CostCurve] = defaultdict(CostCurve)
        self._last: tuple[StepShape | None, float] = (None, 0.0)

    def curve(self, num_sequences: int) -> CostCurve:
        return self._curves[num_sequences.bit_length()]

    def record(self, shape: StepShape | None, seconds: float) -> None:
        """Learn from a step's time. `shape` is None for a step that had prompt rows."""
        (before, seconds_before), self._last = self._last, (shape, seconds)
        if shape:
            curve = self.curve(shape.sequences)
            curve.plain_seconds = seconds / curve(shape.rows, shape.passes)
        if before and shape and before.sequences == shape.sequences and before != shape:
            self.curve(shape.sequences).learn(before, shape, seconds / seconds_before)
