"""A checkpoint and a back end without values, for the dry run that sizes a model."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.model.kernels.types import SWIGLU, Activation, Experts
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.quantization.formats import FLOATS, HostWeight, WeightFormat

ZERO = torch.zeros(())


class MetaCheckpoint(Checkpoint):
    """Gives tensors that have a shape but no values, and records which were asked for.

    Each request is checked against the real checkpoint's `headers`, if those are at hand.
    `contains` answers whether a tensor that a checkpoint may or may not have is there. With the
    `types` that the headers have given before, a dry run can be repeated without them.
    """

    has_values = False

    def __init__(
        self,
        headers: Checkpoint | None,
        contains: Callable[[str], bool],
        types: dict[str, str] | None = None,
    ) -> None:
        self.types = types or {}
        self._headers = headers
        self._contains = contains
        self.requested: dict[str, tuple[int, ...]] = {}

    def __contains__(self, name: str) -> bool:
        return bool(self.dtype_of(name)) if self._headers else self._contains(name)

    def dtype_of(self, name: str) -> str | None:
        if self._headers and (found := self._headers.dtype_of(name)):
            self.types[name] = found
        return self.types.get(name)

    def check(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        if self._headers:
            self._headers.check(name, shape, dtypes)

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        part: int | slice = slice(None),
        dtypes: tuple[str, ...] = FLOATS,
    ) -> Tensor:
        self.check(name, shape, dtypes)
        self.requested[name] = shape
        # An expanded scalar is used because arithmetic on the meta device takes seconds to import.
        return ZERO.expand(shape)[part] if shape else ZERO


class SizeCounter(TorchKernels):
    """Counts the bytes of weights that a back end with this panel size would allocate."""

    def __init__(
        self, dtype: torch.dtype, panel: int, read_every_expert: bool, values_per_gather: int = 0
    ) -> None:
        super().__init__(torch.device("meta"), dtype)
        self.panel, self.values_per_gather = panel, values_per_gather
        self._read_every_expert = read_every_expert
        self.total_bytes = 0
        self.expert_bytes = 0  # The part of the total that is experts: one from each MoE layer.
        self.packing_bytes = 0  # The most host memory that packing any one weight takes.

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        tensor = super().empty(*shape, dtype=dtype)
        self.total_bytes += tensor.nbytes
        return tensor

    def pack_routing_table(self, name: str, ids: Tensor, count: int) -> Tensor:
        return self.empty(*ids.shape, dtype=torch.int32)

    def pack_experts(
        self,
        shard: range,
        read: Callable[[int], list[HostWeight]],
        activation: Activation = SWIGLU,
        read_biases: Callable[[int], list[Tensor]] | None = None,
    ) -> Experts:
        """Count only the last expert, whose size stands for them all."""
        if self._read_every_expert:
            for expert in shard[:-1]:
                read(expert)
        before = self.total_bytes
        experts = super().pack_experts(shard[-1:], read, activation, read_biases)
        self.expert_bytes += self.total_bytes - before
        return experts

    def pack_slices(
        self, shard: range, weights: list[HostWeight], size: int, activation: Activation
    ) -> Experts:
        """Count one slice, and the whole MLP that the host holds while it cuts them."""
        # Plain values have the file's type, which may be wider than the model's.
        whole = sum(weight.data.numel() * weight.data.itemsize for weight in weights)
        self.packing_bytes = max(self.packing_bytes, 2 * whole)
        return super().pack_slices(shard[:1], weights, size, activation)

    def _quantize(self, weight: HostWeight, fmt: WeightFormat) -> HostWeight:
        # The host holds the weight three times: mapped from its file, as quantised pieces, and
        # with those pieces joined. That is at most 7 bytes for each value.
        self.packing_bytes = max(self.packing_bytes, len(weight) * weight.in_features * 7)
        return HostWeight.placeholder(len(weight), weight.in_features, fmt)

    def _lay_out(self, data: Tensor, *weights: list[HostWeight]) -> None:
        # The host holds the weight as mapped from its file, and again fused or converted. A
        # quantised weight has a third copy, in which its values are joined with their scales.
        copies = 3 if weights[0][0].format.quantized else 2
        self.packing_bytes = max(self.packing_bytes, data.nbytes * copies)
