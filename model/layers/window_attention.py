"""Grouped-query attention over a short sliding window, which takes no KV blocks."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.footprint import Footprint, gemm_footprint
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.mla_types import RoPE, Window
from lockstep.model.kernels.types import SUM_BYTES, AttentionConfig, PackedWeight, RowScale
from lockstep.model.layers.attention import value_columns
from lockstep.model.layers.base import Pools
from lockstep.model.layers.mla import BufferedMixer
from lockstep.model.layers.parallel import ParallelLinear


@dataclass
class WindowAttention(BufferedMixer):
    """Keeps a sequence's last keys and values in a ring buffer, which is its recurrent state.

    So its memory does not grow with the context. Every snapshot copies the whole ring, which is why
    a long window is left to `Attention`.
    """

    ops: Kernels
    heads: AttentionConfig
    qkv: PackedWeight
    rope: RoPE
    sinks: Tensor | None
    out: ParallelLinear
    value_dim: int
    value_scale: RowScale | None = None
    rings: Tensor = field(init=False)  # [states, window, each KV head's value and key]
    sums: Tensor = field(init=False)  # [states, window]
    drafted: Tensor = field(init=False)  # The drafts' entries, kept to replay them.

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        assert metadata.recurrent
        ops, mla, heads, dim = self.ops, self.ops.mla, self.heads, self.heads.head_dim
        queries, entries, attended = self._buffers(len(x)).values()
        qkv = ops.linear(x, self.qkv)
        values = value_columns(heads, qkv)
        if self.value_scale:
            ops.scale_columns(qkv, values, metadata.positions, self.value_scale)
        q, k = qkv[:, : values.start].unflatten(1, (-1, dim)).tensor_split([heads.num_heads], 1)
        v = qkv[:, values.start :].unflatten(1, (-1, self.value_dim))
        mla.norm_and_rope(queries, q, None, self.rope, metadata)
        mla.norm_and_rope(entries[..., :-dim], v, None, None, metadata)
        mla.norm_and_rope(entries[..., -dim:], k, None, self.rope, metadata)

        window = Window(entries.flatten(1), self.rings, heads.num_kv_heads)
        mla.attend(
            attended,
            queries,
            heads.scale,
            metadata,
            None,
            window=window,
            sinks=self.sinks,
            alarm=self.alarm,
        )
        mla.update_ring(self.rings, window.step_rows, metadata.recurrent, self.sums, self.alarm)
        if (rows := metadata.replay_rows) is not None:
            ops.copy_rows(self.drafted, window.step_rows, rows)
        return self.out(attended.flatten(1))

    @property
    def _row_size(self) -> int:
        return self.heads.num_kv_heads * (self.value_dim + self.heads.head_dim)

    def _describe_buffers(self) -> dict[str, tuple[int, int]]:
        heads, dim = self.heads, self.heads.head_dim
        return {
            "queries": (heads.num_heads, dim),
            "entry": (heads.num_kv_heads, self.value_dim + dim),
            "attention": (heads.num_heads, self.value_dim),
        }

    def footprint(self) -> Footprint:
        row_bytes = self._row_size * self.ops.dtype.itemsize
        window_bytes = self.heads.window * (row_bytes + SUM_BYTES)
        own = Footprint(recurrent_layers=1, window_bytes=window_bytes, replay_bytes=row_bytes)
        own += Footprint(launches=5 + bool(self.value_scale))
        return own + super().footprint() + gemm_footprint(self.qkv) + self.out.footprint()

    def allocate(self, pools: Pools) -> None:
        # Positions tell which rows of a ring are valid, so it is left unwritten.
        ops, size = self.ops, self._row_size
        self.rings = ops.empty(pools.states, self.heads.window, size, dtype=ops.dtype)
        self.sums = self.rings.new_zeros(self.rings.shape[:2], dtype=torch.int32)
        self.drafted = self.rings.new_zeros(pools.replay_rows, size)

    def commit(self, metadata: RecurrentMetadata) -> None:
        self.ops.mla.update_ring(self.rings, self.drafted, metadata, self.sums, self.alarm)

    def stored(self, block: int, state: int) -> list[Tensor]:
        return [self.rings[state]]
