"""Kimi delta attention (KDA): a gated delta net with a decay for each channel of a key."""

from dataclasses import KW_ONLY, dataclass, field

from torch import Tensor

from lockstep.model.batch import AttentionMetadata, RecurrentMetadata
from lockstep.model.footprint import Footprint, buffer_footprint, gemm_footprint
from lockstep.model.kernels.types import PackedWeight
from lockstep.model.layers.base import Pools
from lockstep.model.layers.recurrent import Recurrent


@dataclass
class DeltaAttention(Recurrent):
    """Its time steps and its output's gate each have a low rank.

    `projection` gives the queries, keys, values and update rates, and then those two latents.
    """

    _: KW_ONLY
    steps_up: PackedWeight
    gate_up: PackedWeight
    drafted_steps: Tensor = field(init=False)

    def __call__(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        assert metadata.recurrent
        ops, rank = self.ops, self.steps_up.in_features
        projected = ops.linear(x, self.projection, "down")

        def expand(latent: Tensor, weight: PackedWeight) -> Tensor:
            converted = ops.buffer("gate latent", len(x), rank, ops.dtype)
            ops.mla.norm_and_rope(converted[:, None], latent[:, None], None, None, metadata)
            return ops.linear(converted, weight)

        steps = expand(projected[:, -2 * rank : -rank], self.steps_up)
        if (replay_rows := metadata.replay_rows) is not None:
            ops.copy_rows(self.drafted, projected, replay_rows)
            ops.copy_rows(self.drafted_steps, steps, replay_rows)
        y = self._scan(projected, metadata.recurrent, steps)
        gates = expand(projected[:, -rank:], self.gate_up)
        y = ops.gated_norm(y, gates, self.norm, self.norm_size, gate_first=False, silu=False)
        return self.out(y)

    def _projection_footprint(self) -> Footprint:
        own = Footprint(launches=2, replay_bytes=4 * self.recurrence.decays)
        own += buffer_footprint("gate latent", self.steps_up.in_features, self.ops.dtype)
        own += gemm_footprint(self.steps_up) + gemm_footprint(self.gate_up)
        return own + gemm_footprint(self.projection, "down")

    def allocate(self, pools: Pools) -> None:
        super().allocate(pools)
        self.drafted_steps = self.drafted.new_zeros(pools.replay_rows, self.recurrence.decays)

    def commit(self, metadata: RecurrentMetadata) -> None:
        self._scan(self.drafted, metadata, self.drafted_steps)
