"""Reads the one tensor in which the device returns a step's results.

The tensor holds the evidence by layer and by sequence, and with several attention groups the same
of the rank's own group. Those values are int64. Then come, as int32, the sampled tokens, and each
sequence's verdict and drafts. On the host, all are int64.
"""

from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lockstep.model.evidence.fields import MAX_LAYERS, LayerField, RowAlarm, RowField
from lockstep.ranks.crosscheck.verdict import (
    Fault,
    GroupEvidence,
    K2Verdict,
    LayerHashes,
    RankResults,
    RankVerdict,
)
from lockstep.scheduler.step_plan import INVALID, StepPlan, StepResults

VERDICT_FIELDS = 3  # Accepted, next token and position.
HASHED_FIELDS = (LayerField.RESIDUAL, LayerField.NORMED, LayerField.ROUTING, LayerField.RECEIVED)
STORED_FAULTS = {
    Fault.WEIGHTS: LayerField.WRONG_MLP,
    Fault.ROUTER: LayerField.WRONG_ROUTER,
    Fault.NORM: LayerField.WRONG_NORM,
    Fault.ATTENTION: LayerField.WRONG_MIXER,
}
PART_FAULTS: dict[int, Fault] = {field: fault for fault, field in STORED_FAULTS.items()}
PART_FAULTS |= {
    LayerField.WRONG_ANSWER: Fault.EXPERT,
    LayerField.ROUTING: Fault.RETURN,
    LayerField.RECEIVED: Fault.SHARD_RECEIVED,
    LayerField.SENT: Fault.SHARD_SENT,
}
ROW_FAULTS: dict[int, Fault] = {
    RowAlarm.LOOKUP: Fault.EMBEDDING,
    RowAlarm.DISPUTE: Fault.DISPUTE,
    RowAlarm.SAMPLER: Fault.SAMPLER,
    RowAlarm.LOGITS: Fault.LOGITS,
}


class ResultShape(NamedTuple):
    """What the tensor has room for. With a CUDA graph that is more than the plan holds."""

    layers: int  # With one for the final norm and the LM head.
    sequences: int
    logits: int
    drafts: int  # For each sequence.
    group_sequences: int = 0  # Of the rank's own attention group, if there are several.


class ResultLayout:
    """Says where each entry's values are in the tensor."""

    def __init__(self, plan: StepPlan, shape: ResultShape) -> None:
        self.plan = plan
        self.shape = shape
        first = shape.layers * len(LayerField)
        self.evidence = slice(first, first + shape.sequences * len(RowField))
        self.wrong_head = first - len(LayerField) + LayerField.WRONG_ANSWER
        # With one group, its evidence is that above.
        self.group_layers, self.group_evidence = slice(0, first), self.evidence
        if shape.group_sequences:
            end = self.evidence.stop + first
            self.group_layers = slice(self.evidence.stop, end)
            self.group_evidence = slice(end, end + shape.group_sequences * len(RowField))
        self.sampled = slice(self.group_evidence.stop, self.group_evidence.stop + shape.logits)
        self.width = VERDICT_FIELDS + shape.drafts
        self.size = self.sampled.stop + shape.sequences * self.width
        self.first_verdict_on_device = self.sampled.start + self.sampled.stop

    def widen(self, words: np.ndarray) -> np.ndarray:
        """Return the device's tensor with one int64 for each value."""
        wide = 2 * self.sampled.start
        return np.concatenate([words[:wide].view(np.int64), words[wide:]])

    def results(self, values: np.ndarray) -> StepResults:
        """Return what the step has given, should the ranks agree. These are views."""
        verdicts = values[self.sampled.stop :].reshape(-1, self.width)[: self.plan.num_entries]
        sampled = values[self.sampled][: self.plan.first_logits[-1]]
        accepted, next_token, position = verdicts.T[:VERDICT_FIELDS]
        return StepResults(accepted, next_token, position, verdicts[:, VERDICT_FIELDS:], sampled)

    def token_checks(self, values: np.ndarray) -> np.ndarray:
        first = self.evidence.start + RowField.NEXT_TOKEN
        return values[first : first + self.plan.num_entries * len(RowField) : len(RowField)]

    def slices(self, index: int) -> tuple[slice, slice]:
        """Return where an entry's sampled tokens are, and its verdict with its drafts."""
        first, end = (self.sampled.start + self.plan.first_logits[index : index + 2]).tolist()
        verdict = self.sampled.stop + index * self.width
        length = VERDICT_FIELDS + self.plan.entries.num_to_propose.item(index)
        return slice(first, end), slice(verdict, verdict + length)


