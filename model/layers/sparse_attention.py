"""DeepSeek Sparse Attention (DSA): MLA over only the positions that an indexer selects."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata
from lockstep.model.footprint import (
    Footprint,
    attention_footprint,
    buffer_footprint,
    gemm_footprint,
)
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.mla_types import INDEX_SCORES, PagedEntries, RoPE
from lockstep.model.kernels.types import SUM_BYTES, Alarm, Norm, PackedWeight
from lockstep.model.layers.base import Pools
from lockstep.model.layers.mla import LatentAttention, allocate_pages


@dataclass
class Indexer:
    """A small attention of its own, whose scores choose each row's `top_k` positions.

    Its keys keep the model's dtype in an FP8 cache too, because rounding would change the choice.
    """

    ops: Kernels
    down: PackedWeight  # Gives the key, followed by each head's weight in the score.
    query_up: PackedWeight  # From the main attention's query latent.
    key_norm: Norm
    rope: RoPE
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
        key = ops.buffer("index key", rows, dim, ops.dtype)
        ops.mla.norm_and_rope(key[:, None], down[:, None, :dim], self.key_norm, self.rope, metadata)
        ops.mla.store_entries(self.pages, key, metadata)

        up = ops.linear(query_latent, self.query_up).unflatten(1, (-1, dim))
        queries = ops.buffer("index queries", rows, up[0].numel(), ops.dtype).view(up.shape)
        ops.mla.norm_and_rope(queries, up, None, self.rope, metadata)
        selected = ops.buffer("selected", rows, self.top_k, torch.int32)
        self.selected[metadata.first_row > 0] = selected
        ops.mla.select_entries(selected, queries, down[:, dim:], self.pages, metadata, alarm)

    @property
    def _dim(self) -> int:
        return len(self.key_norm.weight)

    def footprint(self) -> Footprint:
        dtype, query_size = self.ops.dtype, self.query_up.total_out_features
        token_bytes = self._dim * dtype.itemsize + SUM_BYTES
        own = Footprint(token_bytes=token_bytes, fixed_bytes=4 * INDEX_SCORES, launches=5)
        own += attention_footprint(query_size)
        own += buffer_footprint("index key", self._dim, dtype)
        own += buffer_footprint("index queries", query_size, dtype)
        own += buffer_footprint("selected", self.top_k, torch.int32)
        return own + gemm_footprint(self.down, "index down") + gemm_footprint(self.query_up)

    def allocate(self, pools: Pools) -> None:
        self.pages = allocate_pages(pools, self._dim, self.ops.dtype, self.ops.device)


@dataclass
class SparseAttention(LatentAttention):
    """MLA with an indexer. A layer that does not own it uses the choice of an earlier layer."""

    indexer: Indexer
    owns_indexer: bool

    def _select(self, x: Tensor, buffers: dict[str, Tensor], metadata: AttentionMetadata) -> Tensor:
        if self.owns_indexer:
            self.indexer.run(x, buffers["query latent"][:, 0], metadata, self.alarm)
        return self.indexer.selected[metadata.first_row > 0]

    def _split_footprint(self, max_keys: int | None = None) -> Footprint:
        return super()._split_footprint(self.indexer.top_k)

    def footprint(self) -> Footprint:
        # The attention itself reads a fixed number of entries, however long the context is.
        own = replace(super().footprint(), attention_flops=0, layer_attention_flops=0)
        return own + self.indexer.footprint() if self.owns_indexer else own

    def allocate(self, pools: Pools) -> None:
        super().allocate(pools)
        if self.owns_indexer:
            self.indexer.allocate(pools)

    def stored(self, block: int, state: int) -> list[Tensor]:
        keys = [self.indexer.pages.in_block(block)] if self.owns_indexer else []
        return super().stored(block, state) + keys
