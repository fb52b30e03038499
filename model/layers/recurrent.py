"""Recurrent layers: the gated delta net and Mamba-2."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.footprint import Footprint, buffer_footprint, gemm_footprint
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import (
    SCAN_CHUNK,
    SUM_BYTES,
    SUMMED_COLUMNS,
    Buffer,
    Norm,
    PackedWeight,
    RecurrentState,
    RecurrentWeights,
    StateSums,
)
from lockstep.model.layers.base import Mixer, Pools
from lockstep.model.layers.parallel import Gather, ParallelLinear

MAX_CONV_WIDTH = 16  # Mirrored in csrc/causal_conv.h.
# With float16 state, these buffers carry a prompt's h from step to step without rounding.
NUM_FP32_BUFFERS = 2


@dataclass
class Recurrent(Mixer):
    """A gated delta net or a Mamba-2 layer, whose state has a fixed size for each sequence."""

    ops: Kernels
    projection: PackedWeight  # Gives the recurrence's inputs, followed by the output's gate.
    recurrence: RecurrentWeights
    norm: Norm
    norm_size: int  # The output is normalised in groups of this many values.
    out: ParallelLinear
    # Where such a group spans ranks, these gather the scan's output and its gate before the norm.
    before_norm: tuple[Gather, Gather] | None = None
    states: RecurrentState = field(init=False)
    drafted: Tensor = field(init=False)  # The drafts' projected rows, kept to replay them.

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        assert metadata.recurrent
        ops, layer = self.ops, self.recurrence
        projected = ops.linear(x, self.projection)
        if (replay_rows := metadata.replay_rows) is not None:
            ops.copy_rows(self.drafted, projected, replay_rows)
        y = self._scan(projected, metadata.recurrent)
        if self.before_norm:
            outputs, gates = self.before_norm
            y, projected = outputs(y), gates(projected[:, -layer.values_size :])
        is_mamba = layer.skip is not None
        y = ops.gated_norm(y, projected, self.norm, self.norm_size, gate_first=is_mamba)
        return self.out(y)

    def _scan(self, x: Tensor, metadata: RecurrentMetadata, steps: Tensor | None = None) -> Tensor:
        return self.ops.recurrent_scan(x, metadata, self.recurrence, self.states, self.alarm, steps)

    def footprint(self) -> Footprint:
        layer = self.recurrence
        scan_widths = {
            "causal_conv": layer.conv_out_size,
            "key_products": layer.key_products_size,
            "recurrent_scan": layer.values_size,
        }
        inputs_bytes = layer.conv_weight.nbytes + 4 * SCAN_CHUNK * layer.chunk_row_size
        own = Footprint(
            recurrent_layers=1,
            launches=5,
            h_values=layer.values_size * layer.key_dim,
            window_bytes=inputs_bytes + SUM_BYTES * sum(map(math.prod, self._sums_shapes)),
            replay_bytes=4 * self.projection.total_out_features,
            recurrent_buffers=frozenset(
                Buffer(*each, torch.float32) for each in scan_widths.items()
            ),
        )
        own += buffer_footprint("gated_norm", len(self.norm.weight), self.ops.dtype)
        own = sum((gather.footprint() for gather in self.before_norm or ()), own)
        return own + self._projection_footprint() + self.out.footprint()

    def _projection_footprint(self) -> Footprint:
        return gemm_footprint(self.projection)

    @property
    def _sums_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Those of one state's `StateSums`."""
        layer = self.recurrence
        conv_tiles = -(-layer.conv_weight.shape[1] // layer.key_dim)
        return (conv_tiles,), (layer.heads, -(-layer.value_dim // SUMMED_COLUMNS)), (SCAN_CHUNK,)

    def allocate(self, pools: Pools) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return self.ops.empty(*shape, dtype=dtype).zero_()

        layer = self.recurrence
        h_shape = (layer.heads, layer.key_dim, layer.value_dim)
        conv, h, chunk = (zeros(pools.states, *s, dtype=torch.int32) for s in self._sums_shapes)
        has_buffers = pools.h_dtype is not torch.float32
        self.states = RecurrentState(
            zeros(pools.states, *layer.conv_weight.shape),
            zeros(pools.states, *h_shape, dtype=pools.h_dtype),
            zeros(pools.states, SCAN_CHUNK, layer.chunk_row_size),
            zeros(NUM_FP32_BUFFERS, *h_shape) if has_buffers else None,
            StateSums(conv, h, chunk, h[:NUM_FP32_BUFFERS].clone() if has_buffers else None),
        )
        self.drafted = zeros(pools.replay_rows, self.projection.total_out_features)

    def commit(self, metadata: RecurrentMetadata) -> None:
        self._scan(self.drafted, metadata)

    def stored(self, block: int, state: int) -> list[Tensor]:
        states = self.states
        return [states.h[state], states.open_chunk[state], states.conv_state[state]]