class RankReport:
    """One rank's results, split by layer and by sequence. That is needed only after a fault."""

    def __init__(self, layout: ResultLayout, results: RankResults) -> None:
        self.results = results
        self._layout = layout
        self._values = array("q", bytes(results.results))
        self.layers = _split(self._values[: layout.evidence.start], len(LayerField))
        self.sequences = _split(self._values[layout.evidence], len(RowField))
        self.group_layers = _split(self._values[layout.group_layers], len(LayerField))
        # By the index of the entry, for those in this rank's attention group.
        own = _split(self._values[layout.group_evidence], len(RowField))
        self.group_sequences = dict(zip(layout.plan.entries_of(results.group), own, strict=False))

    @cached_property
    def layer_hashes(self) -> list[LayerHashes]:
        return _hashes(self.layers)

    @cached_property
    def group_layer_hashes(self) -> list[LayerHashes]:
        """These are empty if there is only one group."""
        return _hashes(self.group_layers) if self._layout.shape.group_sequences else []

    @cached_property
    def _stored_faults(self) -> dict[Fault, int | None]:
        """Each with the first layer that has it, which for the final norm is None."""
        layers = zip([*range(len(self.group_layers) - 1), None], self.group_layers, strict=True)
        return {
            fault: number
            for number, layer in reversed(list(layers))
            for fault, field in STORED_FAULTS.items()
            if layer[field]
        }

    def verdict(self, index: int) -> RankVerdict:
        """Return what the rank concluded about entry `index`."""
        entry, evidence = self._layout.plan.entry(index), self.sequences[index]
        sampled_tokens, verdict = (self._values[part] for part in self._layout.slices(index))
        accepted, next_token, position, *drafts = verdict
        uses_head = entry.num_logits or entry.num_prompt_logits or entry.replays
        group = self._group_evidence(index)
        found = {
            Fault.DRAFT: INVALID in drafts,
            Fault.NOT_FINITE: evidence[RowField.NOT_FINITE]
            or (group and group.not_finite)
            or INVALID in sampled_tokens[: accepted + 1],
            Fault.HEAD: uses_head and self._values[self._layout.wrong_head],
            Fault.EXPERT: evidence[RowField.WRONG_EXPERT],
        }
        if own := self.group_sequences.get(index):
            found |= dict.fromkeys(self._stored_faults, True)
        alarms = dict(_alarm(each[RowField.ALARM]) for each in (evidence, own or evidence))
        found |= dict.fromkeys(alarms, True)
        on_host = self.results.faults.get(index, Fault.NONE)
        fault = max([on_host, *(fault for fault, applies in found.items() if applies)])
        return RankVerdict(
            K2Verdict(accepted, next_token, 0 if INVALID in drafts else len(drafts), position),
            evidence[RowField.FINGERPRINT],
            fault,
            alarms[fault] if fault in alarms else self._layer_of(fault),
            evidence[RowField.NOT_FINITE],
            self.layer_hashes,
            group,
        )

    def drafts(self, index: int) -> tuple[int, ...]:
        return tuple(self._values[self._layout.slices(index)[1]][VERDICT_FIELDS:])

    def _group_evidence(self, index: int) -> GroupEvidence | None:
        if not (self.group_layer_hashes and (own := self.group_sequences.get(index))):
            return None
        fingerprint, not_finite = own[RowField.FINGERPRINT], own[RowField.NOT_FINITE]
        return GroupEvidence(fingerprint, not_finite, self.group_layer_hashes)

    def _layer_of(self, fault: Fault) -> int | None:
        if fault is Fault.EXPERT:
            wrong = (n for n, layer in enumerate(self.layers) if layer[LayerField.WRONG_ANSWER])
            return next(wrong, None)
        return self.results.sum_layer if fault is Fault.SUM else self._stored_faults.get(fault)


def _alarm(code: int) -> tuple[Fault, int | None]:
    """Return the fault that a `RowField.ALARM` stands for, and its layer."""
    to_go, part = divmod(code, len(LayerField))
    if to_go <= 0:
        return ROW_FAULTS.get(code, Fault.NONE), None
    return PART_FAULTS.get(part, Fault.BUFFER), MAX_LAYERS - to_go


def _hashes(layers: list[Sequence[int]]) -> list[LayerHashes]:
    return [LayerHashes(*(layer[field] for field in HASHED_FIELDS)) for layer in layers]


def _split(values: Sequence[int], size: int) -> list[Sequence[int]]:
    return [values[first : first + size] for first in range(0, len(values), size)]
