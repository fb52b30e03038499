"""Turns a checkpoint's named tensors into norms, vectors and packed linear layers."""

from dataclasses import dataclass, replace
from itertools import accumulate, repeat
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
from lockstep.model.sharding import Shard

Config_co = TypeVar("Config_co", bound=TransformerConfig, covariant=True)


class WeightSlice(NamedTuple):
    """Some output rows of a linear layer, still on the host. `WeightReader.fuse` packs them."""

    weight: HostWeight
    bias: Tensor | None
    fraction: float = 1.0  # The part that these rows are of those that all ranks have for them.

    def shard(self, shard: Shard) -> "WeightSlice":
        """Keep this rank's rows."""
        weight = replace(self.weight, data=shard.of(self.weight.data))
        bias = None if self.bias is None else shard.of(self.bias)
        return WeightSlice(weight, bias, self.fraction * len(shard.own) / shard.units)

    def split(self, sizes: list[int]) -> list["WeightSlice"]:
        biases = repeat(None) if self.bias is None else self.bias.split(sizes)
        return list(map(WeightSlice, self.weight.split(sizes), biases, repeat(self.fraction)))

    def rope_last(self, head_dim: int, rope_dim: int) -> list["WeightSlice"]:
        """Move each head's first `rope_dim` rows to its end, where the MLA kernels rotate them."""
        parts = self.split([rope_dim, head_dim - rope_dim] * (len(self.weight) // head_dim))
        return [parts[index ^ 1] for index in range(len(parts))]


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

    def vector(self, name: str, size: int, shard: Shard | None = None) -> Tensor:
        """Read a vector onto the device as float32, or this rank's `shard` of it."""
        whole = self.host_tensor(name, size)
        return self.ops.pack_floats(shard.of(whole) if shard else whole)

    def norm(self, prefix: str, size: int | None = None, eps: float | None = None) -> Norm:
        """Read an RMS norm, which is over the hidden size unless `size` is given."""
        config = self.config
        weight = self.host_tensor(f"{prefix}.weight", size or config.hidden_size)
        return Norm(self.ops.pack_floats(weight + config.norm_offset), eps or config.rms_norm_eps)

    def norm_of_heads(self, prefix: str, size: int, heads: int) -> Norm:
        """Read an RMS norm whose weight all heads share. It never has the model's offset."""
        weight = self.host_tensor(f"{prefix}.weight", size).repeat(heads)
        return Norm(self.ops.pack_floats(weight), self.config.rms_norm_eps)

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
        return self.whole(prefix, sum(sizes), bias, in_features).split(sizes)

    def whole(
        self, prefix: str, out_features: int, bias: bool = False, in_features: int | None = None
    ) -> WeightSlice:
        """Read a linear layer as a single slice, to be fused with others."""
        weight = self.host_weight(prefix, out_features, in_features or self.config.hidden_size)
        biases = self.host_tensor(f"{prefix}.bias", out_features) if bias else None
        return WeightSlice(weight, biases)

    def fuse(self, slices: list[WeightSlice]) -> PackedWeight:
        """Pack slices that take the same input into one weight, with their outputs in order."""
        bias = None
        if any(part.bias is not None for part in slices):
            bias = torch.cat([torch.zeros(len(w)) if b is None else b for w, b, _ in slices])
        return _with_whole_rows(self.ops.pack(*(part.weight for part in slices), bias=bias), slices)

    def batched(self, blocks: list[HostWeight], shard: Shard) -> PackedWeight:
        """Pack this rank's matrices for `batched_gemm`. `blocks` are its `shard` of them."""
        return replace(self.ops.pack_batched(blocks), whole_rows=shard.units * len(blocks[0]))

    def linear(
        self, prefix: str, out_features: int, in_features: int, bias: bool = False
    ) -> PackedWeight:
        """Read a linear layer onto the device."""
        return self.fuse([self.whole(prefix, out_features, bias, in_features)])


def _with_whole_rows(packed: PackedWeight, slices: list[WeightSlice]) -> PackedWeight:
    """Set `whole_rows` in each part of a weight that was packed from those slices."""
    count = list(accumulate(len(each.weight) for each in slices)).index(packed.out_features) + 1
    whole_rows = round(sum(len(each.weight) / each.fraction for each in slices[:count]))
    rest = packed.next_part and _with_whole_rows(packed.next_part, slices[count:])
    return replace(packed, whole_rows=whole_rows, next_part=rest)
