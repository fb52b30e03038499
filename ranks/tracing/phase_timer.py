"""Adds up the time that a rank spends in each phase of the step, for the metrics."""

import time
from collections import defaultdict


class PhaseTimer:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase = "idle"
        self._since = time.monotonic()

    def enter(self, phase: str) -> None:
        now = time.monotonic()
        self.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now
