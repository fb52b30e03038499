"""Grouped-query attention over a paged KV cache."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.footprint import (
    Footprint,
    attention_footprint,
    buffer_footprint,
    gemm_footprint,
    split_footprint,
)
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import (
    SEGMENT_KEYS,
    SUM_BYTES,
    AttentionConfig,
    KVCache,
    Norm,
    PackedWeight,
)
from lockstep.model.layers.base import Mixer, Pools
from lockstep.model.layers.rotary import rotary_table

# The kernels' vector loads may read this many values past the cache's last block.
CACHE_SLACK = 64


@dataclass
class Attention(Mixer):
    """Grouped-query attention with RoPE. Every rank holds all of its heads."""

    recordable = True

    ops: Kernels
    heads: AttentionConfig
    qkv: PackedWeight
    out: PackedWeight
    norms: tuple[Norm, Norm] | None  # For queries and keys: of each head, or of all at once.
    gate: PackedWeight | None = None  # The sigmoids of its outputs scale the attention's result.
    sinks: Tensor | None = None  # For each head, one more score in the softmax.
    cache_scales: tuple[float, float] = (1.0, 1.0)  # Of the keys and the values.
    cache: KVCache = field(init=False)

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        ops = self.ops
        qkv, norms = ops.linear(x, self.qkv), self.norms
        if norms and len(norms[0].weight) > self.heads.head_dim:
            sizes = [len(norm.weight) for norm in norms]
            for part, norm in zip(qkv[:, None, : sum(sizes)].split(sizes, 2), norms, strict=True):
                ops.mla.norm_and_rope(part, part, norm, None, metadata)
            norms = None
        q = ops.store_kv(qkv, metadata, self.heads, norms, self.cache)
        attended = ops.attend(q, metadata, self.heads, self.cache, self.sinks, self.alarm)
        if self.gate:
            attended = ops.sigmoid_gate(attended, ops.linear(x, self.gate))
        return ops.linear(attended, self.out)

    def footprint(self) -> Footprint:
        heads, dtype = self.heads, self.ops.dtype
        head_bytes = 2 * heads.head_dim * self.ops.kv_dtype.itemsize + SUM_BYTES
        own = Footprint(
            token_bytes=heads.num_kv_heads * head_bytes,
            slack_bytes=CACHE_SLACK * self.ops.kv_dtype.itemsize,
            rotary_dim=heads.rotary_dim,
            gpu_row_bytes=self.out.in_features * dtype.itemsize,
        )
        own += split_footprint(heads.num_heads, heads.head_dim, SEGMENT_KEYS)
        own += attention_footprint(2 * heads.num_heads * heads.head_dim)
        own += buffer_footprint("attention", self.out.in_features, dtype)
        return own + gemm_footprint(self.qkv) + gemm_footprint(self.gate) + gemm_footprint(self.out)

    def allocate(self, pools: Pools) -> None:
        # The cache is left unwritten, so that on a CPU a block costs memory only once it is used.
        heads, ops = self.heads, self.ops
        shape = torch.Size(
            (2, pools.blocks + 1, heads.num_kv_heads, pools.block_size, heads.head_dim)
        )
        storage = torch.empty(shape.numel() + CACHE_SLACK, dtype=ops.kv_dtype, device=ops.device)
        keys, values = storage[: shape.numel()].view(shape)
        rotary = rotary_table(heads.rotary, pools.positions, ops.device)
        sums = storage.new_empty(shape[1:-1], dtype=torch.int32)
        self.cache = KVCache(keys, values, rotary, pools.block_size, *self.cache_scales, sums)

    def commit(self, metadata: RecurrentMetadata) -> None:
        """Do nothing: no row attends to a rejected one, and the next step overwrites it."""

    def stored(self, block: int, state: int) -> list[Tensor]:
        return [self.cache.keys[block], self.cache.values[block]]

    def position_tables(self) -> list[Tensor]:
        return [self.cache.rotary] if self.heads.rotary_dim else []
