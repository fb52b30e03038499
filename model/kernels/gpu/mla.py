"""Shapes, grids and buffers for DeepSeek's Triton kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from model.batch import Rows, Scan
from model.kernels.gpu.grids import blocks_of, lanes_for
from model.kernels.gpu.triton import attention, hyper_connections, mla_attention
from model.kernels.gpu.triton import mla_cache as ring_kernels
from model.kernels.mla_types import (
    EVERY,
    INDEX_SCORES,
    SPLIT_ROWS,
    Compressor,
    Connection,
    Pages,
    Turn,
    Window,
)
from model.kernels.reference.mla import Latent
from model.kernels.types import Norm

PROGRAMS = 512
RING_VALUES = 4096


class TritonLatent(Latent):
    def __init__(self, dtype: torch.dtype, launch: Callable[..., None], interpreted: bool) -> None:
        super().__init__(dtype)
        self._launch = launch
        self._interpreted = interpreted

    def turn(
        self,
        out: Tensor,
        x: Tensor,
        norm: Norm | None,
        turn: Turn | None,
        rows: Rows,
        sign: int = 1,
    ) -> None:
        count, heads, dim = x.shape
        # A dimension of one may have any stride, and each would be compiled for.
        strides = [(each.stride(0), each.stride(1) * (heads > 1)) for each in (out, x)]
        self._launch(
            ring_kernels.turn, (count, blocks_of(heads, ring_kernels.HEAD_LANES)), out, x,
            rows.positions, *_finishing(norm, turn, dim), sign, heads, *strides[0], *strides[1],
        )  # fmt: skip

    def keep(self, rings: Tensor, x: Tensor, scan: Scan) -> None:
        _, size, width = rings.shape
        places = min(max(RING_VALUES // lanes_for(width), 1), lanes_for(size))
        self._launch(
            ring_kernels.keep, (len(scan.counts), blocks_of(size, places)), rings, x, scan.walks,
            scan.sources, scan.counts, scan.stops, size, width, x.stride(0), lanes_for(width),
            places,
        )  # fmt: skip

    def compress(
        self, x: Tensor, rings: Tensor, compressor: Compressor, pages: Pages, rows: Rows
    ) -> None:
        assert rows.scan
        self._launch(
            ring_kernels.compress, (len(x),), pages.entries, x, rings, compressor.bias,
            rows.positions, rows.slots, rows.owners, rows.scan.walks, rows.scan.sources,
            *_finishing(compressor.norm, compressor.turn, pages.entries.shape[1]), x.stride(0),
            pages.ratio, rings.shape[1], pages.block_size,
        )  # fmt: skip

    def choose(self, out: Tensor, q: Tensor, weights: Tensor, pages: Pages, rows: Rows) -> None:
        (count, heads, dim), most = q.shape, out.shape[1]
        entries = max(pages.positions // pages.ratio, 1)
        piece = min(max(INDEX_SCORES // entries, 1), count)
        scores = out.new_empty(piece, entries)
        for first in range(0, count, piece):
            some = min(piece, count - first)
            shares = min(blocks_of(entries, mla_attention.ENTRIES), blocks_of(PROGRAMS, some))
            self._launch(
                mla_attention.index_scores, (some, shares), scores, q, weights, pages.entries,
                rows.positions, rows.tables, rows.blocks, first, entries, heads, dim, _wide(heads),
                _wide(dim), weights.stride(0), most, pages.block_size, pages.ratio,
                self._interpreted, num_stages=2,
            )  # fmt: skip
            self._launch(
                mla_attention.best_entries, (some,), out, scores, rows.positions, first, entries, most,
                lanes_for(most), pages.ratio,
            )  # fmt: skip

    def attend(
        self,
        out: Tensor,
        q: Tensor,
        scale: float,
        rows: Rows,
        pages: Pages | None,
        reach: int = EVERY,
        chosen: Tensor | None = None,
        window: Window | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        (count, heads, dim), values = q.shape, out.shape[2]
        near: tuple[Tensor | None, ...] = (None,) * 5
        size = 0
        if window and rows.scan:
            near = (window.fresh, window.rings, rows.owners, rows.scan.walks, rows.scan.sources)
            size = window.rings.shape[1]
        most = min(pages.positions // pages.ratio, reach) if pages else 0
        most = most if chosen is None else chosen.shape[1]
        tiles, segments = (
            blocks_of(heads, mla_attention.HEAD_LANES),
            blocks_of(size + most, attention.SEGMENT),
        )
        splits = min(segments, blocks_of(PROGRAMS, count * tiles)) if count <= SPLIT_ROWS else 1
        shape = (count, heads, segments, _wide(values) + 4) if splits > 1 else (1,)
        parts, lasts = q.new_empty(shape, dtype=torch.float32), torch.empty_like(rows.positions)
        self._launch(
            mla_attention.attend_latent, (count, tiles, splits), out, parts, lasts, q, sinks,
            rows.positions, rows.tables, rows.blocks, pages and pages.entries, chosen, *near,
            float(scale), splits, segments, heads, dim, values, _wide(values), _wide(dim - values),
            size, most, *((pages.block_size, pages.ratio) if pages else (1, 1)),
            64 // self.dtype.itemsize, self._interpreted, num_stages=1,
        )  # fmt: skip
        if splits > 1:
            self._launch(
                attention.merge_segments, (count, heads), out, parts, lasts, segments, heads,
                values, _wide(values), num_warps=1,
            )  # fmt: skip

    def connect(
        self,
        out: Tensor,
        stream: Tensor,
        delta: Tensor | None,
        mix: Tensor,
        connection: Connection,
        norm: Norm,
    ) -> None:
        (count, width), n, outputs = out.shape, connection.streams, len(connection.base)
        blocks, lanes = blocks_of(width, hyper_connections.COLUMNS), lanes_for(outputs + 1)
        sums, sizes = (
            stream.new_empty(count, blocks, lanes),
            (n, lanes_for(n), width, outputs, lanes),
        )
        self._launch(
            hyper_connections.mix_and_project, (count, blocks), sums, stream, delta, mix,
            connection.projection, *sizes,
        )  # fmt: skip
        self._launch(
            hyper_connections.read_streams, (count,), out, sums, stream, mix, connection.base,
            connection.scales, norm.weight, connection.eps, norm.eps, *sizes, lanes_for(width),
            blocks, connection.rounds, num_warps=8,
        )  # fmt: skip


def _wide(count: int) -> int:
    """Lanes enough for a side of a matrix product."""
    return max(lanes_for(count), 16)


def _finishing(norm: Norm | None, turn: Turn | None, dim: int) -> tuple[object, ...]:
    normed = (norm.weight, norm.eps) if norm else (None, 0.0)
    if not turn:
        return *normed, None, 1.0, dim, 0, False, lanes_for(dim)
    half = len(turn.frequencies)
    return *normed, turn.frequencies, turn.magnitude, dim, half, turn.paired, lanes_for(dim)
