"""Sizes prompt chunks by measured time, so that streams stay smooth while prompts arrive."""

# Beside a prompt, a step may take this many times as long as one that only decodes.
MAX_SLOWDOWN = 3.0
# A step may always take this long. Nobody sees a shorter gap, and a GPU needs it to be efficient.
UNNOTICED_SECONDS = 0.08
LEARNING_RATE = 0.5


class PrefillPacer:
    """Learns from the steps' times how many prompt rows fit beside sequences that decode."""

    def __init__(self, min_rows: int, max_rows: int) -> None:
        """Below `min_rows`, a step would spend its time on reading weights for too few rows."""
        self._min_rows = min(min_rows, max_rows)
        self._max_rows = max_rows
        self._decode_seconds = 0.0
        self._row_seconds = 0.0  # A whole step's time, over its prompt rows.

    def max_rows(self) -> int:
        """Return the most prompt rows for a step in which some sequence decodes."""
        if not self._row_seconds:
            return self._min_rows
        seconds = max(MAX_SLOWDOWN * self._decode_seconds, UNNOTICED_SECONDS)
        return max(min(int(seconds / self._row_seconds), self._max_rows), self._min_rows)

    def record(self, prompt_rows: int, seconds: float) -> None:
        """Learn from a step that had that many prompt rows, which may be none."""
        if not prompt_rows:
            self._decode_seconds = _blend(self._decode_seconds, seconds)
        elif 2 * prompt_rows >= self.max_rows():  # A short remainder would overstate a row's cost.
            self._row_seconds = _blend(self._row_seconds, seconds / prompt_rows)


def _blend(estimate: float, measured: float) -> float:
    return estimate + LEARNING_RATE * (measured - estimate) if estimate else measured
