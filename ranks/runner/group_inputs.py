"""Lays out a step of several attention groups, as `AllGroups` describes it."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lockstep.model.batch import AllGroups, Batch
from lockstep.scheduler.step_plan import StepPlan

PREFIX = "all_"
METADATA_FIELDS = ("tokens", "positions", "sequence_ids")
BATCH_FIELDS = (
    "logits_indices", "last_known_row", "first_logits_index", "next_prompt_token", "num_drafts",
    "num_to_propose",
)  # fmt: skip
PLACES = ("logits_places", "sequence_places", "own_sequences")


class GroupShape(NamedTuple):
    """What every group is padded to. It follows from the plan, and sets all collectives' sizes."""

    rows: int
    sequences: int
    logits: int
    replay_rows: int = 0  # It matters only to fields of a fixed size.


class GroupLayout:
    """Where each entry of a plan lies in its group.

    Every rank does this for the sequences of all groups, so it works on whole columns.
    """

    def __init__(self, plan: StepPlan, num_groups: int) -> None:
        self.plan, self._num_groups, entries = plan, num_groups, plan.entries
        self._groups = _column([entry.group for entry in entries])
        self._num_tokens = _column([len(entry.tokens) for entry in entries])
        self._num_drafts = _column([len(entry.drafts) for entry in entries])
        self._num_rows = self._num_tokens + self._num_drafts
        is_last_chunk = _column([entry.next_prompt_token is None for entry in entries])
        self._num_logits = is_last_chunk * (1 + self._num_drafts)

    @property
    def shape(self) -> GroupShape:
        """The smallest shape that holds each group."""
        counts = self._num_rows, None, self._num_logits
        return GroupShape(*(int(np.bincount(self._groups, each).max()) for each in counts))

    def fields(self, shape: GroupShape, own_group: int, fixed_size: bool) -> dict[str, np.ndarray]:
        """With `fixed_size`, each field is as long as it can be in a step of that shape."""
        entries, num_logits = self.plan.entries, self._num_logits
        first_rows = self._first_places(self._num_rows, shape.rows)
        # There is always a sequence of padding, for a group's own padding to take its verdict from.
        length = 1 + (self._num_groups * shape.sequences if fixed_size else len(entries))
        by_sequence = {
            "last_known_row": first_rows + self._num_tokens - 1,
            "next_prompt_token": _column([entry.next_prompt_token or 0 for entry in entries]),
            "num_drafts": self._num_drafts,
            "num_to_propose": _column([entry.num_to_propose for entry in entries]),
            "sequence_places": self._first_places(np.ones_like(num_logits), shape.sequences),
        }
        fields = {name: _padded(values, length, 0) for name, values in by_sequence.items()}
        first_logits = np.where(num_logits, _offsets(num_logits), -1)
        fields["first_logits_index"] = _padded(first_logits, length, -1)
        own = _column(self.plan.entries_of(own_group))
        fields["own_sequences"] = _padded(own, shape.sequences, len(entries))
        fields |= self._row_fields(first_rows, self._num_groups * shape.rows)

        by_logits = {
            "logits_indices": _ranges(first_rows + self._num_rows - num_logits, num_logits),
            "logits_places": _ranges(self._first_places(num_logits, shape.logits), num_logits),
        }
        if fixed_size:
            # Padding repeats a real row, since a masked one may hold anything.
            group = entries[0].group if entries else 0
            for (name, values), size in zip(
                by_logits.items(), (shape.rows, shape.logits), strict=True
            ):
                repeated = values[0] if len(values) else group * size
                by_logits[name] = _padded(values, self._num_groups * shape.logits, repeated)
        return {PREFIX + name: values for name, values in (fields | by_logits).items()}

    def _row_fields(self, first_rows: np.ndarray, length: int) -> dict[str, np.ndarray]:
        entries, num_rows = self.plan.entries, self._num_rows
        tokens, sequence_ids = np.zeros((2, length), np.int32)
        positions, rows = np.full(length, -1, np.int32), _ranges(first_rows, num_rows)
        tokens[rows] = _column(chain.from_iterable([e.tokens + e.drafts for e in entries]))
        positions[rows] = _ranges(_column([entry.start for entry in entries]), num_rows)
        sequence_ids[rows] = np.arange(len(entries)).repeat(num_rows)
        return {"tokens": tokens, "positions": positions, "sequence_ids": sequence_ids}

    def _first_places(self, counts: np.ndarray, per_group: int) -> np.ndarray:
        """Return where each entry's items start, if each group's are padded to `per_group`."""
        offsets, groups = _offsets(counts), self._groups
        places: np.ndarray = groups * per_group + offsets - offsets[groups.searchsorted(groups)]
        return places


def view_all_groups(tensors: dict[str, Tensor], own: Batch) -> AllGroups:
    """Make the record from the fields that `GroupLayout` gave, and this group's batch."""

    def named(names: Iterable[str]) -> dict[str, Any]:
        return {name: tensors[PREFIX + name] for name in names}

    metadata = replace(own.metadata, **named(METADATA_FIELDS))
    return AllGroups(replace(own, metadata=metadata, **named(BATCH_FIELDS)), **named(PLACES))


def _column(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int32)


def _offsets(counts: np.ndarray) -> np.ndarray:
    offsets: np.ndarray = counts.cumsum() - counts
    return offsets


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `range(start, start + count)` for each pair, end to end."""
    ranges: np.ndarray = (starts - _offsets(counts)).repeat(counts) + np.arange(counts.sum())
    return ranges


def _padded(values: np.ndarray, length: int, padding: int) -> np.ndarray:
    padded = np.full(length, padding, np.int32)
    padded[: len(values)] = values
    return padded
