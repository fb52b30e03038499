"""DeepSeek's operations on the tuned CPU back end."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.kernels.cpu.memory import address, alarm_addresses, delta_addresses
from lockstep.model.kernels.kv_cache import FP8_CACHE
from lockstep.model.kernels.mla_interface import MLAKernels
from lockstep.model.kernels.mla_types import (
    ALL_ENTRIES,
    Compressor,
    HyperConnection,
    PagedEntries,
    RoPE,
    Window,
)
from lockstep.model.kernels.types import Alarm, Norm


class CpuMLAKernels(MLAKernels):
    """Passes addresses and sizes to the C++ kernels of the same names. See `CpuKernels`."""

    def __init__(self, dtype: torch.dtype, kernels: dict[str, Callable[..., None]]) -> None:
        super().__init__(dtype)
        self._kernels = kernels

    def norm_and_rope(
        self,
        out: Tensor,
        x: Tensor,
        norm: Norm | None,
        rope: RoPE | None,
        metadata: AttentionMetadata,
        sign: int = 1,
    ) -> None:
        self._kernels["norm_and_rope_float32" if out.dtype is torch.float32 else "norm_and_rope"](
            out.data_ptr(),
            x.data_ptr(),
            x.dtype is torch.float32,
            *_norm_arguments(norm),
            metadata.positions.data_ptr(),
            sign,
            *x.shape,
            *out.stride()[:2],
            *x.stride()[:2],
            *_rope_arguments(rope),
        )

    def update_ring(
        self,
        rings: Tensor,
        x: Tensor,
        metadata: RecurrentMetadata,
        sums: Tensor | None = None,
        alarm: Alarm | None = None,
    ) -> None:
        self._kernels["update_ring"](
            rings.data_ptr(),
            address(sums),
            x.data_ptr(),
            rings.shape[1],
            rings.shape[2] * x.itemsize,
            x.stride(0) * x.itemsize,
            False,
            metadata.sequences.data_ptr(),
            metadata.initial_states.data_ptr(),
            metadata.num_writes.data_ptr(),
            metadata.state_writes.data_ptr(),
            metadata.num_writes.shape[0],
            metadata.alarm_rows.data_ptr(),
            *alarm_addresses(alarm),
        )

    def store_entries(
        self, pages: PagedEntries, entries: Tensor, metadata: AttentionMetadata
    ) -> None:
        self._kernels["store_entries"](
            *_page_arguments(pages),
            *map(address, (entries, metadata.positions, metadata.slot_mapping)),
            *entries.shape,
            entries.stride(0),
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
        self._kernels["compress"](
            *_page_arguments(pages),
            *map(address, (x, rings, compressor.bias)),
            *_norm_arguments(compressor.norm),
            *map(address, (metadata.positions, metadata.slot_mapping, metadata.sequence_ids)),
            metadata.recurrent.sequences.data_ptr(),
            metadata.recurrent.initial_states.data_ptr(),
            x.shape[0],
            x.stride(0),
            pages.entries.shape[1],
            pages.ratio,
            rings.shape[1],
            pages.block_size,
            *_rope_arguments(compressor.rope),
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
        tensors = (
            out,
            q,
            weights,
            pages.entries,
            pages.sums,
            metadata.positions,
            metadata.block_table_offsets,
            metadata.block_tables,
        )
        self._kernels["select_entries"](
            *map(address, tensors),
            *q.shape,
            weights.stride(0),
            pages.ratio,
            pages.block_size,
            out.shape[1],
            *alarm_addresses(alarm),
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
        entry_arguments = (0, 0, False, 1, 1)
        if pages:
            entry_arguments = (*_page_arguments(pages), pages.ratio, pages.block_size)
        window_arguments = (0, 0, 0, 0, 0, 0)
        if window and metadata.recurrent:
            window_arguments = (
                window.step_rows.data_ptr(),
                window.rings.data_ptr(),
                window.rings.shape[1],
                metadata.sequence_ids.data_ptr(),
                metadata.recurrent.sequences.data_ptr(),
                metadata.recurrent.initial_states.data_ptr(),
            )
        self._kernels["mla_attend"](
            out.data_ptr(),
            q.data_ptr(),
            address(sinks),
            metadata.positions.data_ptr(),
            metadata.block_table_offsets.data_ptr(),
            metadata.block_tables.data_ptr(),
            *q.shape,
            out.shape[2],
            *((window.kv_heads, window.dim) if window else (1, q.shape[2])),
            scale,
            *entry_arguments,
            address(selected),
            max_recent_entries if selected is None else selected.shape[1],
            pool_size,
            *window_arguments,
            *alarm_addresses(alarm),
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
        weights = (connection.projection, connection.base, connection.scales, norm.weight)
        self._kernels["hyper_connect"](
            out.data_ptr(),
            residual.data_ptr(),
            *delta_addresses(delta),
            mix.data_ptr(),
            *map(address, weights),
            out.shape[0],
            connection.num_residuals,
            out.shape[1],
            connection.base.shape[0],
            connection.sinkhorn_iterations,
            connection.magnitude,
            connection.eps,
            norm.eps,
        )


def _page_arguments(pages: PagedEntries) -> tuple[int, int, bool]:
    return pages.entries.data_ptr(), address(pages.sums), pages.entries.dtype is FP8_CACHE


def _norm_arguments(norm: Norm | None) -> tuple[int, int, float]:
    return (norm.weight.data_ptr(), address(norm.bias), norm.eps) if norm else (0, 0, 0.0)


def _rope_arguments(rope: RoPE | None) -> tuple[int, int, float, bool]:
    if not rope:
        return 0, 0, 1.0, False
    return rope.frequencies.data_ptr(), rope.frequencies.shape[0], rope.magnitude, rope.interleaved
