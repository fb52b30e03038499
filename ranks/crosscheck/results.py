"""Reads the one tensor in which the device returns a step's results.

The tensor holds the evidence by layer and by sequence, then the sampled tokens, and then each
sequence's verdict and drafts.
"""

from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from model.evidence.fields import LayerField, RowField
from ranks.crosscheck.verdict import (
    Fault,
    K2Verdict,
    LayerHashes,
    RankResults,
    RankVerdict,
    accept_drafts,
)
from scheduler.step_plan import SequenceResult, StepPlan

VERDICT_FIELDS = 3  # Accepted, next token and position.
# Stands for a token or a draft that was computed from values that are not finite.
INVALID = -1
HASHED_FIELDS = (LayerField.RESIDUAL, LayerField.NORMED, LayerField.ROUTING, LayerField.RECEIVED)


class ResultShape(NamedTuple):
    """What the tensor has room for. With a CUDA graph that is more than the plan holds."""

    layers: int  # With one for the final norm and the LM head.
    sequences: int
    logits: int
    drafts: int  # For each sequence.


class ResultLayout:
    """Says where each entry's values are in the tensor."""

    def __init__(self, plan: StepPlan, shape: ResultShape) -> None:
        self.plan = plan
        self.shape = shape
        first = shape.layers * len(LayerField)
        self.evidence = slice(first, first + shape.sequences * len(RowField))
        self.wrong_head = first - len(LayerField) + LayerField.WRONG_ANSWER
        # For each entry: its sampled tokens, and its verdict with its drafts.
        self.slices: list[tuple[slice, slice]] = []
        token, verdict = self.evidence.stop, self.evidence.stop + shape.logits
        for entry in plan.entries:
            tokens, end = slice(token, token + entry.num_logits), verdict + VERDICT_FIELDS
            self.slices.append((tokens, slice(verdict, end + entry.num_to_propose)))
            token, verdict = tokens.stop, end + shape.drafts


class RankReport:
    """One rank's results, split by layer and by sequence. That is needed only after a fault."""

    def __init__(self, layout: ResultLayout, results: RankResults) -> None:
        self.results = results
        self._layout = layout
        self._values = array("q", results.results)
        self.layers = _split(self._values[: layout.evidence.start], len(LayerField))
        self.sequences = _split(self._values[layout.evidence], len(RowField))

    @cached_property
    def layer_hashes(self) -> list[LayerHashes]:
        return [LayerHashes(*(layer[field] for field in HASHED_FIELDS)) for layer in self.layers]

    def verdict(self, index: int) -> RankVerdict:
        """Return what the rank concluded about entry `index`."""
        entry, evidence = self._layout.plan.entries[index], self.sequences[index]
        sampled_tokens, verdict = (self._values[part] for part in self._layout.slices[index])
        accepted, next_token, position, *drafts = verdict
        uses_head = entry.num_logits or entry.num_prompt_logits
        found = {
            Fault.DRAFT: INVALID in drafts,
            Fault.NOT_FINITE: evidence[RowField.NOT_FINITE]
            or INVALID in sampled_tokens[: accepted + 1],
            Fault.LOGITS: evidence[RowField.WRONG_LOGITS],
            Fault.HEAD: uses_head and self._values[self._layout.wrong_head],
            Fault.EXPERT: evidence[RowField.WRONG_EXPERT],
        }
        on_host = self.results.faults.get(index, Fault.NONE)
        fault = max([on_host, *(fault for fault, applies in found.items() if applies)])
        return RankVerdict(
            K2Verdict(accepted, next_token, 0 if INVALID in drafts else len(drafts), position),
            evidence[RowField.FINGERPRINT],
            fault,
            self._layer_of(fault),
            evidence[RowField.NOT_FINITE],
            self.layer_hashes,
        )

    def _layer_of(self, fault: Fault) -> int | None:
        if fault is Fault.EXPERT:
            wrong = (n for n, layer in enumerate(self.layers) if layer[LayerField.WRONG_ANSWER])
            return next(wrong, None)
        return self.results.sum_layer if fault is Fault.SUM else None


def _split(values: Sequence[int], size: int) -> list[Sequence[int]]:
    return [values[first : first + size] for first in range(0, len(values), size)]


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
        for entry, (tokens, verdict) in zip(layout.plan.entries, layout.slices, strict=True):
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
