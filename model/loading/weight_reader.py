"""Turns a checkpoint's named tensors into norms, vectors and packed linear layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from lockstep.model.config import TransformerConfig
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.mla_types import RoPE
from lockstep.model.kernels.types import (
    Norm,
    PackedWeight,
    Rotary,
)
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.quantization.formats import HostWeight
from lockstep.model.quantization.readers import (
    has_weight,
    read_stacked_weight,
    read_weight,
)
from lockstep.model.quantization.schemes import QuantizationConfig

Config_co = TypeVar("Config_co", bound=TransformerConfig, covariant=True)


class WeightSlice(NamedTuple):
    """Some output rows of a linear layer, still on the host. `WeightReader.fuse` packs them."""

    weight: HostWeight
    bias: Tensor | None


@dataclass
class WeightReader(Generic[Config_co]):
    """Reads tensors by name, checks their shapes, and has `ops` pack them onto the device.

    A `prefix` is a module's name in the checkpoint, such as "model.layers.0.self_attn".
    """

    checkpoint: Checkpoint
    config: Config_co
    ops: Kernels

    # Small tensors.

    def host_tensor(self, name: str, *shape: int) -> Tensor:
        """Read a small tensor as float32, and leave it on the host."""
        return self.checkpoint.read(name, shape).float()

    def vector(self, name: str, size: int) -> Tensor:
        """Read a vector onto the device, as float32."""
        return self.ops.pack_floats(self.host_tensor(name, size))

    def norm(self, prefix: str, size: int | None = None, eps: float | None = None) -> Norm:
        """Read an RMS norm, which is over the hidden size unless `size` is given."""
        config = self.config
        weight = self.host_tensor(f"{prefix}.weight", size or config.hidden_size)
        return Norm(self.ops.pack_floats(weight + config.norm_offset), eps or config.rms_norm_eps)

    def rope(self, rotary: Rotary, interleaved: bool = True) -> RoPE:
        """Put RoPE's frequencies on the device, as the MLA kernels take them."""
        frequencies = self.ops.pack_floats(torch.tensor(rotary.frequencies))
        return RoPE(frequencies, rotary.magnitude, interleaved)

    # Linear layers.

    @property
    def scale_block(self) -> tuple[int, int]:
        """The out and in features that share one scale, where a weight is stored in FP8."""
        return self._quantization.block

    @property
    def _quantization(self) -> QuantizationConfig:
        return self.config.quantization_config or QuantizationConfig()

    def has_linear(self, prefix: str) -> bool:
        """Return whether the checkpoint has that linear layer, in any format."""
        return has_weight(self.checkpoint, prefix)

    def host_weight(
        self, prefix: str, out_features: int, in_features: int, rows: range | None = None
    ) -> HostWeight:
        """Read a linear layer's weight, or some `rows` of it, in whichever format it is stored."""
        shape = (out_features, in_features)
        return read_weight(self.checkpoint, prefix, shape, self._quantization, rows)

    def stacked_weight(
        self, name: str, shape: tuple[int, int, int], expert: int, inputs_first: bool = False
    ) -> HostWeight:
        """Read one expert's part of a weight of [experts, out features, in features]."""
        return read_stacked_weight(
            self.checkpoint, name, shape, expert, self._quantization, inputs_first
        )

    def slices(
        self, prefix: str, sizes: list[int], bias: bool = False, in_features: int | None = None
    ) -> list[WeightSlice]:
        """Read a linear layer and split its outputs. `in_features` defaults to the hidden size."""
        weight = self.host_weight(prefix, sum(sizes), in_features or self.config.hidden_size)
        biases: Iterable[Tensor | None] = repeat(None)
        if bias:
            biases = self.host_tensor(f"{prefix}.bias", sum(sizes)).split(sizes)
        return list(map(WeightSlice, weight.split(sizes), biases))

    def whole(
        self, prefix: str, out_features: int, bias: bool = False, in_features: int | None = None
    ) -> WeightSlice:
        """Read a linear layer as a single slice, to be fused with others."""
        return self.slices(prefix, [out_features], bias, in_features)[0]

    def fuse(self, slices: list[WeightSlice]) -> PackedWeight:
        """Pack slices that take the same input into one weight, with their outputs in order."""
        bias = None
        if any(part.bias is not None for part in slices):
            bias = torch.cat([torch.zeros(len(w)) if b is None else b for w, b in slices])
        return self.ops.pack(*(part.weight for part in slices), bias=bias)

    def linear(
        self, prefix: str, out_features: int, in_features: int, bias: bool = False
    ) -> PackedWeight:
        """Read a linear layer onto the device."""
        return self.fuse([self.whole(prefix, out_features, bias, in_features)])
