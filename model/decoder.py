"""A loaded model, as the step sees it: the same for every family."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from model.batch import Batch, Rows
from model.drafters.base import Drafter, Forward
from model.footprint import Footprint
from model.layers.base import Mixer, Pools
from model.layers.embedding import Embedding, Head
from model.layers.moe import MoE
from model.layers.stack import Layer, Stack


@dataclass
class Decoder:
    embedding: Embedding
    stack: Stack
    head: Head
    drafter: Drafter | None = None
    load: Tensor = field(init=False)  # [MoE layers, experts] rows routed so far

    def __call__(self, rows: Rows) -> Forward:
        stream, wanted = self.embedding(rows.tokens), self.drafter.taps if self.drafter else ()
        taps = dict.fromkeys(wanted, stream)
        return Forward(stream, self.stack(stream, rows, taps), [taps[layer] for layer in wanted])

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
        shares = [moe.rows_by_rank(rows) for moe, rows in zip(self.moes, load, strict=True)]
        return [sum(layers) for layers in zip(*shares, strict=True)]

    def footprint(self) -> Footprint:
        return self.stack.footprint() + (self.drafter.footprint() if self.drafter else Footprint())

    def allocate(self, pools: Pools) -> None:
        for mixer in self.mixers:
            mixer.allocate(pools)
        experts = max((moe.router.outputs for moe in self.moes), default=0)
        self.load = torch.zeros(len(self.moes), experts, device=self.stack.ops.device).long()
        for moe, load in zip(self.moes, self.load, strict=True):
            moe.routing = replace(moe.routing, load=load)

    def commit(self, batch: Batch, accepted: Tensor) -> None:
        """Take the rejected drafts out of recurrent state, without reading `accepted` on the host.

        To replay, the slot was left before the drafts, and now walks the accepted ones. Otherwise
        it was left after them all, and on a reject takes the state kept before that draft.
        """
        if (scan := batch.undo) is None:
            return
        if batch.rows.replayed is not None:
            scan = replace(scan, counts=accepted)
        else:
            rejected = (accepted < batch.drafts).int()
            scan = replace(scan, sources=scan.sources + accepted, counts=rejected)
        for mixer in self.mixers:
            mixer.commit(scan)

    def disturb(self, block: int, state: int) -> None:
        """For a drill: recurrent state if there is any, and otherwise a block of KV cache."""
        recurrent = [mixer for mixer in self.mixers if mixer.footprint().recurrent_layers]
        for mixer in recurrent or self.mixers:
            mixer.disturb(block, state)
