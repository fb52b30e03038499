"""Shapes, grids and buffers for DeepSeek's Triton kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from model.batch import AttentionMetadata, RecurrentMetadata
from model.kernels.gpu.grids import blocks_of, lanes_for
from model.kernels.gpu.triton import attention, hyper_connections, mla_attention
from model.kernels.gpu.triton import mla_cache as ring_kernels
from model.kernels.interface import MLAKernels
from model.kernels.mla_types import (
    ALL_ENTRIES,
    INDEX_SCORES,
    SPLIT_ROWS,
    Compressor,
    HyperConnection,
    PagedEntries,
    RoPE,
    Window,
)
from model.kernels.types import Norm

PROGRAMS = 512
RING_VALUES = 4096


class TritonMLAKernels(MLAKernels):
    def __init__(self, dtype: torch.dtype, launch: Callable[..., None], interpreted: bool) -> None:
        super().__init__(dtype)
        self._launch = launch
        self._interpreted = interpreted

    def norm_and_rope(
        self,
        out: Tensor,
        x: Tensor,
        norm: Norm | None,
        rope: RoPE | None,
        metadata: AttentionMetadata,
        sign: int = 1,
    ) -> None:
        count, heads, dim = x.shape
        # A dimension of one may have any stride, and each would be compiled for.
        strides = [(each.stride(0), each.stride(1) * (heads > 1)) for each in (out, x)]
        self._launch(
            ring_kernels.turn,
            (count, blocks_of(heads, ring_kernels.HEAD_LANES)),
            out,
            x,
            metadata.positions,
            *_finishing(norm, rope, dim),
            sign,
            heads,
            *strides[0],
            *strides[1],
        )

    def update_ring(self, rings: Tensor, x: Tensor, metadata: RecurrentMetadata) -> None:
        _, size, width = rings.shape
        places = min(max(RING_VALUES // lanes_for(width), 1), lanes_for(size))
        self._launch(
            ring_kernels.keep,
            (len(metadata.num_writes), blocks_of(size, places)),
            rings,
            x,
            metadata.sequences,
            metadata.initial_states,
            metadata.num_writes,
            metadata.state_writes,
            size,
            width,
            x.stride(0),
            lanes_for(width),
            places,
        )

    def compress(
        self,
        x: Tensor,
        rings: Tensor,
        compressor: Compressor,
        pages: PagedEntries,
        metadata: AttentionMetadata,
    ) -> None:
        assert metadata.recurrent
        self._launch(
            ring_kernels.compress,
            (len(x),),
            pages.entries,
            x,
            rings,
            compressor.bias,
            metadata.positions,
            metadata.slot_mapping,
            metadata.sequence_ids,
            metadata.recurrent.sequences,
            metadata.recurrent.initial_states,
            *_finishing(compressor.norm, compressor.turn, pages.entries.shape[1]),
            x.stride(0),
            pages.ratio,
            rings.shape[1],
            pages.block_size,
        )

    def select_entries(
        self,
        out: Tensor,
        q: Tensor,
        weights: Tensor,
        pages: PagedEntries,
        metadata: AttentionMetadata,
    ) -> None:
        (count, heads, dim), most = q.shape, out.shape[1]
        entries = max(pages.positions // pages.ratio, 1)
        piece = min(max(INDEX_SCORES // entries, 1), count)
        scores = out.new_empty(piece, entries)
        for first in range(0, count, piece):
            some = min(piece, count - first)
            shares = min(blocks_of(entries, mla_attention.ENTRIES), blocks_of(PROGRAMS, some))
            self._launch(
                mla_attention.index_scores,
                (some, shares),
                scores,
                q,
                weights,
                pages.entries,
                metadata.positions,
                metadata.block_table_offsets,
                metadata.block_tables,
                first,
                entries,
                heads,
                dim,
                _wide(heads),
                _wide(dim),
                weights.stride(0),
                most,
                pages.block_size,
                pages.ratio,
                self._interpreted,
                num_stages=2,
            )
            self._launch(
                mla_attention.best_entries,
                (some,),
                out,
                scores,
                metadata.positions,
                first,
                entries,
                most,
                lanes_for(most),
                pages.ratio,
            )

    def attend(
        self,
        out: Tensor,
        q: Tensor,
        scale: float,
        metadata: AttentionMetadata,
        pages: PagedEntries | None,
        reach: int = ALL_ENTRIES,
        chosen: Tensor | None = None,
        window: Window | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        (count, heads, dim), values = q.shape, out.shape[2]
        near: tuple[Tensor | None, ...] = (None,) * 5
        size = 0
        if window and metadata.recurrent:
            near = (
                window.fresh,
                window.rings,
                metadata.sequence_ids,
                metadata.recurrent.sequences,
                metadata.recurrent.initial_states,
            )
            size = window.rings.shape[1]
        most = min(pages.positions // pages.ratio, reach) if pages else 0
        most = most if chosen is None else chosen.shape[1]
        tiles, segments = (
            blocks_of(heads, mla_attention.HEAD_LANES),
            blocks_of(size + most, attention.SEGMENT),
        )
        splits = min(segments, blocks_of(PROGRAMS, count * tiles)) if count <= SPLIT_ROWS else 1
        shape = (count, heads, segments, _wide(values) + 4) if splits > 1 else (1,)
        parts, lasts = q.new_empty(shape, dtype=torch.float32), torch.empty_like(metadata.positions)
        self._launch(
            mla_attention.attend_latent,
            (count, tiles, splits),
            out,
            parts,
            lasts,
            q,
            sinks,
            metadata.positions,
            metadata.block_table_offsets,
            metadata.block_tables,
            pages and pages.entries,
            chosen,
            *near,
            float(scale),
            splits,
            segments,
            heads,
            dim,
            values,
            _wide(values),
            _wide(dim - values),
            size,
            most,
            *((pages.block_size, pages.ratio) if pages else (1, 1)),
            64 // self.dtype.itemsize,
            self._interpreted,
            num_stages=1,
        )
        if splits > 1:
            self._launch(
                attention.merge_segments,
                (count, heads),
                out,
                parts,
                lasts,
                segments,
                heads,
                values,
                _wide(values),
                num_warps=1,
            )

    def hyper_connect(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        mix: Tensor,
        connection: HyperConnection,
        norm: Norm,
    ) -> None:
        (count, width), n, outputs = out.shape, connection.num_residuals, len(connection.base)
        blocks, lanes = blocks_of(width, hyper_connections.COLUMNS), lanes_for(outputs + 1)
        sums, sizes = (
            residual.new_empty(count, blocks, lanes),
            (n, lanes_for(n), width, outputs, lanes),
        )
        self._launch(
            hyper_connections.mix_and_project,
            (count, blocks),
            sums,
            residual,
            delta,
            mix,
            connection.projection,
            *sizes,
        )
        self._launch(
            hyper_connections.read_streams,
            (count,),
            out,
            sums,
            residual,
            mix,
            connection.base,
            connection.scales,
            norm.weight,
            connection.eps,
            norm.eps,
            *sizes,
            lanes_for(width),
            blocks,
            connection.sinkhorn_iterations,
            num_warps=8,
        )


def _wide(count: int) -> int:
    """Lanes enough for a side of a matrix product."""
    return max(lanes_for(count), 16)


def _finishing(norm: Norm | None, rope: RoPE | None, dim: int) -> tuple[object, ...]:
    normed = (norm.weight, norm.eps) if norm else (None, 0.0)
    if not rope:
        return *normed, None, 1.0, dim, 0, False, lanes_for(dim)
    half = len(rope.frequencies)
    return *normed, rope.frequencies, rope.magnitude, dim, half, rope.interleaved, lanes_for(dim)
