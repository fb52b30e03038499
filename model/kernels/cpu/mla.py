"""DeepSeek's operations on the tuned CPU back end."""

from collections.abc import Callable

import torch
from torch import Tensor

from model.batch import AttentionMetadata, RecurrentMetadata
from model.kernels.cpu.memory import address, deltas
from model.kernels.interface import MLAKernels
from model.kernels.mla_types import (
    ALL_ENTRIES,
    Compressor,
    HyperConnection,
    PagedEntries,
    RoPE,
    Window,
)
from model.kernels.types import Norm


class CpuMLAKernels(MLAKernels):
    def __init__(self, dtype: torch.dtype, kernels: dict[str, Callable[..., None]]) -> None:
        super().__init__(dtype)
        self._c = kernels

    def norm_and_rope(
        self,
        out: Tensor,
        x: Tensor,
        norm: Norm | None,
        rope: RoPE | None,
        metadata: AttentionMetadata,
        sign: int = 1,
    ) -> None:
        self._c["turn"](
            out.data_ptr(),
            x.data_ptr(),
            x.dtype is torch.float32,
            *_norm(norm),
            metadata.positions.data_ptr(),
            sign,
            *x.shape,
            *out.stride()[:2],
            *x.stride()[:2],
            *_rotation(rope),
        )

    def update_ring(self, rings: Tensor, x: Tensor, metadata: RecurrentMetadata) -> None:
        walks = map(
            address,
            (
                metadata.sequences,
                metadata.initial_states,
                metadata.num_writes,
                metadata.state_writes,
            ),
        )
        self._c["keep"](
            rings.data_ptr(),
            x.data_ptr(),
            rings.shape[1],
            rings.shape[2] * x.itemsize,
            x.stride(0) * x.itemsize,
            *walks,
            metadata.num_writes.shape[0],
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
        self._c["compress"](
            *map(address, (pages.entries, x, rings, compressor.bias)),
            *_norm(compressor.norm),
            *map(address, (metadata.positions, metadata.slot_mapping, metadata.sequence_ids)),
            metadata.recurrent.sequences.data_ptr(),
            metadata.recurrent.initial_states.data_ptr(),
            x.shape[0],
            x.stride(0),
            pages.entries.shape[1],
            pages.ratio,
            rings.shape[1],
            pages.block_size,
            *_rotation(compressor.turn),
        )

    def select_entries(
        self,
        out: Tensor,
        q: Tensor,
        weights: Tensor,
        pages: PagedEntries,
        metadata: AttentionMetadata,
    ) -> None:
        tensors = (
            out,
            q,
            weights,
            pages.entries,
            metadata.positions,
            metadata.block_table_offsets,
            metadata.block_tables,
        )
        self._c["choose"](
            *map(address, tensors),
            *q.shape,
            weights.stride(0),
            pages.ratio,
            pages.block_size,
            out.shape[1],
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
        far = (pages.entries.data_ptr(), pages.ratio, pages.block_size) if pages else (0, 1, 1)
        near = [0] * 6
        if window and metadata.recurrent:
            near = [window.fresh.data_ptr(), window.rings.data_ptr(), window.rings.shape[1]]
            near += map(
                address,
                (
                    metadata.sequence_ids,
                    metadata.recurrent.sequences,
                    metadata.recurrent.initial_states,
                ),
            )
        self._c["attend_latent"](
            *map(
                address,
                (
                    out,
                    q,
                    sinks,
                    metadata.positions,
                    metadata.block_table_offsets,
                    metadata.block_tables,
                ),
            ),
            *q.shape,
            out.shape[2],
            scale,
            *far,
            address(chosen),
            reach if chosen is None else chosen.shape[1],
            *near,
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
        self._c["connect"](
            out.data_ptr(),
            residual.data_ptr(),
            *deltas(delta),
            mix.data_ptr(),
            *map(address, weights),
            out.shape[0],
            connection.num_residuals,
            out.shape[1],
            connection.base.shape[0],
            connection.sinkhorn_iterations,
            connection.eps,
            norm.eps,
        )


def _norm(norm: Norm | None) -> tuple[int, float]:
    return (norm.weight.data_ptr(), norm.eps) if norm else (0, 0.0)


def _rotation(rope: RoPE | None) -> tuple[int, int, float, bool]:
    if not rope:
        return 0, 0, 1.0, False
    return rope.frequencies.data_ptr(), rope.frequencies.shape[0], rope.magnitude, rope.interleaved
