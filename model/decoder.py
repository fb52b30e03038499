"""A loaded model, as the step sees it: the same for every family."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from model.batch import AttentionMetadata, Batch
from model.drafters.base import Drafter, ForwardOutput
from model.footprint import Footprint
from model.layers.base import Mixer, Pools
from model.layers.embedding import Embedding, LMHead
from model.layers.moe import MoE
from model.layers.stack import Layer, Stack


@dataclass
class Decoder:
    embedding: Embedding
    stack: Stack
    lm_head: LMHead
    drafter: Drafter | None = None
    expert_load: Tensor = field(init=False)  # [MoE layers, experts] rows routed so far

    def __call__(self, metadata: AttentionMetadata) -> ForwardOutput:
        residual, wanted = (
            self.embedding(metadata.tokens),
            self.drafter.aux_layers if self.drafter else (),
        )
        taps = dict.fromkeys(wanted, residual)
        return ForwardOutput(
            residual, self.stack(residual, metadata, taps), [taps[layer] for layer in wanted]
        )

    @property
    def layers(self) -> list[Layer]:
        """The drafter's are included."""
        return self.stack.layers + (self.drafter.layers if self.drafter else [])

    @property
    def mixers(self) -> list[Mixer]:
        return [layer.mixer for layer in self.layers]

    @property
    def moes(self) -> list[MoE]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoE)]

    def rows_by_rank(self, load: list[list[int]]) -> list[int]:
        """What each rank's experts took of `load`."""
        shares = [
            moe.dispatcher.rows_by_rank(rows) for moe, rows in zip(self.moes, load, strict=True)
        ]
        return [sum(layers) for layers in zip(*shares, strict=True)]

    def footprint(self) -> Footprint:
        return self.stack.footprint() + (self.drafter.footprint() if self.drafter else Footprint())

    def allocate(self, pools: Pools) -> None:
        for mixer in self.mixers:
            mixer.allocate(pools)
        experts = max((moe.router.out_features for moe in self.moes), default=0)
        self.expert_load = torch.zeros(len(self.moes), experts, device=self.stack.ops.device).long()
        for moe, load in zip(self.moes, self.expert_load, strict=True):
            moe.routing = replace(moe.routing, expert_load=load)

    def commit(self, batch: Batch, accepted: Tensor) -> None:
        """Take the rejected drafts out of recurrent state, without reading `accepted` on the host.

        To replay, the slot was left before the drafts, and now walks the accepted ones. Otherwise
        it was left after them all, and on a reject takes the state kept before that draft.
        """
        if (scan := batch.rollback) is None:
            return
        if batch.metadata.replay_rows is not None:
            scan = replace(scan, num_writes=accepted)
        else:
            rejected = (accepted < batch.num_drafts).int()
            scan = replace(scan, initial_states=scan.initial_states + accepted, num_writes=rejected)
        for mixer in self.mixers:
            mixer.commit(scan)

    def corrupt(self, block: int, state: int) -> None:
        """For a drill: recurrent state if there is any, and otherwise a block of KV cache."""
        recurrent = [mixer for mixer in self.mixers if mixer.footprint().recurrent_layers]
        for mixer in recurrent or self.mixers:
            mixer.corrupt(block, state)
