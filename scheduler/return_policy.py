"""Chooses the steps in which the experts' outputs come back by a routed return.

That can overflow, which makes rows NaN. Their sequences are then computed again by the all-reduce,
which also shows whether the NaN was the model's own.
"""

from lockstep.scheduler.sequence import Sequence

# After an overflow the all-reduce serves for this many steps. It doubles with each one, and halves
# whenever as many steps have passed without.
MIN_PAUSE, MAX_PAUSE = 16, 4096


class ReturnPolicy:
    def __init__(self, min_rows: int | None) -> None:
        """A step is routed if an attention group has `min_rows`, and with None never."""
        self._min_rows = min_rows
        self._pause = MIN_PAUSE // 2
        self._steps = 0  # Since the last pause ended, and negative during one.
        self._retried: dict[Sequence, int] = {}  # Each with its length at the overflow.

    def is_routed(self, rows: int) -> bool:
        """Decide for the next step, whose fullest group has that many rows."""
        if self._min_rows is None or rows < self._min_rows:
            return False
        self._retried = {each: n for each, n in self._retried.items() if len(each.tokens) == n}
        if self._retried:
            return False
        self._steps += 1
        if self._steps > self._pause:
            self._steps, self._pause = 1, max(self._pause, MIN_PAUSE) // 2
        return self._steps > 0

    def overflowed(self, sequence: Sequence) -> None:
        """No step is routed until the sequence has its next token, and for a while after."""
        if not self._retried:
            self._pause = min(2 * self._pause, MAX_PAUSE)
            self._steps = -self._pause
        self._retried[sequence] = len(sequence.tokens)

    def forget(self, sequence: Sequence) -> None:
        self._retried.pop(sequence, None)
