"""The tensors in which a step's evidence collects on the device."""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from lockstep.model.evidence.digests import column_factors
from lockstep.model.evidence.fields import LayerField, RowField, alarm_code
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import (
    ANSWER_TILE,
    Alarm,
    KnownAnswers,
    LayerEvidence,
    PackedWeight,
)


class Evidence:
    """Holds all the tables in one tensor that never moves, so graphs and replays can use it."""

    def __init__(
        self, device: torch.device, max_rows: int, num_layers: int, num_experts: int
    ) -> None:
        # Triton compiles a kernel again for a tensor that does not start on 16 bytes.
        num_experts += num_experts % 2
        shapes = (
            torch.Size((num_layers + 1, len(LayerField))),
            torch.Size((num_layers + 1, num_experts)),
            torch.Size((max_rows, len(RowField))),
        )
        sizes = [shape.numel() for shape in shapes]
        self._values = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        self._first_row = sum(sizes[:2])
        parts = map(Tensor.view, self._values.split(sizes), shapes)
        self.layers, wrong_experts, self.rows = parts
        # The layers report through these two views, which `begin_at` moves.
        self._window, self._alarms = self.rows[:], self.rows[:, RowField.ALARM, None]
        self.by_layer = [
            LayerEvidence(self._window, *own)
            for own in zip(self.layers, wrong_experts, strict=True)
        ]

    def alarm(self, layer: int, part: LayerField) -> Alarm:
        return Alarm.at(self._alarms, alarm_code(layer, part))

    def begin_at(self, row: int) -> None:
        """Have the kernels that are launched from now on report their first row in that one."""
        window = self.rows[row:]
        for view, to in (self._window, window), (self._alarms, window[:, RowField.ALARM, None]):
            view.set_(to.untyped_storage(), to.storage_offset(), to.shape, to.stride())

    def clear(self, num_rows: int) -> None:
        self._values[: self._first_row + num_rows * len(RowField)].zero_()

    def add(self, field: RowField, rows: Tensor, values: Tensor) -> None:
        """Add one value to that field of each of `rows`."""
        self.rows[:, field].index_add_(0, rows, values.long())

    def add_gathered(self, rows: Tensor, hidden: Tensor) -> None:
        """Hash the final hidden states of `rows`, as they came from their attention groups."""
        words = hidden.view(torch.int16)
        hashes = (words * column_factors(words.shape[1], words.device)).sum(1)
        self.add(RowField.FINGERPRINT, rows, hashes)
        self.layers[-1, LayerField.NORMED] += hashes.sum()


def with_known_answers(
    weight: PackedWeight, ops: Kernels, wrong: Tensor, alarm: Alarm
) -> PackedWeight:
    """Return the weight with its output sums, and with answers that its next use will record."""
    *matrices, rows, _ = weight.data.shape
    answers = wrong.new_zeros(*(matrices or [1]), -(-rows // ANSWER_TILE), 2)
    probe = _probe_row(weight.in_features, ops.dtype, wrong.device)
    known = KnownAnswers(answers, probe, wrong, ops.sum_outputs(weight), alarm)
    return replace(weight, known=known)


@lru_cache
def _probe_row(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Make a fixed row with no value near 0, so that every weight counts in its result."""
    values = torch.rand(size, generator=torch.Generator().manual_seed(0)) - 0.5
    return (values + values.sign()).to(device, dtype)
