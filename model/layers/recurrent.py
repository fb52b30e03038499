"""Recurrent layers: the gated delta net and Mamba-2."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from model.batch import Rows, Scan
from model.footprint import Footprint, buffer, product
from model.kernels.reference.ops import Kernels
from model.kernels.types import Buffer, Matrix, Norm, Recurrence, States
from model.layers.base import Mixer, Pools

STAGES = 2


@dataclass
class Recurrent(Mixer):
    """A gated delta net, or Mamba-2."""

    ops: Kernels
    projection: Matrix  # To the recurrence's inputs, and then the output's gate.
    recurrence: Recurrence
    norm: Norm
    norm_size: int
    out: Matrix
    states: States = field(init=False)
    drafted: Tensor = field(init=False)  # The drafts' projected rows, for a replay.

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        assert rows.scan
        ops, layer = self.ops, self.recurrence
        projected = ops.linear(x, self.projection)
        if rows.replayed is not None:
            torch.index_select(projected, 0, rows.replayed, out=self.drafted[: len(rows.replayed)])
        y = ops.recur(projected, rows.scan, layer, self.states)
        y = ops.gated_norm(y, projected, self.norm, self.norm_size, layer.skip is not None)
        return ops.linear(y, self.out)

    def footprint(self) -> Footprint:
        layer = self.recurrence
        scanned = {"convolve": layer.mixed, "recur": layer.values}
        own = Footprint(
            recurrent_layers=1,
            h_values=layer.values * layer.key_dim,
            window_bytes=layer.taps.nbytes,
            replay_bytes=4 * self.projection.width,
            scan_buffers=frozenset(Buffer(*each, torch.float32) for each in scanned.items()),
        )
        own += buffer("gated_norm", layer.values, self.ops.dtype)
        return own + product(self.projection) + product(self.out)

    def allocate(self, pools: Pools) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return self.ops.empty(*shape, dtype=dtype).zero_()

        layer = self.recurrence
        h = (layer.heads, layer.key_dim, layer.value_dim)
        self.states = States(
            zeros(pools.states, *layer.taps.shape),
            zeros(pools.states, *h, dtype=pools.h_dtype),
            None if pools.h_dtype is torch.float32 else zeros(STAGES, *h),
        )
        self.drafted = zeros(pools.replay_rows, self.projection.width)

    def commit(self, scan: Scan) -> None:
        self.ops.recur(self.drafted, scan, self.recurrence, self.states)

    def disturb(self, block: int, state: int) -> None:
        self.states.h[state].neg_()
