"""Reads the one tensor in which the device returns a step's results.

The tensor holds each row's fingerprint, then the sampled tokens, and then each sequence's verdict
and drafts. Ranks compare it whole, and split it by sequence only if it differs.
"""

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ranks.crosscheck.verdict import Fault, K2Verdict, RankVerdict, accept_drafts
from scheduler.step_plan import SequenceResult, StepPlan

VERDICT_FIELDS = 3  # Accepted, next token and position.
# Stands for a fingerprint, token or draft that was computed from values that are not finite.
INVALID = -1


class ResultShape(NamedTuple):
    """What the tensor has room for. With a CUDA graph that is more than the plan holds."""

    rows: int
    logits: int
    drafts: int  # For each sequence.


class ResultLayout:
    """Says where each entry's values are in the tensor."""

    def __init__(self, plan: StepPlan, shape: ResultShape) -> None:
        self.plan = plan
        self.shape = shape
        # For each entry: its fingerprints, its sampled tokens, and its verdict with its drafts.
        self.slices: list[tuple[slice, slice, slice]] = []
        row, token, verdict = 0, shape.rows, shape.rows + shape.logits
        for entry in plan.entries:
            rows, tokens = slice(row, row + entry.num_rows), slice(token, token + entry.num_logits)
            end = verdict + VERDICT_FIELDS
            self.slices.append((rows, tokens, slice(verdict, end + entry.num_to_propose)))
            row, token, verdict = rows.stop, tokens.stop, end + shape.drafts

    def rank_verdict(
        self, index: int, values: Sequence[int], host_fault: Fault = Fault.NONE
    ) -> RankVerdict:
        """Return what the rank that computed `values` concluded about entry `index`."""
        fingerprints, sampled_tokens, verdict = (values[part] for part in self.slices[index])
        accepted, next_token, position, *drafts = verdict
        fault = host_fault
        if INVALID in drafts:
            fault, drafts = max(fault, Fault.DRAFT), []
        if INVALID in fingerprints or INVALID in sampled_tokens:
            fault = max(fault, Fault.NOT_FINITE)
        return RankVerdict(
            K2Verdict(accepted, next_token, len(drafts), position),
            hashlib.blake2b(array("q", fingerprints), digest_size=8).hexdigest(),
            fault,
        )


class SlotTracker:
    """Remembers where this rank's own verdicts have left each slot's sequence.

    A plan that went on from anywhere else would read keys and values that this rank does not hold.
    """

    def __init__(self) -> None:
        # By slot: the request, the position of its next row, and that row's token.
        self._expected: dict[int, tuple[str, int, int]] = {}

    def commit(
        self, layout: ResultLayout, values: list[int]
    ) -> tuple[list[SequenceResult], dict[int, Fault]]:
        """Check the plan against the last verdicts, and the device's new verdicts on the host.

        Returns each entry's result, should the ranks agree, and the faults found, by entry.
        """
        results: list[SequenceResult] = []
        expected, faults = self._expected, {}
        for entry, (_, tokens, verdict) in zip(layout.plan.entries, layout.slices, strict=True):
            index, sampled_tokens = len(results), values[tokens]
            accepted, next_token, position, *drafts = values[verdict]

            planned = entry.request_id, entry.start, entry.tokens[0]
            if not entry.starts_slot and expected.get(entry.slot) != planned:
                faults[index] = Fault.COMMIT
            expected[entry.slot] = entry.request_id, position, next_token

            on_host: tuple[int, int | None] = 0, entry.next_prompt_token
            if sampled_tokens:
                on_host = accept_drafts(entry.drafts, sampled_tokens)
            position_on_host = entry.start + len(entry.tokens) + accepted
            if on_host != (accepted, next_token) or position != position_on_host:
                faults[index] = Fault.HOST_READING
            results.append(SequenceResult(sampled_tokens[: accepted + 1], drafts))
        return results, faults
