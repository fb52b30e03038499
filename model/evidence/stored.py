"""Known answers for all that a rank stores outside its experts and its LM head.

A GEMM checks its own matrix. The other tensors are hashed after each forward pass, so a bit that
had flipped by the time of its use is seen in that same step.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata
from lockstep.model.evidence.fields import LayerField, RowField
from lockstep.model.evidence.tables import Evidence, with_known_answers
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import KnownRows, PackedWeight
from lockstep.model.layers.moe import MoE
from lockstep.model.layers.stack import Stack
from lockstep.model.records import find_all

ROW_BYTES = 1024  # Of the table of small tensors, in which each begins a row.
ROWS_AT_ONCE = 1024  # The plain torch kernel copies the rows that it records.
# A GEMM's, and a count that every step changes.
NOT_HASHED = ("data", "known", "expert_load")


class StoredChecks:
    """Make this before any graph is captured, since it moves the small tensors into one table."""

    def __init__(self, stack: Stack, embedding: Tensor, evidence: Evidence) -> None:
        ops = self._ops = stack.ops
        self._by_layer, self._by_row = evidence.layers.view(-1), evidence.rows.view(-1)
        small: dict[int, tuple[Tensor, int]] = {}  # By id, since layers may share one.
        matrices: set[int] = set()
        for layer, field, part in _parts(stack):
            for weight in (w for w in find_all(PackedWeight, part) if id(w) not in matrices):
                matrices.add(id(weight))
                alarm = evidence.alarm(layer, field)
                known = with_known_answers(weight, ops, evidence.layers[layer, field, None], alarm)
                object.__setattr__(weight, "known", known.known)  # A drafter may share the weight.
            for tensor in find_all(Tensor, part, NOT_HASHED):
                small.setdefault(id(tensor), (tensor, layer * len(LayerField) + field))
        tensors, places = zip(*small.values(), strict=True)
        table, sizes = _move_into_one_table(tensors, ops.device)
        self._small_places = (
            torch.tensor(places).repeat_interleave(sizes).to(ops.device, torch.int32)
        )
        self._small_rows = _int32_range(len(table), ops)
        self._row_places = _int32_range(len(evidence.rows), ops) * len(RowField)
        self._row_places += RowField.ALARM
        mixers = (layer.mixer for layer in stack.layers if layer.mixer)
        by_position = {id(each): each for mixer in mixers for each in mixer.position_tables()}
        self._small, self._embedding, *self._by_position = (
            _record(each, ops) for each in (table, embedding, *by_position.values())
        )

    def __call__(self, metadata: AttentionMetadata) -> None:
        """Check the small tensors, and the rows of the other tables that a step has read."""
        check = self._ops.evidence.check_rows
        check(self._small, self._small_rows, self._by_layer, self._small_places)
        check(self._embedding, metadata.tokens, self._by_row, self._row_places)
        for table in self._by_position:
            check(table, metadata.positions, self._by_row, self._row_places)


def _parts(stack: Stack) -> Iterator[tuple[int, LayerField, Any]]:
    """Yield each layer's parts, with the field that says that they have changed."""
    for index, layer in enumerate(stack.layers):
        if layer.mixer:
            yield index, LayerField.WRONG_MIXER, (layer.mixer_norm, layer.mixer)
        if isinstance(mlp := layer.mlp, MoE):
            yield index, LayerField.WRONG_ROUTER, (mlp.router, mlp.routing)
            yield index, LayerField.WRONG_MLP, (mlp.shared, mlp.latent)
        else:
            yield index, LayerField.WRONG_MLP, mlp
        yield index, LayerField.WRONG_NORM, layer.mlp_norm
    yield len(stack.layers), LayerField.WRONG_NORM, stack.norm
    for index, connection in enumerate(stack.connections):  # Each goes with a norm.
        is_mixers = index % 2 == 0 and index < 2 * len(stack.layers)
        yield index // 2, LayerField.WRONG_MIXER if is_mixers else LayerField.WRONG_NORM, connection


@torch.inference_mode()
def _move_into_one_table(
    tensors: tuple[Tensor, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the table that the tensors are then views of, and the rows that each takes."""
    sizes = [-(-tensor.nbytes // ROW_BYTES) for tensor in tensors]
    table = torch.zeros(sum(sizes), ROW_BYTES, dtype=torch.uint8, device=device)
    for tensor, rows in zip(tensors, table.split(sizes), strict=True):
        place = rows.view(-1)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        tensor.set_(place.copy_(tensor))
    return table, torch.tensor(sizes)


def _record(table: Tensor, ops: Kernels) -> KnownRows:
    hashes = torch.zeros(len(table), dtype=torch.int64, device=ops.device)
    known = KnownRows(table.view(torch.int32), hashes)
    for indexes in _int32_range(len(table), ops).split(ROWS_AT_ONCE):
        ops.evidence.check_rows(known, indexes, hashes.new_zeros(1), torch.zeros_like(indexes))
    return known


def _int32_range(count: int, ops: Kernels) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=ops.device)
