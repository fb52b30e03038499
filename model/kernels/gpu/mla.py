"""Allocates scratch tensors and launches the Triton kernels of DeepSeek's operations."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.kernels.gpu.grids import ceil_div, dot_size, next_power_of_2
from lockstep.model.kernels.gpu.launcher import CheapChecks, Launcher, alarm_tensors
from lockstep.model.kernels.gpu.triton import (
    hyper_connections,
    mla_attention,
    mla_cache,
    mla_indexer,
)
from lockstep.model.kernels.gpu.work_lists import LISTED_UNITS, plan_splits
from lockstep.model.kernels.mla_interface import MLAKernels
from lockstep.model.kernels.mla_types import (
    ALL_ENTRIES,
    INDEX_SCORES,
    LATENT_SEGMENT_KEYS,
    Compressor,
    HyperConnection,
    PagedEntries,
    RoPE,
    Window,
)
from lockstep.model.kernels.types import Alarm, Norm

# A kernel that splits a row's keys between programs aims for this many programs in all.
SPLIT_PROGRAMS = 512
# About how many values of a ring buffer one program copies.
RING_TILE_VALUES = 4096
ROPE_TILE_HEADS = 4
MIN_LATENT_DIM = 512  # Values as wide as this are a latent, which dozens of heads share.
DTYPES = {torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class AttentionShape(NamedTuple):
    tile_heads: int
    tile_keys: int
    num_warps: int
    num_stages: int


class TritonMLAKernels(MLAKernels):
    """DeepSeek's operations for `TritonKernels`, whose `launch` it is given."""

    def __init__(self, launch: Launcher, dtype: torch.dtype, checks: CheapChecks) -> None:
        super().__init__(dtype)
        self._launch, self._checks = launch, checks
        self.segment_keys = LATENT_SEGMENT_KEYS  # Tests shorten it.
        self._interpreted = launch.card.is_interpreter

    def norm_and_rope(
        self,
        out: Tensor,
        x: Tensor,
        norm: Norm | None,
        rope: RoPE | None,
        metadata: AttentionMetadata,
        sign: int = 1,
    ) -> None:
        num_rows, heads, dim = x.shape
        # A dimension of size one may have any stride, and each would be compiled separately.
        strides = [(each.stride(0), each.stride(1) if heads > 1 else 0) for each in (out, x)]
        tile_heads = ROPE_TILE_HEADS if heads > 1 else 1
        self._launch(
            mla_cache.norm_and_rope,
            (num_rows, ceil_div(heads, tile_heads)),
            *self._checks.tensors,
            out,
            x,
            metadata.positions,
            *_norm_and_rope_arguments(norm, rope, dim),
            sign,
            heads,
            tile_heads,
            *strides[0],
            *strides[1],
        )

    def store_entries(
        self, pages: PagedEntries, entries: Tensor, metadata: AttentionMetadata
    ) -> None:
        num_rows, dim = entries.shape
        tensors = pages.entries, pages.sums, entries, metadata.positions, metadata.slot_mapping
        sizes = dim, next_power_of_2(dim), entries.stride(0)
        self._launch(mla_cache.store_entries, (num_rows,), *tensors, *sizes)

    def cache_latents(
        self,
        pages: PagedEntries,
        entries: Tensor,
        x: Tensor,
        norm: Norm,
        rope: RoPE | None,
        metadata: AttentionMetadata,
        query: tuple[Tensor, Norm] | None,
    ) -> None:
        rank, query_size = len(norm.weight), x.shape[2] - entries.shape[2]
        self._launch(
            mla_cache.cache_latents,
            (len(x), 2 if query else 1),
            *self._checks.tensors,
            pages.entries,
            pages.sums,
            query[0] if query else None,
            x,
            metadata.positions,
            metadata.slot_mapping,
            norm.weight,
            norm.eps,
            *((query[1].weight, query[1].eps) if query else (None, 0.0)),
            *_rope_arguments(rope),
            rank,
            next_power_of_2(rank),
            query_size,
            next_power_of_2(query_size),
            DTYPES[self.dtype],
        )

    def split_queries(
        self,
        plain: Tensor,
        rotated: Tensor,
        q: Tensor,
        rope: RoPE | None,
        metadata: AttentionMetadata,
    ) -> None:
        num_rows, heads, dim = plain.shape
        self._launch(
            mla_cache.split_queries,
            (num_rows, ceil_div(heads, ROPE_TILE_HEADS)),
            *self._checks.tensors,
            plain,
            rotated if rope else None,
            q,
            metadata.positions,
            *_rope_arguments(rope),
            dim,
            next_power_of_2(dim),
            heads,
            ROPE_TILE_HEADS,
            q.stride(0),
            rotated.stride(1),
        )

    def update_ring(
        self,
        rings: Tensor,
        x: Tensor,
        metadata: RecurrentMetadata,
        sums: Tensor | None = None,
        alarm: Alarm | None = None,
    ) -> None:
        _, ring_size, row_size = rings.shape
        tile_rows = min(
            max(RING_TILE_VALUES // next_power_of_2(row_size), 1), next_power_of_2(ring_size)
        )
        self._launch(
            mla_cache.update_ring,
            (len(metadata.num_writes), ceil_div(ring_size, tile_rows)),
            rings,
            sums,
            metadata.alarm_rows,
            *alarm_tensors(alarm),
            x,
            metadata.sequences,
            metadata.initial_states,
            metadata.num_writes,
            metadata.state_writes,
            ring_size,
            row_size,
            x.stride(0),
            next_power_of_2(row_size),
            tile_rows,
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
            mla_cache.compress,
            (len(x),),
            *self._checks.tensors,
            pages.entries,
            pages.sums,
            x,
            rings,
            compressor.bias,
            metadata.positions,
            metadata.slot_mapping,
            metadata.sequence_ids,
            metadata.recurrent.sequences,
            metadata.recurrent.initial_states,
            *_norm_and_rope_arguments(compressor.norm, compressor.rope, pages.entries.shape[1]),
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
        alarm: Alarm | None = None,
    ) -> None:
        (num_rows, heads, dim), top_k = q.shape, out.shape[1]
        max_entries = max(pages.positions // pages.ratio, 1)
        # Rows are scored in chunks, so that at most INDEX_SCORES scores exist at once.
        chunk_rows = min(max(INDEX_SCORES // max_entries, 1), num_rows)
        scores = out.new_empty(chunk_rows, max_entries)
        for first_row in range(0, num_rows, chunk_rows):
            rows_in_chunk = min(chunk_rows, num_rows - first_row)
            num_splits = min(
                ceil_div(max_entries, mla_indexer.TILE_ENTRIES),
                ceil_div(SPLIT_PROGRAMS, rows_in_chunk),
            )
            self._launch(
                mla_indexer.score_entries,
                (rows_in_chunk, num_splits),
                scores,
                q,
                weights,
                pages.entries,
                pages.sums,
                *alarm_tensors(alarm),
                metadata.positions,
                metadata.block_table_offsets,
                metadata.block_tables,
                first_row,
                max_entries,
                heads,
                dim,
                dot_size(heads),
                dot_size(dim),
                weights.stride(0),
                top_k,
                pages.block_size,
                pages.ratio,
                self._interpreted,
                num_stages=2,
            )
            self._launch(
                mla_indexer.select_entries,
                (rows_in_chunk,),
                out,
                scores,
                metadata.positions,
                first_row,
                max_entries,
                top_k,
                next_power_of_2(top_k),
                pages.ratio,
            )

    def attend(
        self,
        out: Tensor,
        q: Tensor,
        scale: float,
        metadata: AttentionMetadata,
        pages: PagedEntries | None,
        max_recent_entries: int = ALL_ENTRIES,
        selected: Tensor | None = None,
        window: Window | None = None,
        sinks: Tensor | None = None,
        alarm: Alarm | None = None,
        pool_size: int = 1,
    ) -> None:
        (num_rows, heads, query_dim), value_dim = q.shape, out.shape[2]
        kv_heads, dim = (window.kv_heads, window.dim) if window else (1, query_dim)
        window_arguments: tuple[Tensor | None, ...] = (None,) * 5
        window_size = 0
        if window and metadata.recurrent:
            window_arguments = (
                window.step_rows,
                window.rings,
                metadata.sequence_ids,
                metadata.recurrent.sequences,
                metadata.recurrent.initial_states,
            )
            window_size = window.rings.shape[1]
        max_entries = min(pages.positions // pages.ratio, max_recent_entries) if pages else 0
        max_entries = max_entries if selected is None else selected.shape[1]
        shape = self._attention_shape(value_dim, not window and value_dim < dim)
        head_tiles = kv_heads * ceil_div(heads // kv_heads, shape.tile_heads)
        num_segments = ceil_div(window_size + (max_entries + 1) * pool_size - 1, self.segment_keys)
        partials, num_workers = plan_splits(
            self._launch, num_rows, num_segments, heads, value_dim, head_tiles * shape.num_warps
        )
        split_rows = metadata.positions.new_empty(num_rows, 2)
        self._launch(
            mla_attention.mla_attend,
            ((num_rows + num_workers) * head_tiles,),
            out,
            partials,
            split_rows,
            q,
            sinks,
            metadata.positions,
            metadata.block_table_offsets,
            metadata.block_tables,
            pages and pages.entries,
            pages and pages.sums,
            *alarm_tensors(alarm),
            selected,
            *window_arguments,
            float(scale),
            num_rows,
            len(partials),
            heads,
            kv_heads,
            dim,
            query_dim,
            value_dim,
            dot_size(value_dim),
            dot_size(dim - value_dim),
            window_size,
            max_entries,
            pool_size,
            *((pages.block_size, pages.ratio) if pages else (1, 1)),
            self.segment_keys,
            shape.tile_heads,
            shape.tile_keys,
            self._interpreted,
            num_warps=shape.num_warps,
            num_stages=shape.num_stages,
        )
        if num_segments > 1:
            self._launch(
                mla_attention.merge_segments,
                (min(num_rows, LISTED_UNITS), ceil_div(heads, mla_attention.MERGED_HEADS)),
                out,
                partials,
                split_rows,
                sinks,
                heads,
                value_dim,
                dot_size(value_dim),
            )

    def _attention_shape(self, value_dim: int, is_mla: bool) -> AttentionShape:
        """Only Hopper has both the shared memory and the instruction for 64 heads at once.

        The shape fixes the order of sums, so it must not follow from how many heads a rank has.
        """
        is_latent = value_dim >= MIN_LATENT_DIM
        if self._launch.card.capability == 90 and self.dtype is torch.bfloat16 and is_latent:
            # DeepSeek-V4's attention has too few registers for more keys.
            return AttentionShape(64, 64 if is_mla else 32, 8, 3)
        return AttentionShape(16, 64 // self.dtype.itemsize, 4, 1)

    def hyper_connect(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        mix: Tensor,
        connection: HyperConnection,
        norm: Norm,
    ) -> None:
        num_rows, hidden_size = out.shape
        n, num_logits = connection.num_residuals, len(connection.base)
        num_tiles = ceil_div(hidden_size, hyper_connections.TILE_COLUMNS)
        sums_padded = next_power_of_2(num_logits + 1)
        sums = residual.new_empty(num_rows, num_tiles, sums_padded)
        sizes = (n, next_power_of_2(n), hidden_size, num_logits, sums_padded)
        self._launch(
            hyper_connections.mix_and_project,
            (num_rows, num_tiles),
            *self._checks.tensors,
            sums,
            residual,
            delta,
            mix,
            connection.projection,
            *sizes,
        )
        self._launch(
            hyper_connections.read_residuals,
            (num_rows,),
            *self._checks.tensors,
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
            next_power_of_2(hidden_size),
            num_tiles,
            connection.sinkhorn_iterations,
            connection.magnitude,
            num_warps=8,
        )


def _rope_arguments(rope: RoPE | None) -> tuple[object, ...]:
    if not rope:
        return None, 1.0, 0, False, 1
    half = len(rope.frequencies)
    return rope.frequencies, rope.magnitude, half, rope.interleaved, next_power_of_2(2 * half)


def _norm_and_rope_arguments(norm: Norm | None, rope: RoPE | None, dim: int) -> tuple[object, ...]:
    """Return the kernel arguments from `weight` to `DIM_PADDED`, which two kernels share."""
    norm_arguments = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
    if not rope:
        return *norm_arguments, None, 1.0, dim, 0, False, next_power_of_2(dim)
    half = len(rope.frequencies)
    return (
        *norm_arguments,
        rope.frequencies,
        rope.magnitude,
        dim,
        half,
        rope.interleaved,
        next_power_of_2(dim),
    )
