"""What drafts add to a step's time, learnt from the steps themselves.

A decoding step takes `rows ** growth + proposal * passes` times as long as one without drafts,
where `rows` is each sequence's mean. On a sparse model the first extra rows read the most new
experts, hence the power. Only the ratio of each step to the one before is used, so the machine's
speed and the contexts' length drop out.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

# Drafts that are never verified teach nothing, so growth must leave the surest ones worth a try.
GROWTH = (0.05, 0.9)
LARGEST_SURPRISE = 0.7  # In the logarithm. More is something else's doing.
SLOWEST_LEARNING = 0.08


class StepShape(NamedTuple):
    sequences: int
    drafts: int  # Verified, in all.
    passes: int  # Of the drafter.

    @property
    def rows(self) -> float:
        return 1 + self.drafts / self.sequences


@dataclass(slots=True)
class CostCurve:
    growth: float = 0.6
    proposal: float = 0.1
    lessons: int = 0

    def __call__(self, rows: float, passes: int) -> float:
        return math.pow(rows, self.growth) + self.proposal * passes

    def learn(self, before: StepShape, after: StepShape, ratio: float) -> None:
        """A normalised gradient step on the logarithm of the ratio."""
        (old, *old_slopes), (new, *new_slopes) = map(self._logarithm, (before, after))
        by_growth, by_proposal = (b - a for a, b in zip(old_slopes, new_slopes, strict=True))
        surprise = max(min(math.log(ratio) - (new - old), LARGEST_SURPRISE), -LARGEST_SURPRISE)
        norm = by_growth**2 + by_proposal**2
        step = surprise * max(0.8 / math.sqrt(1 + self.lessons), SLOWEST_LEARNING) / (norm + 0.05)
        self.growth = min(max(self.growth + step * by_growth, GROWTH[0]), GROWTH[1])
        self.proposal = max(self.proposal + step * by_proposal, 0.0)
        self.lessons += 1

    def _logarithm(self, shape: StepShape) -> tuple[float, float, float]:
        """And its slopes by the two parameters."""
        total = self(shape.rows, shape.passes)
        by_growth = self(shape.rows, 0) * math.log(shape.rows)
        return math.log(total), by_growth / total, shape.passes / total


class CostModel:
    """One for each power of two of the batch, since a large one reads every expert anyway."""

    def __init__(self) -> None:
        self._by_size: dict[int, CostCurve] = defaultdict(CostCurve)
        self._last: tuple[StepShape | None, float] = (None, 0.0)

    def of(self, sequences: int) -> CostCurve:
        return self._by_size[sequences.bit_length()]

    def timed(self, shape: StepShape | None, seconds: float) -> None:
        """A step with prompt rows has no shape."""
        (before, took), self._last = self._last, (shape, seconds)
        if before and shape and before.sequences == shape.sequences and before != shape:
            self.of(shape.sequences).learn(before, shape, seconds / took)
