"""DeepSeek Sparse Attention (DSA): MLA over only the positions that an indexer selects."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.footprint import (
    Footprint,
    attention_footprint,
    buffer_footprint,
    gemm_footprint,
)
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.mla_types import INDEX_SCORES, Compressor, PagedEntries, RoPE
from lockstep.model.kernels.types import SUM_BYTES, Alarm, Norm, PackedWeight
from lockstep.model.layers.base import Pools
from lockstep.model.layers.mla import LatentAttention, allocate_pages


@dataclass
class Indexer:
    """A small attention of its own, whose scores choose each row's `top_k` pools of positions.

    Its keys keep the model's dtype in an FP8 cache too, because rounding would change the choice.
    """

    ops: Kernels
    down: PackedWeight  # Gives the key, followed by each head's weight in the score.
    query_up: PackedWeight  # From the main attention's query latent.
    key_norm: Norm
    rope: RoPE | None
    top_k: int
    pages: PagedEntries = field(init=False)
    # Its last choices, of [rows, top_k], by whether they were for a step's second half.
    selected: dict[bool, Tensor] = field(init=False, default_factory=dict)

    def run(
        self, x: Tensor, query_latent: Tensor, metadata: AttentionMetadata, alarm: Alarm | None
    ) -> None:
        """Cache the rows' keys, and set `selected`."""
        ops, rows, dim = self.ops, len(x), self._dim
        down = ops.linear(x, self.down, "index down")
        self._cache_keys(down, metadata, alarm)

        up = ops.linear(query_latent, self.query_up).unflatten(1, (-1, dim))
        queries = ops.buffer("index queries", rows, up[0].numel(), ops.dtype).view(up.shape)
        ops.mla.norm_and_rope(queries, up, None, self.rope, metadata)
        selected = ops.buffer("selected", rows, self.top_k, torch.int32)
        self.selected[metadata.first_row > 0] = selected
        weights = down[:, -up.shape[1] :]
        ops.mla.select_entries(selected, queries, weights, self.pages, metadata, alarm)

    def _cache_keys(self, down: Tensor, metadata: AttentionMetadata, alarm: Alarm | None) -> None:
        ops, dim = self.ops, self._dim
        key = ops.buffer("index key", len(down), dim, ops.dtype)
        ops.mla.norm_and_rope(key[:, None], down[:, None, :dim], self.key_norm, self.rope, metadata)
        ops.mla.store_entries(self.pages, key, metadata)

    @property
    def pool_size(self) -> int:
        """The positions that share a key."""
        return 1

    @property
    def _dim(self) -> int:
        return len(self.key_norm.weight)

    def footprint(self) -> Footprint:
        dtype, query_size = self.ops.dtype, self.query_up.total_out_features
        own = self._keys_footprint(self._dim * dtype.itemsize + SUM_BYTES)
        own += Footprint(fixed_bytes=4 * INDEX_SCORES, launches=5)
        own += attention_footprint(query_size // self.pool_size)
        own += buffer_footprint("index queries", query_size, dtype)
        own += buffer_footprint("selected", self.top_k, torch.int32)
        return own + gemm_footprint(self.down, "index down") + gemm_footprint(self.query_up)

    def _keys_footprint(self, key_bytes: int) -> Footprint:
        own = buffer_footprint("index key", self._dim, self.ops.dtype)
        return own + Footprint(token_bytes=key_bytes)

    def allocate(self, pools: Pools) -> None:
        ops = self.ops
        self.pages = allocate_pages(pools, self._dim, ops.dtype, ops.device, self.pool_size)

    def commit(self, metadata: RecurrentMetadata, alarm: Alarm | None) -> None:
        """Do nothing: a key that a rejected row wrote is not read until it is written again."""

    def stored(self, block: int, state: int) -> list[Tensor]:
        return [self.pages.in_block(block)]


@dataclass
class PooledIndexer(Indexer):
    """Caches one key for each pool of tokens: the mean of theirs, weighted by a softmax of gates.

    `down` gives a gate for each of a key's values, after the key. The open pool's keys and gates
    are recurrent state.
    """

    compressor: Compressor
    rings: Tensor = field(init=False)  # [states, pool size, a key and its gates]
    sums: Tensor = field(init=False)  # [states, pool size]
    drafted: Tensor = field(init=False)  # The drafts' keys and gates, kept to replay them.

    def _cache_keys(self, down: Tensor, metadata: AttentionMetadata, alarm: Alarm | None) -> None:
        assert metadata.recurrent
        ops, mla, dim = self.ops, self.ops.mla, self._dim
        rows = ops.buffer("index key", len(down), 2 * dim, torch.float32)
        keys, gates = rows[:, None].chunk(2, 2)
        mla.norm_and_rope(keys, down[:, None, :dim], self.key_norm, self.rope, metadata)
        mla.norm_and_rope(gates, down[:, None, dim : 2 * dim], None, None, metadata)
        mla.compress(rows, self.rings, self.compressor, self.pages, metadata)
        mla.update_ring(self.rings, rows, metadata.recurrent, self.sums, alarm)
        if (replay_rows := metadata.replay_rows) is not None:
            ops.copy_rows(self.drafted, rows, replay_rows)

    @property
    def pool_size(self) -> int:
        return self.compressor.bias.shape[0]

    def _keys_footprint(self, key_bytes: int) -> Footprint:
        row_bytes = 2 * self._dim * torch.float32.itemsize
        return buffer_footprint("index key", 2 * self._dim, torch.float32) + Footprint(
            compressed_entries=((self.pool_size, key_bytes),),
            recurrent_layers=1,
            window_bytes=self.pool_size * (row_bytes + SUM_BYTES),
            replay_bytes=row_bytes,
            launches=2,
        )

    def allocate(self, pools: Pools) -> None:
        super().allocate(pools)
        shape = pools.states, self.pool_size, 2 * self._dim
        self.rings = self.ops.empty(*shape, dtype=torch.float32).zero_()
        self.sums = self.rings.new_zeros(shape[:2], dtype=torch.int32)
        self.drafted = self.rings.new_zeros(pools.replay_rows, shape[2])

    def commit(self, metadata: RecurrentMetadata, alarm: Alarm | None) -> None:
        self.ops.mla.update_ring(self.rings, self.drafted, metadata, self.sums, alarm)

    def stored(self, block: int, state: int) -> list[Tensor]:
        return [self.rings[state], *super().stored(block, state)]


@dataclass
class SparseAttention(LatentAttention):
    """MLA with an indexer. A layer that does not own it uses the choice of an earlier layer."""

    indexer: Indexer
    owns_indexer: bool

    def _select(self, x: Tensor, buffers: dict[str, Tensor], metadata: AttentionMetadata) -> Tensor:
        if self.owns_indexer:
            self.indexer.run(x, buffers["query latent"][:, 0], metadata, self.alarm)
        return self.indexer.selected[metadata.first_row > 0]

    @property
    def _pool_size(self) -> int:
        return self.indexer.pool_size

    def _split_footprint(self, max_keys: int | None = None) -> Footprint:
        return super()._split_footprint((self.indexer.top_k + 1) * self._pool_size - 1)

    def footprint(self) -> Footprint:
        # The attention itself reads a fixed number of entries, however long the context is.
        own = replace(super().footprint(), attention_flops=0, layer_attention_flops=0)
        return own + self.indexer.footprint() if self.owns_indexer else own

    def allocate(self, pools: Pools) -> None:
        super().allocate(pools)
        if self.owns_indexer:
            self.indexer.allocate(pools)

    def commit(self, metadata: RecurrentMetadata) -> None:
        if self.owns_indexer:
            self.indexer.commit(metadata, self.alarm)

    def stored(self, block: int, state: int) -> list[Tensor]:
        keys = self.indexer.stored(block, state) if self.owns_indexer else []
        return super().stored(block, state) + keys
