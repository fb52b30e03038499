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
    products_footprint,
    split_footprint,
)
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.mla_types import LATENT_SEGMENT_KEYS, PagedEntries, RoPE
from lockstep.model.kernels.types import SUM_BYTES, Norm, PackedWeight
from lockstep.model.layers.base import Mixer, Pools
from lockstep.model.layers.parallel import ParallelLinear


def allocate_pages(
    pools: Pools, dim: int, dtype: torch.dtype, device: torch.device
) -> PagedEntries:
    """Allocate a cache with one entry for each token."""
    entries = torch.empty((pools.blocks + 1) * pools.block_size, dim, dtype=dtype, device=device)
    sums = entries.new_empty(len(entries), dtype=torch.int32)
    return PagedEntries(entries, 1, pools.block_size, pools.positions, sums)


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
        token_bytes = self._entry_dim * self.ops.kv_dtype.itemsize + SUM_BYTES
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
    cached entry is the normalised KV latent, followed by the key's RoPE part. All heads share it,
    so every rank has the whole cache, beside its own heads.
    """

    ops: Kernels
    down: PackedWeight  # Gives the queries (or their latent), the KV latent, the key's RoPE part.
    # From the queries' latent to every head's part without RoPE, then every head's part with it.
    query_up: tuple[Norm, PackedWeight] | None
    norm: Norm  # Of the KV latent.
    rope: RoPE
    to_latent: PackedWeight  # For each head, the keys' up-projection, transposed.
    from_latent: PackedWeight  # For each head, the values' up-projection.
    out: ParallelLinear
    scale: float

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        ops, buffers, rank = self.ops, self._buffers(len(x)), self.to_latent.out_features
        projected = ops.linear(x, self.down, "down")[:, None]
        latent = (buffers["query latent"], self.query_up[0]) if self.query_up else None
        ops.mla.cache_latents(
            self.pages, buffers["entry"], projected, self.norm, self.rope, metadata, latent
        )

        q, queries = projected[:, 0, : -self._entry_dim], buffers["queries"]
        if self.query_up:
            q = ops.linear(buffers["query latent"][:, 0], self.query_up[1])
        ops.mla.split_queries(buffers["q_nope"], queries[..., rank:], q, self.rope, metadata)
        ops.batched_gemm(queries[..., :rank], buffers["q_nope"], self.to_latent)

        attended, selected = buffers["attended"], self._select(x, buffers, metadata)
        ops.mla.attend(
            attended, queries, self.scale, metadata, self.pages, selected=selected, alarm=self.alarm
        )
        ops.batched_gemm(buffers["values"], attended, self.from_latent)
        return self.out(buffers["values"].flatten(1))

    def _select(
        self, x: Tensor, buffers: dict[str, Tensor], metadata: AttentionMetadata
    ) -> Tensor | None:
        """Return the entries that each row attends to, or None for all."""
        return None

    def _split_footprint(self, max_keys: int | None = None) -> Footprint:
        heads, dim = len(self.from_latent.data), self.from_latent.in_features
        return split_footprint(heads, dim, LATENT_SEGMENT_KEYS, max_keys=max_keys)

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
        own = Footprint(max_in_features=attended, launches=3) + self._split_footprint()
        own += products_footprint(self.to_latent, self.from_latent)
        own += attention_footprint(math.prod(self._buffer_shapes["queries"]) + attended)
        own += super().footprint() + gemm_footprint(self.query_up[1] if self.query_up else None)
        return own + gemm_footprint(self.down, "down") + self.out.footprint()
