"""DeepSeek-V4's attention: a window of the last tokens, and compressed entries of all before."""

from abc import abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from model.batch import AttentionMetadata, RecurrentMetadata
from model.footprint import Footprint, buffer_footprint, gemm_footprint
from model.kernels.interface import Kernels
from model.kernels.mla_types import INDEX_SCORES, SPLIT_ROWS, Compressor, RoPE, Window
from model.kernels.types import Norm, PackedWeight
from model.layers.base import Pools
from model.layers.compressed_cache import WINDOW, CacheShape, LayerCache, allocate_layer, plan_layer
from model.layers.mla import Buffered, Paged


@dataclass(frozen=True)
class Projections:
    down: PackedWeight  # To the queries' latent, the entry, each compressor's row, the indexer's weights.
    up: PackedWeight  # To the queries, then the indexer's.
    latent_norm: Norm
    query_norm: Norm
    entry_norm: Norm
    turn: RoPE
    sinks: Tensor
    grouped: PackedWeight
    out: PackedWeight


@dataclass
class SharedEntries(Buffered):
    """All that surrounds the attention itself. An entry is both key and value, so the result
    carries the keys' rotation, and is turned back."""

    ops: Kernels
    weights: Projections

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        ops, turn, w, count = self.ops, self.ops.mla.norm_and_rope, self.weights, len(x)
        rank, heads, dim = w.up.in_features, len(w.sinks), len(w.entry_norm.weight)
        latent, entry, q, attended, grouped = self._room(count).values()
        down = ops.linear(x, w.down, "down")
        turn(latent, down[:, None, :rank], w.latent_norm, None, metadata)
        turn(entry, down[:, None, rank : rank + dim], w.entry_norm, w.turn, metadata)
        up = ops.linear(latent[:, 0], w.up)
        turn(q, up[:, : heads * dim].unflatten(1, (heads, dim)), w.query_norm, w.turn, metadata)
        self._attend(
            attended, q, entry[:, 0], down[:, rank + dim :], up[:, heads * dim :], metadata
        )
        turn(attended, attended, None, w.turn, metadata, -1)
        ops.batched_gemm(grouped, attended.view(count, grouped.shape[1], -1), w.grouped)
        return ops.linear(grouped.flatten(1), w.out)

    @abstractmethod
    def _attend(
        self,
        out: Tensor,
        q: Tensor,
        entry: Tensor,
        down: Tensor,
        up: Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        """`down` and `up` are what is left of those projections."""

    def _shapes(self) -> dict[str, tuple[int, int]]:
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
        own = super().footprint() + Footprint(
            max_in_features=len(w.grouped.data) * w.grouped.in_features
        )
        return own + gemm_footprint(w.down, "down") + gemm_footprint(w.up) + gemm_footprint(w.out)


@dataclass
class CompressedAttention(SharedEntries):
    shape: CacheShape
    layer: int
    compressors: list[Compressor]  # The attention's own, then the indexer's.
    chosen: int  # How many entries an indexer chooses.
    cache: LayerCache = field(init=False)
    drafted: list[Tensor] = field(init=False)  # The drafts' rows for each ring, for a replay.

    def _attend(
        self,
        out: Tensor,
        q: Tensor,
        entry: Tensor,
        down: Tensor,
        up: Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        assert metadata.recurrent
        ops, latent, streams, count = self.ops, self.ops.mla, self.cache.streams, len(q)
        *inputs, weights = down.split([*(s.rings.shape[2] for s in streams), self._index_heads], 1)
        for x, compressor, stream in zip(inputs, self.compressors, streams, strict=True):
            latent.compress(x, stream.rings, compressor, stream.pages, metadata)
        chosen = None
        if self._index_heads:
            up = up.unflatten(1, (self._index_heads, -1))
            asking = ops.buffer("index queries", count, up[0].numel(), ops.dtype).view(up.shape)
            latent.norm_and_rope(asking, up, None, self.weights.turn, metadata)
            chosen = ops.buffer("chosen", count, self.chosen, torch.int32)
            latent.select_entries(chosen, asking, weights, streams[1].pages, metadata)
        latent.attend(
            out,
            q,
            q.shape[2] ** -0.5,
            metadata,
            streams[0].pages if streams else None,
            chosen=chosen,
            window=Window(entry, self.cache.windows),
            sinks=self.weights.sinks,
        )
        for rings, x, drafted in zip(self._rings, [entry, *inputs], self.drafted, strict=True):
            latent.update_ring(rings, x, metadata.recurrent)
            if metadata.replay_rows is not None:
                torch.index_select(
                    x, 0, metadata.replay_rows, out=drafted[: len(metadata.replay_rows)]
                )

    @property
    def _index_heads(self) -> int:
        queries = len(self.weights.sinks) * self.shape.head_dim
        return (self.weights.up.total_out_features - queries) // self.shape.index_dim

    @property
    def _rings(self) -> list[Tensor]:
        return [self.cache.windows, *(stream.rings for stream in self.cache.streams)]

    def footprint(self) -> Footprint:
        shape, ratio = self.shape, self.shape.ratios[self.layer]
        plan = plan_layer(shape, self.layer, WINDOW).values()
        state = [each for each in plan if each.initial is not None or each.name == "window KV"]
        entry = sum(each.bytes // each.shape[0] for each in plan if each not in state)
        attended = len(self.weights.sinks) * shape.head_dim
        own = super().footprint() + Footprint(
            grouped=((ratio, entry),) if ratio else (),
            recurrent_layers=1,
            window_bytes=sum(each.bytes for each in state),
            replay_bytes=sum(each.bytes // each.shape[-2] for each in state),
            split_bytes=attended * SPLIT_ROWS // (48 * WINDOW),
        )
        if self._index_heads:
            own += buffer_footprint(
                "index queries", self._index_heads * shape.index_dim, shape.dtype
            )
            own += buffer_footprint("chosen", self.chosen, torch.int32)
            own += Footprint(fixed_bytes=4 * INDEX_SCORES)
        return own

    def allocate(self, pools: Pools) -> None:
        self.cache = allocate_layer(self.shape, self.layer, pools, self.ops.device)
        self.drafted = [rings.new_zeros(pools.replay_rows, rings.shape[2]) for rings in self._rings]

    def commit(self, metadata: RecurrentMetadata) -> None:
        """An entry that a rejected row completed is not counted, and is written again later."""
        for rings, drafted in zip(self._rings, self.drafted, strict=True):
            self.ops.mla.update_ring(rings, drafted, metadata)

    def corrupt(self, block: int, state: int) -> None:
        self.cache.windows[state].neg_()


@dataclass
class PagedWindow(SharedEntries, Paged):
    """For an MTP head, whose deeper drafts need rows that no verdict will ever keep or undo."""

    def _attend(
        self,
        out: Tensor,
        q: Tensor,
        entry: Tensor,
        down: Tensor,
        up: Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        self._store(entry, metadata)
        scale, sinks = q.shape[2] ** -0.5, self.weights.sinks
        self.ops.mla.attend(out, q, scale, metadata, self.pages, WINDOW, sinks=sinks)
