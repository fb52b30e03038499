"""How a back end takes weights onto its device. Nothing else allocates them."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from model.errors import ModelError
from model.kernels.types import Experts, PackedWeight
from model.quantization.formats import INT8, PLAIN, HostWeight, WeightFormat

# A vocabulary's rows are read this many at a time, so that few of the file's pages are resident.
PIECE_ROWS = 2048
QUANTISED_AT_ONCE = 1 << 17


class Packer:
    panel = 1  # A matrix's rows are padded to a multiple of this, and laid out panel by panel.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.int8 = False  # Whether to quantise the matrices that are not quantised yet.

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Memory that lasts as long as the model."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pack_floats(self, values: Tensor) -> Tensor:
        return self.empty(*values.shape, dtype=torch.float32).copy_(values)

    def pack_routing_table(self, name: str, ids: Tensor, count: int) -> Tensor:
        """Rows of different numbers below `count`. Kernels index by them without a check."""
        ordered = ids.sort(1).values
        if ordered.min() < 0 or ordered.max() >= count or (ordered.diff(dim=1) == 0).any():
            raise ModelError(f"{name} must give each token different experts below {count}.")
        return self.empty(*ids.shape, dtype=torch.int32).copy_(ids)

    def pack_embedding(self, rows: int, width: int, read: Callable[[slice], Tensor]) -> Tensor:
        table = self.empty(rows, width, dtype=self.dtype)
        for piece in _pieces(rows):
            table[piece].copy_(read(piece))
        return table

    def pack(
        self, *parts: HostWeight, bias: Tensor | None = None, exact: bool = False
    ) -> PackedWeight:
        """The parts are on the host. Their outputs go end to end. `exact` keeps it out of int8."""
        parts = parts if exact else tuple(map(self._stored, parts))
        form, run = next(groupby(parts, lambda part: part.format))
        alike = list(run)
        outputs, inputs, rest = sum(map(len, alike)), parts[0].in_features, parts[len(alike) :]
        data = self._allocate(1, outputs, inputs, form)[0]
        self._lay_out(data, alike)
        mine = None if bias is None else self.pack_floats(bias[:outputs])
        later = None if bias is None else bias[outputs:]
        after = self.pack(*rest, bias=later, exact=exact) if rest else None
        return PackedWeight(data, outputs, inputs, form, mine, next_part=after)

    def pack_in_pieces(
        self, outputs: int, inputs: int, read: Callable[[slice], Tensor]
    ) -> PackedWeight:
        form = INT8 if self.int8 else PLAIN
        data = self._allocate(1, outputs, inputs, form)[0]
        for piece in _pieces(outputs):
            self._lay_out(data[piece], [self._stored(HostWeight.plain(read(piece)))])
        return PackedWeight(data, outputs, inputs, form)

    def pack_swiglu(
        self, gate: HostWeight, up: HostWeight, limit: float = math.inf
    ) -> PackedWeight:
        gate, up = self._stored(gate), self._stored(up)
        matrix = self._room(1, gate, up)
        self._fill(matrix, 0, gate, up)
        return replace(matrix, data=matrix.data[0], swiglu_limit=limit)

    def pack_batched(self, blocks: list[HostWeight]) -> PackedWeight:
        """Matrices of one shape, each for its own share of a row's inputs."""
        matrix = self._room(len(blocks), blocks[0])
        for index, block in enumerate(blocks):
            self._fill(matrix, index, block)
        return matrix

    def pack_experts(
        self, held: range, read: Callable[[int], list[HostWeight]], limit: float = math.inf
    ) -> Experts:
        """`read` gives one expert's gate, up and down, so that only one is unpacked at a time."""
        for index, expert in enumerate(held):
            gate, up, down = map(self._stored, read(expert))
            if not index:
                gate_ups, downs = self._room(len(held), gate, up), self._room(len(held), down)
            self._fill(gate_ups, index, gate, up)
            self._fill(downs, index, down)
        return Experts(replace(gate_ups, swiglu_limit=limit), downs, held)

    def _stored(self, weight: HostWeight) -> HostWeight:
        return self._in_int8(weight) if self.int8 and not weight.format.bits else weight

    def _in_int8(self, weight: HostWeight) -> HostWeight:
        """A few rows at a time, which stay in cache and take little memory."""
        rows = weight.data.split(max(QUANTISED_AT_ONCE // weight.in_features, 1))
        pieces = [HostWeight.plain(each).to_int8().data for each in rows]
        return HostWeight(torch.cat(pieces), weight.in_features, INT8)

    def _room(self, count: int, *like: HostWeight) -> PackedWeight:
        outputs, inputs, form = len(like[0]), like[0].in_features, like[0].format
        return PackedWeight(
            self._allocate(count, len(like) * outputs, inputs, form), outputs, inputs, form
        )

    def _fill(self, matrix: PackedWeight, index: int, *weights: HostWeight) -> None:
        assert all(weight.format == matrix.format for weight in weights)
        self._lay_out(matrix.data[index], *([weight] for weight in weights))

    def _allocate(self, count: int, rows: int, inputs: int, form: WeightFormat) -> Tensor:
        rows += -rows % self.panel
        paired = not form.integer and (form.bits or self.dtype is torch.bfloat16)
        if self.panel > 1 and inputs % 2 and paired:
            kind, cure = ("FP8", "--kernels torch") if form.bits else ("bf16", "--dtype float32")
            raise ModelError(
                f"The native kernels take {kind} inputs in pairs, but a matrix has {inputs}. "
                f"Use {cure}."
            )
        if form.bits:
            return self.empty(count, rows, form.row_bytes(inputs), dtype=torch.uint8)
        return self.empty(count, rows, inputs, dtype=self.dtype)

    def _lay_out(self, data: Tensor, *weights: list[HostWeight]) -> None:
        """One weight, or a gate and an up, each in parts."""
        parts = [part for weight in weights for part in weight]
        for rows, part in zip(data.split([len(part) for part in parts]), parts, strict=True):
            rows.copy_(part.data)


def _pieces(rows: int) -> list[slice]:
    return [slice(first, min(first + PIECE_ROWS, rows)) for first in range(0, rows, PIECE_ROWS)]
