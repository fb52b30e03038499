"""A checkpoint and a back end without values, for the dry run that sizes a model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from model.kernels.reference.ops import TorchKernels
from model.kernels.types import Experts
from model.loading.checkpoint import FLOATS, Checkpoint
from model.quantization.formats import INT8, HostWeight, WeightFormat

ZERO = torch.zeros(())


class MetaCheckpoint(Checkpoint):
    """Tensors without values. It checks them against the headers, where those are at hand."""

    def __init__(self, headers: Checkpoint | None, has: Callable[[str], bool]) -> None:
        self._headers = headers
        self._has = has
        self.asked: dict[str, tuple[int, ...]] = {}

    def __contains__(self, name: str) -> bool:
        return self._has(name)

    def kind(self, name: str) -> str | None:
        return self._headers.kind(name) if self._headers else None

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        part: int | slice = slice(None),
        kinds: tuple[str, ...] = FLOATS,
    ) -> Tensor:
        if self._headers:
            self._headers.locate(name, shape, kinds)
        self.asked[name] = shape
        # Not on the meta device, whose arithmetic takes seconds to import.
        return ZERO.expand(shape)[part]

    def _coded(self, codes: Tensor, scales: Tensor, rows: int, form: WeightFormat) -> HostWeight:
        return _without_values(len(codes), codes.shape[1] * 8 // form.bits, form)


def _without_values(outputs: int, inputs: int, form: WeightFormat) -> HostWeight:
    return HostWeight(ZERO.byte().expand(outputs, form.row_bytes(inputs)), inputs, form)


class SizeCounter(TorchKernels):
    """Counts what a back end with this panel would allocate.

    If `thorough`, it asks for every expert.
    """

    def __init__(self, dtype: torch.dtype, panel: int, thorough: bool) -> None:
        super().__init__(torch.device("meta"), dtype)
        self.panel = panel
        self._thorough = thorough
        self.total = self.in_experts = self.packing_bytes = 0

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        tensor = super().empty(*shape, dtype=dtype)
        self.total += tensor.nbytes
        return tensor

    def pack_routing_table(self, name: str, ids: Tensor, count: int) -> Tensor:
        return self.empty(*ids.shape, dtype=torch.int32)

    def pack_experts(
        self, held: range, read: Callable[[int], list[HostWeight]], limit: float = math.inf
    ) -> Experts:
        """The last expert's size stands for them all."""
        for expert in held[:-1] if self._thorough else ():
            read(expert)
        before = self.total
        experts = super().pack_experts(held[-1:], read, limit)
        self.in_experts += self.total - before
        return experts

    def _in_int8(self, weight: HostWeight) -> HostWeight:
        # As it is mapped, in pieces, and joined.
        self.packing_bytes = max(self.packing_bytes, len(weight) * weight.in_features * 7)
        return _without_values(len(weight), weight.in_features, INT8)

    def _lay_out(self, data: Tensor, *weights: list[HostWeight]) -> None:
        # Mapped, and then joined or converted. Codes are joined with their scales too.
        self.packing_bytes = max(self.packing_bytes, data.nbytes * (3 if data.itemsize == 1 else 2))
