"""DeepSeek-V3's attention, which caches one latent row for each token."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from model.batch import AttentionMetadata, RecurrentMetadata
from model.footprint import Footprint, buffer_footprint, gemm_footprint
from model.kernels.interface import Kernels
from model.kernels.mla_types import SPLIT_ROWS, PagedEntries, RoPE
from model.kernels.types import Norm, PackedWeight
from model.layers.base import Mixer, Pools


class Buffered(Mixer):
    """What DeepSeek's attentions share: named buffers, each a number of parts of some width."""

    ops: Kernels

    @abstractmethod
    def _shapes(self) -> dict[str, tuple[int, int]]: ...

    @cached_property
    def _buffers(self) -> dict[str, tuple[int, int]]:
        return self._shapes()

    def _room(self, count: int) -> dict[str, Tensor]:
        ops = self.ops
        return {
            name: ops.buffer(name, count, parts * width, ops.dtype).view(count, parts, width)
            for name, (parts, width) in self._buffers.items()
        }

    def footprint(self) -> Footprint:
        each = (
            buffer_footprint(name, math.prod(size), self.ops.dtype)
            for name, size in self._buffers.items()
        )
        return sum(each, Footprint())


class Paged(Buffered):
    """Keeps the buffer named "entry" for each token, in the KV cache's blocks."""

    pages: PagedEntries

    @property
    def _dim(self) -> int:
        return self._buffers["entry"][1]

    def _store(self, entries: Tensor, metadata: AttentionMetadata) -> None:
        """Masked rows go to the padding block."""
        slots = metadata.slot_mapping.where(metadata.positions >= 0, len(self.pages.entries) - 1)
        self.pages.entries.index_copy_(0, slots.long(), entries)

    def footprint(self) -> Footprint:
        return super().footprint() + Footprint(token_bytes=self._dim * self.ops.dtype.itemsize)

    def allocate(self, pools: Pools) -> None:
        ops, slots = self.ops, (pools.blocks + 1) * pools.block_size
        entries = torch.empty(slots, self._dim, dtype=ops.dtype, device=ops.device)
        self.pages = PagedEntries(entries, 1, pools.block_size, pools.positions)

    def commit(self, metadata: RecurrentMetadata) -> None:
        """Nothing attends to a rejected row, and the next step overwrites it."""

    def corrupt(self, block: int, state: int) -> None:
        size = self.pages.block_size
        self.pages.entries.narrow(0, block * size, size).neg_()


@dataclass
class LatentAttention(Paged):
    """Keys and values are never expanded: each head's query is taken into the latent's space
    instead, and its result out of it."""

    ops: Kernels
    down: PackedWeight  # To the queries or their latent, then the latent, then the rotary key.
    query_up: (
        tuple[Norm, PackedWeight] | None
    )  # To all heads' plain parts, then their rotary parts.
    norm: Norm
    turn: RoPE
    to_latent: PackedWeight
    from_latent: PackedWeight
    out: PackedWeight
    scale: float

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        ops, turn, room = self.ops, self.ops.mla.norm_and_rope, self._room(len(x))
        heads, rank, dim = len(self.to_latent.data), self.to_latent.out_features, self._dim
        projected = ops.linear(x, self.down, "down")[:, None]
        q, entry = projected[..., :-dim], room["entry"]
        turn(entry[..., :rank], projected[..., -dim : rank - dim], self.norm, None, metadata)
        turn(entry[..., rank:], projected[..., rank - dim :], None, self.turn, metadata)
        self._store(entry[:, 0], metadata)
        if self.query_up:
            turn(room["query latent"], q, self.query_up[0], None, metadata)
            q = ops.linear(room["query latent"][:, 0], self.query_up[1])[:, None]
        plain, rotary = q[:, 0].tensor_split([heads * self.to_latent.in_features], 1)
        turn(room["plain"], plain.unflatten(1, (heads, -1)), None, None, metadata)
        ops.batched_gemm(room["queries"][..., :rank], room["plain"], self.to_latent)
        turn(
            room["queries"][..., rank:], rotary.unflatten(1, (heads, -1)), None, self.turn, metadata
        )
        ops.mla.attend(room["attended"], room["queries"], self.scale, metadata, self.pages)
        ops.batched_gemm(room["values"], room["attended"], self.from_latent)
        return ops.linear(room["values"].flatten(1), self.out)

    def _shapes(self) -> dict[str, tuple[int, int]]:
        heads = len(self.to_latent.data)
        dim = self.to_latent.out_features + 2 * len(self.turn.frequencies)
        return {
            "entry": (1, dim),
            "plain": (heads, self.to_latent.in_features),
            "queries": (heads, dim),
            "attended": (heads, self.from_latent.in_features),
            "values": (heads, self.from_latent.out_features),
        } | ({"query latent": (1, self.query_up[1].in_features)} if self.query_up else {})

    def footprint(self) -> Footprint:
        attended = len(self.from_latent.data) * self.from_latent.in_features
        own = Footprint(max_in_features=attended, split_bytes=attended * SPLIT_ROWS // 48)
        own += super().footprint() + gemm_footprint(self.query_up[1] if self.query_up else None)
        return own + gemm_footprint(self.down, "down") + gemm_footprint(self.out)
