"""Multi-head latent attention (MLA), which caches one latent entry for each token.

The other layers that run on the MLA kernels share the two base classes.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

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
from lockstep.model.kernels.kv_cache import to_cache
from lockstep.model.kernels.mla_types import SPLIT_ROWS, PagedEntries, RoPE
from lockstep.model.kernels.types import Norm, PackedWeight
from lockstep.model.layers.base import Mixer, Pools


def allocate_pages(
    pools: Pools, dim: int, dtype: torch.dtype, device: torch.device
) -> PagedEntries:
    """Allocate a cache with one entry for each token."""
    entries = torch.empty((pools.blocks + 1) * pools.block_size, dim, dtype=dtype, device=device)
    return PagedEntries(entries, 1, pools.block_size, pools.positions)


def store_entries(pages: PagedEntries, entries: Tensor, metadata: AttentionMetadata) -> None:
    """Write each row's entry to such a cache. Masked rows go to the padding block."""
    slots = metadata.slot_mapping.where(metadata.positions >= 0, len(pages.entries) - 1)
    pages.entries.index_copy_(0, slots.long(), to_cache(entries, pages.entries.dtype))


class BufferedMixer(Mixer):
    """A mixer that names the buffers for its results, because the MLA kernels allocate none."""

    ops: Kernels

    @abstractmethod
    def _describe_buffers(self) -> dict[str, tuple[int, int]]:
        """Return the shape of one row of each buffer, as (heads, values in a head)."""

    @cached_property
    def _buffer_shapes(self) -> dict[str, tuple[int, int]]:
        return self._describe_buffers()

    def _buffers(self, rows: int) -> dict[str, Tensor]:
        ops = self.ops
        return {
            name: ops.buffer(name, rows, heads * dim, ops.dtype).view(rows, heads, dim)
            for name, (heads, dim) in self._buffer_shapes.items()
        }

    def footprint(self) -> Footprint:
        buffers = (
            buffer_footprint(name, math.prod(shape), self.ops.dtype)
            for name, shape in self._buffer_shapes.items()
        )
        return sum(buffers, Footprint())


class PagedMixer(BufferedMixer):
    """A mixer that caches each token's row of the buffer named "entry" in the KV blocks."""

    pages: PagedEntries

    @property
    def _entry_dim(self) -> int:
        return self._buffer_shapes["entry"][1]

    def footprint(self) -> Footprint:
        token_bytes = self._entry_dim * self.ops.kv_dtype.itemsize
        return super().footprint() + Footprint(token_bytes=token_bytes)

    def allocate(self, pools: Pools) -> None:
        self.pages = allocate_pages(pools, self._entry_dim, self.ops.kv_dtype, self.ops.device)

    def commit(self, metadata: RecurrentMetadata) -> None:
        """Do nothing: no row attends to a rejected one, and the next step overwrites it."""

    def stored(self, block: int, state: int) -> list[Tensor]:
        return [self.pages.in_block(block)]


@dataclass
class LatentAttention(PagedMixer):
    """MLA with its up-projections absorbed, so that keys and values are never expanded.

    Instead, each head's query is projected into the latent space, and its result out of it. A
    cached entry is the normalised KV latent, followed by the key's RoPE part.
    """

    ops: Kernels
    down: PackedWeight  # Gives the queries (or their latent), the KV latent, the key's RoPE part.
    # From the queries' latent to every head's part without RoPE, then every head's part with it.
    query_up: tuple[Norm, PackedWeight] | None
    norm: Norm  # Of the KV latent.
    rope: RoPE
    to_latent: PackedWeight  # For each head, the keys' up-projection, transposed.
    from_latent: PackedWeight  # For each head, the values' up-projection.
    out: PackedWeight
    scale: float

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        ops, norm_and_rope, buffers = self.ops, self.ops.mla.norm_and_rope, self._buffers(len(x))
        heads, rank, dim = len(self.to_latent.data), self.to_latent.out_features, self._entry_dim
        projected = ops.linear(x, self.down, "down")[:, None]

        entry = buffers["entry"]
        kv_latent, k_rope = projected[..., -dim : rank - dim], projected[..., rank - dim :]
        norm_and_rope(entry[..., :rank], kv_latent, self.norm, None, metadata)
        norm_and_rope(entry[..., rank:], k_rope, None, self.rope, metadata)
        store_entries(self.pages, entry[:, 0], metadata)

        q, queries = projected[..., :-dim], buffers["queries"]
        if self.query_up:
            q_norm, q_up = self.query_up
            norm_and_rope(buffers["query latent"], q, q_norm, None, metadata)
            q = ops.linear(buffers["query latent"][:, 0], q_up)[:, None]
        q_nope, q_rope = q[:, 0].tensor_split([heads * self.to_latent.in_features], 1)
        # With neither a norm nor RoPE, this only converts to the model's dtype.
        norm_and_rope(buffers["q_nope"], q_nope.unflatten(1, (heads, -1)), None, None, metadata)
        ops.batched_gemm(queries[..., :rank], buffers["q_nope"], self.to_latent)
        q_rope = q_rope.unflatten(1, (heads, -1))
        norm_and_rope(queries[..., rank:], q_rope, None, self.rope, metadata)

        attended, selected = buffers["attended"], self._select(x, buffers, metadata)
        ops.mla.attend(attended, queries, self.scale, metadata, self.pages, selected=selected)
        ops.batched_gemm(buffers["values"], attended, self.from_latent)
        return ops.linear(buffers["values"].flatten(1), self.out)

    def _select(
        self, x: Tensor, buffers: dict[str, Tensor], metadata: AttentionMetadata
    ) -> Tensor | None:
        """Return the entries that each row attends to, or None for all."""
        return None

    def _describe_buffers(self) -> dict[str, tuple[int, int]]:
        heads = len(self.to_latent.data)
        dim = self.to_latent.out_features + 2 * len(self.rope.frequencies)
        shapes = {
            "entry": (1, dim),
            "q_nope": (heads, self.to_latent.in_features),
            "queries": (heads, dim),
            "attended": (heads, self.from_latent.in_features),
            "values": (heads, self.from_latent.out_features),
        }
        if self.query_up:
            shapes["query latent"] = (1, self.query_up[1].in_features)
        return shapes

    def footprint(self) -> Footprint:
        attended = len(self.from_latent.data) * self.from_latent.in_features
        own = Footprint(max_in_features=attended, split_bytes=attended * SPLIT_ROWS // 48)
        own += attention_footprint(math.prod(self._buffer_shapes["queries"]) + attended)
        own += super().footprint() + gemm_footprint(self.query_up[1] if self.query_up else None)
        return own + gemm_footprint(self.down, "down") + gemm_footprint(self.out)
