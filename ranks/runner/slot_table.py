"""The rank's own record of each slot's sequence, which its own verdicts keep up to date.

A plan names slots and counts rows. This table has the tokens, the drafts and the true positions.
"""

from dataclasses import dataclass

import numpy as np

from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.step_plan import INVALID, StepPlan, StepResults, int32s, ranges

NONE = -1


@dataclass(slots=True)
class Rows:
    """A plan, completed from the slot table. All but `tokens` are by entry."""

    plan: StepPlan
    request_ids: np.ndarray
    # Whether the plan fails to go on from this rank's last verdict, or to find it room.
    is_stray: np.ndarray
    # Where an entry follows one of the step in flight, that one's index, and its number of drafts.
    source: np.ndarray
    slack: np.ndarray
    # Until `resolve`, such an entry starts as if no draft will pass, and has no true tokens.
    start: np.ndarray
    tokens: np.ndarray  # For each row. A draft that was dropped is INVALID.
    has_failed: np.ndarray  # In the step before. The ranks may differ on it, and do not compare it.

    def tokens_of(self, index: int) -> list[int]:
        return list(self.tokens[slice(*self.plan.first_rows[index : index + 2])].tolist())


class SlotTable:
    """For each step call `begin`, `resolve` and `commit`. The next may begin before that commit."""

    def __init__(self, config: SchedulerConfig) -> None:
        count = config.total_slots
        self._request_id = np.empty(count, object)
        self._admission, self._planned, self._slack = np.zeros((3, count), np.int32)
        self._position = np.zeros(count, np.int32)
        # The next row's token, and then the drafts that follow it.
        self._tokens = np.zeros((count, 1 + config.max_proposed), np.int32)
        self._started = np.zeros(count, np.int64)  # The step in which its sequence came.
        self._has_failed = np.zeros(count, bool)
        self._in_flight: StepPlan | None = None

    def begin(self, plan: StepPlan) -> Rows:
        entries, slots = plan.entries, plan.entries.slot
        if plan.starts:
            new = np.fromiter(plan.starts, np.int32)
            at = slots.searchsorted(new)
            self._request_id[new] = [start.request_id for start in plan.starts.values()]
            self._admission[new], self._planned[new] = entries.admission[at], entries.start[at]
            self._started[new], self._slack[new], self._has_failed[new] = plan.step, 0, False
        end, slack = entries.start + entries.num_rows, self._slack[slots]
        is_stray = (entries.start != self._planned[slots]) | (end > entries.capacity)
        is_stray |= entries.admission != self._admission[slots]
        source = np.full(len(slots), NONE)
        if before := self._in_flight:
            index_of = np.full(len(self._slack), NONE)
            index_of[before.entries.slot] = np.arange(before.num_entries)
            source = np.where(entries.decoding, index_of[slots], NONE)
        self._planned[slots], self._slack[slots] = end, slack + entries.num_drafts
        self._in_flight = plan
        known = entries.start - slack, self._row_tokens(plan), self._has_failed[slots]
        return Rows(plan, self._request_id[slots], is_stray, source, slack, *known)

    def resolve(self, rows: Rows) -> None:
        """Fill in what the step before has given, now that it has been committed."""
        plan, slots = rows.plan, rows.plan.entries.slot
        rows.has_failed = self._has_failed[slots]
        if np.count_nonzero(follows := rows.source != NONE):
            rows.start = np.where(follows, self._position[slots], rows.start)
            rows.tokens = self._row_tokens(plan)

    def commit(self, plan: StepPlan, results: StepResults) -> None:
        entries = plan.entries
        is_there = self._started[entries.slot] <= plan.step
        kept = slice(None) if self._in_flight is plan else is_there
        slots, num_drafts = entries.slot[kept], entries.num_drafts[kept]
        if plan.max_drafts:
            self._slack[slots] -= num_drafts
            self._planned[slots] -= num_drafts - results.accepted[kept]
        self._position[slots] = results.position[kept]
        self._tokens[slots, 0] = results.next_token[kept]
        self._tokens[slots, 1 : 1 + results.drafts.shape[1]] = results.drafts[kept]
        for index in results.failures:
            self._has_failed[entries.slot[index]] |= is_there[index]
        if self._in_flight is plan:
            self._in_flight = None

    def _row_tokens(self, plan: StepPlan) -> np.ndarray:
        entries, firsts = plan.entries, plan.first_rows[:-1]
        tokens = np.full(plan.first_rows[-1], INVALID, np.int32)
        tokens[firsts] = self._tokens[entries.slot, 0]
        if plan.prompt_tokens:
            tokens[ranges(firsts, entries.num_tokens * ~entries.decoding)] = int32s(
                plan.prompt_tokens
            )
        if plan.lookup_drafts:
            rows = ranges(firsts + entries.num_tokens, entries.num_drafts)
            tokens[rows] = int32s(plan.lookup_drafts)
        elif plan.max_drafts:
            sources = ranges(entries.slot * self._tokens.shape[1] + 1, entries.num_drafts)
            tokens[ranges(firsts + 1, entries.num_drafts)] = self._tokens.ravel()[sources]
        return tokens
