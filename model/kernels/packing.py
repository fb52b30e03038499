"""How a back end takes weights onto its device. Nothing else allocates them."""

from collections.abc import Callable

import torch
from torch import Tensor

from model.errors import ModelError
from model.kernels.types import Experts, Matrix

# A vocabulary's rows are read this many at a time, so that few of the file's pages are resident.
PIECE_ROWS = 2048


class Packer:
    panel = 1  # A matrix's rows are padded to a multiple of this, and laid out panel by panel.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Memory that lasts as long as the model."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def floats(self, values: Tensor) -> Tensor:
        return self.empty(*values.shape, dtype=torch.float32).copy_(values)

    def table(self, rows: int, width: int, read: Callable[[slice], Tensor]) -> Tensor:
        table = self.empty(rows, width, dtype=self.dtype)
        for piece in _pieces(rows):
            table[piece].copy_(read(piece))
        return table

    def pack(self, *parts: Tensor, bias: Tensor | None = None) -> Matrix:
        """The parts are [outputs, inputs] and on the host. Their outputs go end to end."""
        outputs, inputs = sum(len(part) for part in parts), parts[0].shape[1]
        data = self._allocate(1, outputs, inputs)[0]
        self._lay_out(data, list(parts))
        return Matrix(data, outputs, inputs, None if bias is None else self.floats(bias))

    def pack_in_pieces(self, outputs: int, inputs: int, read: Callable[[slice], Tensor]) -> Matrix:
        data = self._allocate(1, outputs, inputs)[0]
        for piece in _pieces(outputs):
            self._lay_out(data[piece], [read(piece)])
        return Matrix(data, outputs, inputs)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        outputs, inputs = gate.shape
        data = self._allocate(1, 2 * outputs, inputs)[0]
        self._lay_out(data, [gate], [up])
        return Matrix(data, outputs, inputs)

    def pack_experts(
        self, held: range, width: int, inner: int, read: Callable[[int], list[Tensor]]
    ) -> Experts:
        """`read` gives one expert's gate, up and down, so that only one is unpacked at a time."""
        gate_ups = self._allocate(len(held), 2 * inner, width)
        downs = self._allocate(len(held), width, inner)
        for index, expert in enumerate(held):
            gate, up, down = read(expert)
            self._lay_out(gate_ups[index], [gate], [up])
            self._lay_out(downs[index], [down])
        return Experts(gate_ups, downs, held, width, inner)

    def _allocate(self, count: int, rows: int, inputs: int) -> Tensor:
        if self.panel > 1 and inputs * self.dtype.itemsize % 4:
            raise ModelError(
                f"The native kernels take bf16 inputs in pairs, but a matrix has {inputs}. "
                "Use --dtype float32."
            )
        return self.empty(count, rows + -rows % self.panel, inputs, dtype=self.dtype)

    def _lay_out(self, data: Tensor, *weights: list[Tensor]) -> None:
        """One weight, or a gate and an up, each in parts."""
        parts = [part for weight in weights for part in weight]
        for rows, part in zip(data.split([len(part) for part in parts]), parts, strict=True):
            rows.copy_(part)


def _pieces(rows: int) -> list[slice]:
    return [slice(first, min(first + PIECE_ROWS, rows)) for first in range(0, rows, PIECE_ROWS)]
