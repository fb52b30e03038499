"""Multi-head latent attention (MLA), which caches one latent entry for each token.

The other layers that run on the MLA kernels share the two base classes.
"""

import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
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
from lockstep.model.kernels.types import SUM_BYTES, Norm, PackedWeight, RowScale
from lockstep.model.layers.base import Mixer, Pools
from lockstep.model.layers.parallel import ParallelLinear


def allocate_pages(
    pools: Pools, dim: int, dtype: torch.dtype, device: torch.device, ratio: int = 1
) -> PagedEntries:
    """Allocate a cache with one entry for every `ratio` tokens."""
    count = (pools.blocks + 1) * -(-pools.block_size // ratio)
    entries = torch.empty(count, dim, dtype=dtype, device=device)
    sums = entries.new_empty(len(entries), dtype=torch.int32)
    return PagedEntries(entries, ratio, pools.block_size, pools.positions, sums)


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
    rope: RoPE | None  # Without one, queries and keys have no second part.
    to_latent: PackedWeight  # For each head, the keys' up-projection, transposed.
    from_latent: PackedWeight  # For each head, the values' up-projection.
    out: ParallelLinear
    scale: float
    _: KW_ONLY
    query_scale: RowScale | None = None
    sinks: Tensor | None = None  # For each head, one more score in the softmax.
    gate: PackedWeight | None = None  # The sigmoids of its outputs scale the heads' results.

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        ops, buffers, rank = self.ops, self._buffers(len(x)), self.to_latent.out_features
        projected = ops.linear(x, self.down, "down")[:, None]
        latent = (buffers["query latent"], self.query_up[0]) if self.query_up else None
        ops.mla.cache_latents(
            self.pages, buffers["entry"], projected, self.norm, self.rope, metadata, latent
        )

        q, queries, size = projected[:, 0], buffers["queries"], projected.shape[2] - self._entry_dim
        if self.query_up:
            q = ops.linear(buffers["query latent"][:, 0], self.query_up[1])
            size = q.shape[1]
        if self.query_scale:
            ops.scale_columns(q, range(size), metadata.positions, self.query_scale)
        q = q[:, :size]
        ops.mla.split_queries(buffers["q_nope"], queries[..., rank:], q, self.rope, metadata)
        ops.batched_gemm(queries[..., :rank], buffers["q_nope"], self.to_latent)

        attended, selected = buffers["attended"], self._select(x, buffers, metadata)
        ops.mla.attend(
            attended,
            queries,
            self.scale,
            metadata,
            self.pages,
            selected=selected,
            sinks=self.sinks,
            alarm=self.alarm,
            pool_size=self._pool_size,
        )
        ops.batched_gemm(buffers["values"], attended, self.from_latent)
        values = buffers["values"].flatten(1)
        if self.gate:
            values = ops.sigmoid_gate(values, ops.linear(x, self.gate))
        return self.out(values)

    def _select(
        self, x: Tensor, buffers: dict[str, Tensor], metadata: AttentionMetadata
    ) -> Tensor | None:
        """Return the pools of entries that each row attends to, or None for all."""
        return None

    @property
    def _pool_size(self) -> int:
        return 1

    def _split_footprint(self, max_keys: int | None = None) -> Footprint:
        heads, dim = len(self.from_latent.data), self.from_latent.in_features
        return split_footprint(heads, dim, LATENT_SEGMENT_KEYS, max_keys=max_keys)

    def _describe_buffers(self) -> dict[str, tuple[int, int]]:
        heads = len(self.to_latent.data)
        dim = self.to_latent.out_features + (2 * len(self.rope.frequencies) if self.rope else 0)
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
        launches = 3 + bool(self.query_scale) + bool(self.gate)
        own = Footprint(max_in_features=attended, launches=launches) + self._split_footprint()
        own += gemm_footprint(self.gate)
        own += products_footprint(self.to_latent, self.from_latent)
        own += attention_footprint(math.prod(self._buffer_shapes["queries"]) + attended)
        own += super().footprint() + gemm_footprint(self.query_up[1] if self.query_up else None)
        return own + gemm_footprint(self.down, "down") + self.out.footprint()
