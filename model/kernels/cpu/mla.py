"""DeepSeek's operations on the tuned CPU back end."""

from collections.abc import Callable

import torch
from torch import Tensor

from model.batch import Rows, Scan
from model.kernels.cpu.memory import address, deltas
from model.kernels.mla_types import EVERY, Compressor, Connection, Pages, Turn, Window
from model.kernels.reference.mla import Latent
from model.kernels.types import Norm


class NativeLatent(Latent):
    def __init__(self, dtype: torch.dtype, kernels: dict[str, Callable[..., None]]) -> None:
        super().__init__(dtype)
        self._c = kernels

    def turn(
        self,
        out: Tensor,
        x: Tensor,
        norm: Norm | None,
        turn: Turn | None,
        rows: Rows,
        sign: int = 1,
    ) -> None:
        self._c["turn"](
            out.data_ptr(), x.data_ptr(), x.dtype is torch.float32, *_norm(norm),
            rows.positions.data_ptr(), sign, *x.shape, *out.stride()[:2], *x.stride()[:2],
            *_rotation(turn),
        )  # fmt: skip

    def keep(self, rings: Tensor, x: Tensor, scan: Scan) -> None:
        walks = map(address, (scan.walks, scan.sources, scan.counts, scan.stops))
        self._c["keep"](
            rings.data_ptr(), x.data_ptr(), rings.shape[1], rings.shape[2] * x.itemsize,
            x.stride(0) * x.itemsize, *walks, scan.counts.shape[0],
        )  # fmt: skip

    def compress(
        self, x: Tensor, rings: Tensor, compressor: Compressor, pages: Pages, rows: Rows
    ) -> None:
        assert rows.scan
        self._c["compress"](
            *map(address, (pages.entries, x, rings, compressor.bias)), *_norm(compressor.norm),
            *map(address, (rows.positions, rows.slots, rows.owners)),
            rows.scan.walks.data_ptr(), rows.scan.sources.data_ptr(), x.shape[0], x.stride(0),
            pages.entries.shape[1], pages.ratio, rings.shape[1], pages.block_size,
            *_rotation(compressor.turn),
        )  # fmt: skip

    def choose(self, out: Tensor, q: Tensor, weights: Tensor, pages: Pages, rows: Rows) -> None:
        tensors = (out, q, weights, pages.entries, rows.positions, rows.tables, rows.blocks)
        self._c["choose"](
            *map(address, tensors), *q.shape, weights.stride(0), pages.ratio, pages.block_size,
            out.shape[1],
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
        far = (pages.entries.data_ptr(), pages.ratio, pages.block_size) if pages else (0, 1, 1)
        near = [0] * 6
        if window and rows.scan:
            near = [window.fresh.data_ptr(), window.rings.data_ptr(), window.rings.shape[1]]
            near += map(address, (rows.owners, rows.scan.walks, rows.scan.sources))
        self._c["attend_latent"](
            *map(address, (out, q, sinks, rows.positions, rows.tables, rows.blocks)), *q.shape,
            out.shape[2], scale, *far, address(chosen),
            reach if chosen is None else chosen.shape[1], *near,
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
        weights = (connection.projection, connection.base, connection.scales, norm.weight)
        self._c["connect"](
            out.data_ptr(), stream.data_ptr(), *deltas(delta), mix.data_ptr(),
            *map(address, weights), out.shape[0], connection.streams, out.shape[1],
            connection.base.shape[0], connection.rounds, connection.eps, norm.eps,
        )  # fmt: skip


def _norm(norm: Norm | None) -> tuple[int, float]:
    return (norm.weight.data_ptr(), norm.eps) if norm else (0, 0.0)


def _rotation(turn: Turn | None) -> tuple[int, int, float, bool]:
    if not turn:
        return 0, 0, 1.0, False
    return turn.frequencies.data_ptr(), turn.frequencies.shape[0], turn.magnitude, turn.paired
