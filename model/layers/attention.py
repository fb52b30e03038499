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
    RowScale,
)
from lockstep.model.layers.base import Mixer, Pools
from lockstep.model.layers.parallel import Gather, ParallelLinear
from lockstep.model.layers.rotary import rotary_table

# The kernels' vector loads may read this many values past the cache's last block.
CACHE_SLACK = 64


def value_columns(heads: AttentionConfig, qkv: Tensor) -> range:
    return range((heads.num_heads + heads.num_kv_heads) * heads.head_dim, qkv.shape[1])


@dataclass
class JointNorms:
    """Normalises all heads' queries together, and then their keys, so it needs the whole row."""

    ops: Kernels
    norms: tuple[Norm, Norm]
    parts: tuple[Gather, Gather]  # For the queries, and for the keys.

    def __call__(self, qkv: Tensor, metadata: AttentionMetadata) -> None:
        """Change this rank's queries and keys in place."""
        ops, first = self.ops, 0
        for norm, gather in zip(self.norms, self.parts, strict=True):
            own = gather.columns[gather.group.tp_rank]
            shard, first = qkv.narrow(1, first, len(own)), first + len(own)
            whole = gather(shard)
            ops.mla.norm_and_rope(whole[:, None], whole[:, None], norm, None, metadata)
            if whole is not shard:
                ops.rewrite(qkv, shard.copy_, whole[:, own.start : own.stop])

    def footprint(self) -> Footprint:
        return Footprint(launches=2) + self.parts[0].footprint() + self.parts[1].footprint()


@dataclass
class Attention(Mixer):
    """Grouped-query attention with RoPE, over this rank's heads."""

    ops: Kernels
    heads: AttentionConfig
    qkv: PackedWeight
    out: ParallelLinear
    norms: tuple[Norm, Norm] | None  # For each head's query and key.
    gate: PackedWeight | None = None  # The sigmoids of its outputs scale the attention's result.
    sinks: Tensor | None = None  # For each head, one more score in the softmax.
    joint_norms: JointNorms | None = None
    cache_scales: tuple[float, float] = (1.0, 1.0)  # Of the keys and the values.
    # Narrower values have this size. `qkv` and the cache pad them with zeros to that of the keys.
    value_dim: int | None = None
    value_scale: RowScale | None = None
    cache: KVCache = field(init=False)

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        ops = self.ops
        qkv = ops.linear(x, self.qkv)
        if self.joint_norms:
            self.joint_norms(qkv, metadata)
        if self.value_scale:
            values = value_columns(self.heads, qkv)
            ops.scale_columns(qkv, values, metadata.positions, self.value_scale)
        q = ops.store_kv(qkv, metadata, self.heads, self.norms, self.cache)
        attended = ops.attend(q, metadata, self.heads, self.cache, self.sinks, self.alarm)
        if self.value_dim:
            padded = attended.unflatten(1, (self.heads.num_heads, -1))[..., : self.value_dim]
            attended = ops.buffer("values", len(x), padded[0].numel(), ops.dtype)
            ops.mla.norm_and_rope(attended.view(padded.shape), padded, None, None, metadata)
        if self.gate:
            attended = ops.sigmoid_gate(attended, ops.linear(x, self.gate))
        return self.out(attended)

    def footprint(self) -> Footprint:
        heads, dtype = self.heads, self.ops.dtype
        attended = heads.num_heads * heads.head_dim
        head_bytes = 2 * heads.head_dim * self.ops.kv_dtype.itemsize + SUM_BYTES
        own = Footprint(
            token_bytes=heads.num_kv_heads * head_bytes,
            slack_bytes=CACHE_SLACK * self.ops.kv_dtype.itemsize,
            rotary_dim=heads.rotary_dim,
            launches=2 + bool(self.gate) + bool(self.value_dim) + bool(self.value_scale),
            gpu_row_bytes=attended * dtype.itemsize,
        )
        own += split_footprint(heads.num_heads, heads.head_dim, SEGMENT_KEYS)
        own += attention_footprint(2 * attended)
        own += buffer_footprint("attention", attended, dtype)
        if self.value_dim:
            own += buffer_footprint("values", heads.num_heads * self.value_dim, dtype)
        own += self.joint_norms.footprint() if self.joint_norms else Footprint()
        return own + gemm_footprint(self.qkv) + gemm_footprint(self.gate) + self.out.footprint()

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
