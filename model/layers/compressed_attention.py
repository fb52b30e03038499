"""DeepSeek-V4's attention: a sliding window of tokens, and compressed entries for all before it."""

from abc import abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.footprint import (
    Footprint,
    attention_footprint,
    buffer_footprint,
    gemm_footprint,
    products_footprint,
    split_footprint,
)
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.mla_types import (
    INDEX_SCORES,
    LATENT_SEGMENT_KEYS,
    Compressor,
    RoPE,
    Window,
)
from lockstep.model.kernels.types import SUM_BYTES, Norm, PackedWeight
from lockstep.model.layers.base import Pools
from lockstep.model.layers.compressed_cache import (
    WINDOW,
    CacheShape,
    LayerCache,
    allocate_layer,
    plan_layer,
)
from lockstep.model.layers.mla import BufferedMixer, PagedMixer
from lockstep.model.layers.parallel import ParallelLinear


@dataclass(frozen=True)
class Projections:
    """The weights that every kind of DeepSeek-V4 attention layer has, for this rank's heads."""

    # Gives the queries' latent, the KV entry, each compressor's input, and the indexer's weights.
    down: PackedWeight
    up: PackedWeight  # From the queries' latent to the queries, then the indexer's queries.
    latent_norm: Norm
    query_norm: Norm
    entry_norm: Norm
    rope: RoPE
    sinks: Tensor  # [heads]
    grouped: PackedWeight  # The output's first projection: one matrix for each group of heads.
    out: ParallelLinear


