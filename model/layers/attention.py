"""The layers that carry something from token to token. Each kind keeps its own state."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from model.batch import Rows, Scan
from model.footprint import Footprint, buffer, product
from model.kernels.reference.ops import Kernels
from model.kernels.types import Heads, KVCache, Matrix, Norm
from model.layers.base import Mixer, Pools
from model.layers.rotary import rotary_table

# Vector loads may run this many values past the last block.
CACHE_SLACK = 64


@dataclass
class Attention(Mixer):
    repeatable = True

    ops: Kernels
    heads: Heads
    qkv: Matrix
    out: Matrix
    norms: tuple[Norm, Norm] | None
    gate: Matrix | None = None
    cache: KVCache = field(init=False)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        ops = self.ops
        mixed = ops.attention(ops.linear(x, self.qkv), rows, self.heads, self.norms, self.cache)
        if self.gate:
            mixed = ops.gate(mixed, ops.linear(x, self.gate))
        return ops.linear(mixed, self.out)

    def footprint(self) -> Footprint:
        heads, dtype = self.heads, self.ops.dtype
        own = Footprint(
            token_bytes=2 * heads.kv * heads.dim * dtype.itemsize,
            slack_bytes=CACHE_SLACK * dtype.itemsize,
            rotary_dim=heads.rotary_dim,
            card_bytes=self.out.inputs * dtype.itemsize,
            # A small step keeps a partial result for each 256 keys of each of its 16 rows.
            split_bytes=self.out.inputs // 3,
        )
        own += buffer("attention", self.out.inputs, dtype)
        return own + product(self.qkv) + product(self.gate) + product(self.out)

    def allocate(self, pools: Pools) -> None:
        """Nothing is written, so on the host a block costs memory only once it is used."""
        heads, ops = self.heads, self.ops
        shape = torch.Size((2, pools.blocks + 1, heads.kv, pools.block_size, heads.dim))
        storage = torch.empty(shape.numel() + CACHE_SLACK, dtype=ops.dtype, device=ops.device)
        keys, values = storage[: shape.numel()].view(shape)
        rotary = rotary_table(heads.rotary, pools.positions, ops.device)
        self.cache = KVCache(keys, values, rotary, pools.block_size)

    def commit(self, scan: Scan) -> None:
        """Nothing attends to a rejected row, and the next step overwrites it."""

    def disturb(self, block: int, state: int) -> None:
        self.cache.keys[block].neg_()
        self.cache.values[block].neg_()
