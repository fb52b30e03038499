"""DeepSeek-V4's attention: a window of the last tokens, and compressed entries of all before."""

from abc import abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from model.batch import Rows, Scan
from model.footprint import Footprint, buffer, product
from model.kernels.mla_types import INDEX_SCORES, SPLIT_ROWS, Compressor, Turn, Window
from model.kernels.reference.ops import Kernels
from model.kernels.types import Matrix, Norm
from model.layers.base import Pools
from model.layers.compressed_cache import WINDOW, CacheShape, LayerCache, allocate_layer, plan_layer
from model.layers.mla import Buffered, Paged


@dataclass(frozen=True)
class Projections:
    down: Matrix  # To the queries' latent, the entry, each compressor's row, the indexer's weights.
    up: Matrix  # To the queries, then the indexer's.
    latent_norm: Norm
    query_norm: Norm
    entry_norm: Norm
    turn: Turn
    sinks: Tensor
    grouped: Matrix
    out: Matrix


@dataclass
class SharedEntries(Buffered):
    """All that surrounds the attention itself. An entry is both key and value, so the result
    carries the keys' rotation, and is turned back."""

    ops: Kernels
    weights: Projections

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        ops, turn, w, count = self.ops, self.ops.latent.turn, self.weights, len(x)
        rank, heads, dim = w.up.inputs, len(w.sinks), len(w.entry_norm.weight)
        latent, entry, q, attended, grouped = self._room(count).values()
        down = ops.linear(x, w.down, "down")
        turn(latent, down[:, None, :rank], w.latent_norm, None, rows)
        turn(entry, down[:, None, rank : rank + dim], w.entry_norm, w.turn, rows)
        up = ops.linear(latent[:, 0], w.up)
        turn(q, up[:, : heads * dim].unflatten(1, (heads, dim)), w.query_norm, w.turn, rows)
        self._attend(attended, q, entry[:, 0], down[:, rank + dim :], up[:, heads * dim :], rows)
        turn(attended, attended, None, w.turn, rows, -1)
        ops.diagonal(grouped, attended.view(count, grouped.shape[1], -1), w.grouped)
        return ops.linear(grouped.flatten(1), w.out)

    @abstractmethod
    def _attend(
        self, out: Tensor, q: Tensor, entry: Tensor, down: Tensor, up: Tensor, rows: Rows
    ) -> None:
        """`down` and `up` are what is left of those projections."""

    def _shapes(self) -> dict[str, tuple[int, int]]:
        w = self.weights
        heads, dim = len(w.sinks), len(w.entry_norm.weight)
        return {
            "query latent": (1, w.up.inputs),
            "entry": (1, dim),
            "queries": (heads, dim),
            "attended": (heads, dim),
            "grouped": (len(w.grouped.data), w.grouped.outputs),
        }

    def footprint(self) -> Footprint:
        w = self.weights
        own = super().footprint() + Footprint(inputs=len(w.grouped.data) * w.grouped.inputs)
        return own + product(w.down, "down") + product(w.up) + product(w.out)


@dataclass
class CompressedAttention(SharedEntries):
    shape: CacheShape
    layer: int
    compressors: list[Compressor]  # The attention's own, then the indexer's.
    chosen: int  # How many entries an indexer chooses.
    cache: LayerCache = field(init=False)
    drafted: list[Tensor] = field(init=False)  # The drafts' rows for each ring, for a replay.

    def _attend(
        self, out: Tensor, q: Tensor, entry: Tensor, down: Tensor, up: Tensor, rows: Rows
    ) -> None:
        assert rows.scan
        ops, latent, streams, count = self.ops, self.ops.latent, self.cache.streams, len(q)
        *inputs, weights = down.split([*(s.rings.shape[2] for s in streams), self._index_heads], 1)
        for x, compressor, stream in zip(inputs, self.compressors, streams, strict=True):
            latent.compress(x, stream.rings, compressor, stream.pages, rows)
        chosen = None
        if self._index_heads:
            up = up.unflatten(1, (self._index_heads, -1))
            asking = ops.buffer("index queries", count, up[0].numel(), ops.dtype).view(up.shape)
            latent.turn(asking, up, None, self.weights.turn, rows)
            chosen = ops.buffer("chosen", count, self.chosen, torch.int32)
            latent.choose(chosen, asking, weights, streams[1].pages, rows)
        latent.attend(
            out, q, q.shape[2] ** -0.5, rows, streams[0].pages if streams else None, chosen=chosen,
            window=Window(entry, self.cache.windows), sinks=self.weights.sinks,
        )  # fmt: skip
        for rings, x, drafted in zip(self._rings, [entry, *inputs], self.drafted, strict=True):
            latent.keep(rings, x, rows.scan)
            if rows.replayed is not None:
                torch.index_select(x, 0, rows.replayed, out=drafted[: len(rows.replayed)])

    @property
    def _index_heads(self) -> int:
        queries = len(self.weights.sinks) * self.shape.head_dim
        return (self.weights.up.width - queries) // self.shape.index_dim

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
            own += buffer("index queries", self._index_heads * shape.index_dim, shape.dtype)
            own += buffer("chosen", self.chosen, torch.int32)
            own += Footprint(fixed_bytes=4 * INDEX_SCORES)
        return own

    def allocate(self, pools: Pools) -> None:
        self.cache = allocate_layer(self.shape, self.layer, pools, self.ops.device)
        self.drafted = [rings.new_zeros(pools.replay_rows, rings.shape[2]) for rings in self._rings]

    def commit(self, scan: Scan) -> None:
        """An entry that a rejected row completed is not counted, and is written again later."""
        for rings, drafted in zip(self._rings, self.drafted, strict=True):
            self.ops.latent.keep(rings, drafted, scan)

    def disturb(self, block: int, state: int) -> None:
        self.cache.windows[state].neg_()


@dataclass
class PagedWindow(SharedEntries, Paged):
    """For an MTP head, whose deeper drafts need rows that no verdict will ever keep or undo."""

    def _attend(
        self, out: Tensor, q: Tensor, entry: Tensor, down: Tensor, up: Tensor, rows: Rows
    ) -> None:
        self._store(entry, rows)
        scale, sinks = q.shape[2] ** -0.5, self.weights.sinks
        self.ops.latent.attend(out, q, scale, rows, self.pages, WINDOW, sinks=sinks)
