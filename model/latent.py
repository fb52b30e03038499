"""DeepSeek-V3's attention, which caches one latent row for each token."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from model.batch import Rows, Scan
from model.footprint import Footprint, buffer, product
from model.kernels.latent import SPLIT_ROWS, Pages, Turn
from model.kernels.reference import Kernels
from model.kernels.types import Matrix, Norm
from model.mixers import Mixer, Pools


def token_pages(ops: Kernels, pools: Pools, dim: int) -> Pages:
    entries = torch.empty(
        (pools.blocks + 1) * pools.block_size, dim, dtype=ops.dtype, device=ops.device
    )
    return Pages(entries, 1, pools.block_size, pools.positions)


def store(pages: Pages, x: Tensor, rows: Rows) -> None:
    """An entry for each row. Masked ones go to the padding block."""
    slots = rows.slots.where(rows.positions >= 0, len(pages.entries) - 1)
    pages.entries.index_copy_(0, slots.long(), x)


def negate_block(pages: Pages, block: int) -> None:
    pages.entries.narrow(0, block * pages.block_size, pages.block_size).neg_()


@dataclass
class LatentAttention(Mixer):
    """Keys and values are never expanded: each head's query is taken into the latent's space
    instead, and its result out of it."""

    ops: Kernels
    down: Matrix  # To the queries or their latent, then the latent, then the rotary key.
    query_up: tuple[Norm, Matrix] | None  # To all heads' plain parts, then their rotary parts.
    norm: Norm
    turn: Turn
    to_latent: Matrix
    from_latent: Matrix
    out: Matrix
    scale: float
    pages: Pages = field(init=False)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        ops, turn, count = self.ops, self.ops.latent.turn, len(x)
        heads, rank, dim = len(self.to_latent.data), self.to_latent.outputs, self._dim
        room = {
            name: ops.buffer(name, count, parts * width, ops.dtype).view(count, parts, width)
            for name, (parts, width) in self._buffers.items()
        }
        projected = ops.linear(x, self.down, "down")[:, None]
        q, entry = projected[..., :-dim], room["entry"]
        turn(entry[..., :rank], projected[..., -dim : rank - dim], self.norm, None, rows)
        turn(entry[..., rank:], projected[..., rank - dim :], None, self.turn, rows)
        store(self.pages, entry[:, 0], rows)
        if self.query_up:
            turn(room["query latent"], q, self.query_up[0], None, rows)
            q = ops.linear(room["query latent"][:, 0], self.query_up[1])[:, None]
        plain, rotary = q[:, 0].tensor_split([heads * self.to_latent.inputs], 1)
        turn(room["plain"], plain.unflatten(1, (heads, -1)), None, None, rows)
        ops.diagonal(room["queries"][..., :rank], room["plain"], self.to_latent)
        turn(room["queries"][..., rank:], rotary.unflatten(1, (heads, -1)), None, self.turn, rows)
        ops.latent.attend(room["attended"], room["queries"], self.scale, rows, self.pages)
        ops.diagonal(room["values"], room["attended"], self.from_latent)
        return ops.linear(room["values"].flatten(1), self.out)

    @property
    def _dim(self) -> int:
        return self.to_latent.outputs + 2 * len(self.turn.frequencies)

    @property
    def _buffers(self) -> dict[str, tuple[int, int]]:
        heads = len(self.to_latent.data)
        return {
            "entry": (1, self._dim),
            "plain": (heads, self.to_latent.inputs),
            "queries": (heads, self._dim),
            "attended": (heads, self.from_latent.inputs),
            "values": (heads, self.from_latent.outputs),
        } | ({"query latent": (1, self.query_up[1].inputs)} if self.query_up else {})

    def footprint(self) -> Footprint:
        dtype, attended = self.ops.dtype, len(self.from_latent.data) * self.from_latent.inputs
        own = Footprint(
            token_bytes=self._dim * dtype.itemsize,
            inputs=attended,
            split_bytes=attended * SPLIT_ROWS // 48,
        )
        for name, (parts, width) in self._buffers.items():
            own += buffer(name, parts * width, dtype)
        own += product(self.query_up[1] if self.query_up else None)
        return own + product(self.down, "down") + product(self.out)

    def allocate(self, pools: Pools) -> None:
        self.pages = token_pages(self.ops, pools, self._dim)

    def commit(self, scan: Scan) -> None:
        """Nothing attends to a rejected row, and the next step overwrites it."""

    def disturb(self, block: int, state: int) -> None:
        negate_block(self.pages, block)
