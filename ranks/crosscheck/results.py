"""A step's results as one tensor: each row's fingerprint, the picks, then for each sequence its
verdict and drafts. Ranks compare it whole, and take it apart into claims only if it differs."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ranks.crosscheck.verdict import Fault, K2Verdict, RankVerdict, accept_drafts
from scheduler.step_plan import SequenceResult, StepPlan

FIELDS = 3  # Accepted, next token and position.
# A fingerprint, pick or draft that comes from values which are not finite.
INVALID = -1


class ResultShape(NamedTuple):
    """What the results have room for, which in a graph is more than the plan holds."""

    rows: int
    logits: int
    drafts: int  # For each sequence.


class ResultLayout:
    """Where each entry's fingerprints, picks and verdict are in the results."""

    def __init__(self, plan: StepPlan, extent: ResultShape) -> None:
        self.plan = plan
        self.shape = extent
        self.places: list[tuple[slice, slice, slice]] = []
        row, pick = 0, extent.rows
        at = pick + extent.logits
        for entry in plan.entries:
            rows, picks = slice(row, row + entry.num_rows), slice(pick, pick + entry.num_logits)
            self.places.append((rows, picks, slice(at, at + FIELDS + entry.num_to_propose)))
            row, pick, at = rows.stop, picks.stop, at + FIELDS + extent.drafts

    def rank_verdict(
        self, index: int, values: Sequence[int], host_fault: Fault = Fault.NONE
    ) -> RankVerdict:
        prints, picks, verdict = (values[place] for place in self.places[index])
        accepted, next_token, position, *drafts = verdict
        faults = [host_fault]
        if INVALID in drafts:
            faults, drafts = [host_fault, Fault.DRAFT], []
        if INVALID in prints or INVALID in picks:
            faults.append(Fault.NOT_FINITE)
        return RankVerdict(
            K2Verdict(accepted, next_token, len(drafts), position),
            hashlib.blake2b(array("q", prints), digest_size=8).hexdigest(),
            max(faults),
        )


class SlotTracker:
    """Where this rank's own verdicts have left each slot's sequence.

    A plan that goes on from anywhere else would read keys that this rank does not hold.
    """

    def __init__(self) -> None:
        self._slots: dict[int, tuple[str, int, int]] = {}

    def commit(
        self, layout: ResultLayout, values: list[int]
    ) -> tuple[list[SequenceResult], dict[int, Fault]]:
        """Each entry's outcome should the ranks agree, and the faults that the host has found."""
        outcomes: list[SequenceResult] = []
        slots, faults = self._slots, {}
        for entry, (_, place, verdict) in zip(layout.plan.entries, layout.places, strict=True):
            accepted, next_token, position, *drafts = values[verdict]
            if not entry.starts_slot and slots.get(entry.slot) != (
                entry.request_id,
                entry.start,
                entry.tokens[0],
            ):
                faults[len(outcomes)] = Fault.COMMIT
            slots[entry.slot] = (entry.request_id, position, next_token)
            picks = values[place]
            reading = accept_drafts(entry.drafts, picks) if picks else (0, entry.next_prompt_token)
            if reading != (accepted, next_token) or position - accepted != entry.start + len(
                entry.tokens
            ):
                faults[len(outcomes)] = Fault.HOST_READING
            outcomes.append(SequenceResult(picks[: accepted + 1], drafts))
        return outcomes, faults
