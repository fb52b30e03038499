"""Counts the steps in which each rank was at fault, and says when that has to stop the server."""

from collections import Counter, defaultdict, deque

from lockstep.collectives.order import Disagreement

# A rank may have this many strikes with no request answered in between,
MAX_IN_A_ROW = 5
# and this many within a window of steps, which catches a fault that comes and goes.
MAX_IN_WINDOW, WINDOW_STEPS = 20, 10_000


class Strikes:
    """A step counts once however many sequences it fails, since they may share one bad block.

    A fault for which nobody can be blamed counts against the rank None.
    """

    def __init__(self) -> None:
        self._in_a_row: Counter[int | None] = Counter()
        self._steps: dict[int | None, deque[int]] = defaultdict(deque)

    def add(self, step: int, ranks: set[int | None]) -> None:
        self._in_a_row.update(ranks)
        for rank in ranks:
            steps = self._steps[rank]
            steps.append(step)
            while steps[0] <= step - WINDOW_STEPS:
                steps.popleft()

    def note_answer(self) -> None:
        """Note that a request has ended well."""
        self._in_a_row.clear()

    def raise_at_limit(self) -> None:
        for rank, steps in self._steps.items():
            if self._in_a_row[rank] >= MAX_IN_A_ROW:
                when = f"{self._in_a_row[rank]} steps with no request answered in between"
            elif len(steps) >= MAX_IN_WINDOW:
                when = f"{len(steps)} of the last {WINDOW_STEPS} steps"
            else:
                continue
            if rank is None:
                raise Disagreement(f"the cross-check failed in {when}, and no rank can be blamed")
            raise Disagreement(f"rank {rank} failed the cross-check in {when}", rank)
