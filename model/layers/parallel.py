"""Joins what the ranks of a replica have computed, each for its own heads or columns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.collectives.group import Group
from lockstep.model.footprint import Footprint, buffer_footprint, gemm_footprint
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import SHARD_HEADER, PackedWeight


@dataclass(frozen=True, slots=True)
class Gather:
    """An all-gather of columns. Each shard's checksum shows who sent or received wrong bytes."""

    ops: Kernels
    group: Group
    columns: tuple[range, ...]  # Of each rank.
    dtype: torch.dtype
    name: str = "gathered"  # Of its result's buffer.

    def __call__(self, shard: Tensor) -> Tensor:
        """Return whole rows, given this rank's columns of them."""
        ops, columns, rows = self.ops, self.columns, len(shard)
        if len(columns) == 1:
            return shard
        packed = ops.buffer("shards", rows, self._packed_bytes, torch.uint8)
        packed, own = packed.view(len(columns), rows, -1), self.group.tp_rank
        ops.pack_shard(packed[own], shard)
        ops.call(self.group.gather_shards, packed)
        out = ops.buffer(self.name, rows, columns[-1].stop, self.dtype)
        ops.unpack_shards(out, packed, columns, own)
        return out

    @property
    def _packed_bytes(self) -> int:
        """Those of one row, in all shards together."""
        widest = len(self.columns[-1]) * self.dtype.itemsize
        return len(self.columns) * (SHARD_HEADER + widest + -widest % SHARD_HEADER)

    def footprint(self) -> Footprint:
        if len(self.columns) == 1:
            return Footprint()
        own = Footprint(gathered_bytes=(self._packed_bytes,), launches=2)
        own += buffer_footprint("shards", self._packed_bytes, torch.uint8)
        return own + buffer_footprint(self.name, self.columns[-1].stop, self.dtype)


@dataclass(frozen=True, slots=True)
class ParallelLinear:
    """A linear layer of which each rank computes some outputs, and all get the whole result."""

    ops: Kernels
    weight: PackedWeight
    outputs: Gather
    inputs: Gather | None = None  # Set where each rank has only some of the inputs.

    def __call__(self, x: Tensor) -> Tensor:
        return self.outputs(self.ops.linear(self.inputs(x) if self.inputs else x, self.weight))

    def footprint(self) -> Footprint:
        own = self.inputs.footprint() if self.inputs else Footprint()
        return own + gemm_footprint(self.weight) + self.outputs.footprint()
