"""Self-speculation: drafting with a cheaper pass over the model's own weights.

The pass writes keys and values past each sequence's end, where the next step writes the true ones.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from model.batch import Batch, Verdicts
from model.drafters.base import Drafter, ForwardOutput, rows_ahead
from model.errors import ModelError
from model.footprint import Footprint
from model.layers.embedding import Embedding, LMHead
from model.layers.moe import MoE
from model.layers.stack import HyperConnectedStack, Layer, Stack

FEWER_EXPERTS = 2  # The pass routes to this many times fewer.


@dataclass
class SelfDrafter(Drafter):
    embedding: Embedding
    stack: Stack
    head: LMHead

    @classmethod
    def of(cls, embedding: Embedding, stack: Stack, head: LMHead) -> "SelfDrafter":
        """A hybrid skips its recurrent layers, and any other model some of each row's experts."""
        if isinstance(stack, HyperConnectedStack):
            raise ModelError(
                "--speculative self cannot draft for this model: each of its layers has state that "
                "a draft would change. Use mtp or lookup."
            )
        hybrid = stack.footprint().recurrent_layers > 0
        layers = [_lighter(layer, hybrid) for layer in stack.layers]
        return cls(embedding, replace(stack, layers=layers), head)

    def __call__(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> list[Tensor]:
        drafts = [verdicts.next_token]
        for depth in range(batch.max_proposed):
            tokens = drafts[-1].clamp(min=0)
            rows = rows_ahead(batch, tokens[:, None], verdicts.position + depth, depth)
            drafts.append(self.head.argmax(self.head(self.stack(self.embedding(tokens), rows))))
        return drafts[1:]

    def update_cache(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> None:
        """It reads the model's own cache."""

    def footprint(self) -> Footprint:
        return sum((layer.mlp.footprint() for layer in self.stack.layers), Footprint())


def _lighter(layer: Layer, hybrid: bool) -> Layer:
    mlp = layer.mlp
    if isinstance(mlp, MoE) and not hybrid:
        top_k = max(mlp.routing.top_k // FEWER_EXPERTS, 1)
        mlp = replace(mlp, routing=replace(mlp.routing, top_k=top_k))
    elif isinstance(mlp, MoE):
        mlp = replace(mlp)  # A copy, so that its rows are not counted as load.
    return replace(layer, mlp=mlp, skips_mixer=layer.mixer.footprint().recurrent_layers > 0)