@dataclass
class SharedKVAttention(BufferedMixer):
    """The projections around the attention itself, which a subclass supplies.

    One entry is both key and value for all heads. So the result carries the keys' RoPE, which has
    to be undone.
    """

    ops: Kernels
    weights: Projections

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        ops, norm_and_rope, w, rows = self.ops, self.ops.mla.norm_and_rope, self.weights, len(x)
        rank, heads, dim = w.up.in_features, len(w.sinks), len(w.entry_norm.weight)
        latent, entry, q, attended, grouped = self._buffers(rows).values()

        down = ops.linear(x, w.down, "down")
        norm_and_rope(latent, down[:, None, :rank], w.latent_norm, None, metadata)
        norm_and_rope(entry, down[:, None, rank : rank + dim], w.entry_norm, w.rope, metadata)
        up = ops.linear(latent[:, 0], w.up)
        q_by_head = up[:, : heads * dim].unflatten(1, (heads, dim))
        norm_and_rope(q, q_by_head, w.query_norm, w.rope, metadata)

        extra_down, extra_up = down[:, rank + dim :], up[:, heads * dim :]
        self._attend(attended, q, entry[:, 0], extra_down, extra_up, metadata)
        norm_and_rope(attended, attended, None, w.rope, metadata, sign=-1)
        ops.batched_gemm(grouped, attended.view(rows, grouped.shape[1], -1), w.grouped)
        return w.out(grouped.flatten(1))

    @abstractmethod
    def _attend(
        self,
        out: Tensor,
        q: Tensor,
        entry: Tensor,
        extra_down: Tensor,
        extra_up: Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        """Cache the rows' entries, and write their attention to `out`.

        `extra_down` and `extra_up` are the projections' outputs for compressors and the indexer.
        """

    def _describe_buffers(self) -> dict[str, tuple[int, int]]:
        w = self.weights
        heads, dim = len(w.sinks), len(w.entry_norm.weight)
        return {
            "query latent": (1, w.up.in_features),
            "entry": (1, dim),
            "queries": (heads, dim),
            "attended": (heads, dim),
            "grouped": (len(w.grouped.data), w.grouped.out_features),
        }

    def footprint(self) -> Footprint:
        w = self.weights
        own = Footprint(max_in_features=len(w.grouped.data) * w.grouped.in_features, launches=5)
        own += super().footprint() + products_footprint(w.grouped)
        return own + gemm_footprint(w.down, "down") + gemm_footprint(w.up) + w.out.footprint()


@dataclass
class CompressedAttention(SharedKVAttention):
    """A layer of the model. It attends to its window, and to its compressed entries if it has any.

    With an indexer, each row attends to only the `index_topk` entries that the indexer selects.
    """

    shape: CacheShape
    layer: int
    compressors: list[Compressor]  # The attention's own, then the indexer's.
    index_topk: int
    cache: LayerCache = field(init=False)
    sums: list[Tensor] = field(init=False)  # Of each ring buffer's rows.
    drafted: list[Tensor] = field(init=False)  # For each ring buffer, the drafts' rows to replay.

    def _attend(
        self,
        out: Tensor,
        q: Tensor,
        entry: Tensor,
        extra_down: Tensor,
        extra_up: Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        assert metadata.recurrent
        mla, caches = self.ops.mla, self.cache.compressors
        sizes = [*(cache.rings.shape[2] for cache in caches), self._index_heads]
        *inputs, index_weights = extra_down.split(sizes, 1)
        for x, compressor, cache in zip(inputs, self.compressors, caches, strict=True):
            mla.compress(x, cache.rings, compressor, cache.pages, metadata)
        mla.attend(
            out,
            q,
            q.shape[2] ** -0.5,
            metadata,
            caches[0].pages if caches else None,
            selected=self._select(extra_up, index_weights, metadata) if self._index_heads else None,
            window=Window(entry, self.cache.windows),
            sinks=self.weights.sinks,
            alarm=self.alarm,
        )
        replay_rows = metadata.replay_rows
        by_ring = zip(self._rings, self.sums, [entry, *inputs], self.drafted, strict=True)
        for rings, sums, x, drafted in by_ring:
            mla.update_ring(rings, x, metadata.recurrent, sums, self.alarm)
            if replay_rows is not None:
                self.ops.copy_rows(drafted, x, replay_rows)

    def _select(self, projected: Tensor, weights: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Run the indexer, and return the compressed entries that each row attends to."""
        ops, (rows, size) = self.ops, projected.shape
        projected = projected.unflatten(1, (self._index_heads, -1))
        q = ops.buffer("index queries", rows, size, ops.dtype).view(projected.shape)
        ops.mla.norm_and_rope(q, projected, None, self.weights.rope, metadata)
        selected = ops.buffer("selected", rows, self.index_topk, torch.int32)
        pages = self.cache.compressors[1].pages
        ops.mla.select_entries(selected, q, weights, pages, metadata, self.alarm)
        return selected

    @property
    def _index_heads(self) -> int:
        """The indexer's heads, or 0 in a layer without one."""
        q_size = len(self.weights.sinks) * self.shape.head_dim
        return (self.weights.up.total_out_features - q_size) // self.shape.index_dim

    @property
    def _rings(self) -> list[Tensor]:
        """The ring buffers that are this layer's recurrent state."""
        return [self.cache.windows, *(cache.rings for cache in self.cache.compressors)]

    def footprint(self) -> Footprint:
        shape, ratio = self.shape, self.shape.ratios[self.layer]
        plan = plan_layer(shape, self.layer, WINDOW).values()
        state = [each for each in plan if each.initial is not None or each.name == "window KV"]
        entries = [each for each in plan if each not in state]
        entry_bytes = sum(each.bytes // each.shape[0] + SUM_BYTES for each in entries)
        # A compressor's values and scores lie in one ring.
        ring_rows = sum(each.shape[-2] for each in state if not each.name.endswith("scores"))
        attended = len(self.weights.sinks) * shape.head_dim
        own = super().footprint() + Footprint(
            compressed_entries=((ratio, entry_bytes),) if ratio else (),
            recurrent_layers=1,
            launches=1 + 2 * len(self.compressors) + 3 * bool(self._index_heads),
            window_bytes=sum(each.bytes for each in state) + ring_rows * SUM_BYTES,
            replay_bytes=sum(each.bytes // each.shape[-2] for each in state),
        )
        max_keys = WINDOW + self.index_topk if self._index_heads or not ratio else None
        heads = len(self.weights.sinks)
        own += split_footprint(heads, shape.head_dim, LATENT_SEGMENT_KEYS, ratio, max_keys)
        if self._index_heads:
            index_q_size = self._index_heads * shape.index_dim
            own += buffer_footprint("index queries", index_q_size, shape.dtype)
            own += buffer_footprint("selected", self.index_topk, torch.int32)
            own += Footprint(fixed_bytes=4 * INDEX_SCORES)
            # The indexer scores every entry, but attention reads only a fixed number of them.
            own += attention_footprint(index_q_size // ratio)
        elif ratio:
            own += attention_footprint(2 * attended // ratio)
        return own

    def allocate(self, pools: Pools) -> None:
        self.cache = allocate_layer(self.shape, self.layer, pools, self.ops.device)
        self.sums = [rings.new_zeros(rings.shape[:2], dtype=torch.int32) for rings in self._rings]
        self.drafted = [rings.new_zeros(pools.replay_rows, rings.shape[2]) for rings in self._rings]

    def commit(self, metadata: RecurrentMetadata) -> None:
        # Only the ring buffers need it. A compressed entry that a rejected row completed lies past
        # the sequence's end, so it is not read until it has been written again.
        for rings, sums, drafted in zip(self._rings, self.sums, self.drafted, strict=True):
            self.ops.mla.update_ring(rings, drafted, metadata, sums, self.alarm)

    def stored(self, block: int, state: int) -> list[Tensor]:
        entries = [cache.pages.in_block(block) for cache in self.cache.compressors]
        return [rings[state] for rings in self._rings] + entries


@dataclass
class PagedWindowAttention(SharedKVAttention, PagedMixer):
    """The MTP module's layer: sliding-window attention with its entries in KV blocks.

    A ring buffer would not do, because deeper drafts write rows that no verdict keeps or undoes.
    """

    def _attend(
        self,
        out: Tensor,
        q: Tensor,
        entry: Tensor,
        extra_down: Tensor,
        extra_up: Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        self.ops.mla.store_entries(self.pages, entry, metadata)
        scale, sinks = q.shape[2] ** -0.5, self.weights.sinks
        self.ops.mla.attend(out, q, scale, metadata, self.pages, WINDOW, sinks=sinks)
