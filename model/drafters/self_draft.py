"""Self-speculation: drafting with a cheaper pass over the model's own weights.

The pass writes keys and values past each sequence's end, where the next step overwrites them with
the true ones.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from lockstep.model.batch import Batch, Verdicts
from lockstep.model.drafters.base import Drafter, ForwardOutput, lookahead_metadata
from lockstep.model.errors import ModelError
from lockstep.model.footprint import Footprint
from lockstep.model.layers.embedding import Embedding, LMHead
from lockstep.model.layers.moe import MoE
from lockstep.model.layers.stack import HyperConnectedStack, Layer, Stack

TOP_K_DIVISOR = 2  # The draft pass routes each row to this many times fewer experts.


@dataclass
class SelfDrafter(Drafter):
    """A hybrid model drafts without its recurrent layers, and any other with fewer experts."""

    embedding: Embedding
    stack: Stack
    lm_head: LMHead

    @classmethod
    def of(cls, embedding: Embedding, stack: Stack, lm_head: LMHead) -> "SelfDrafter":
        """Make a drafter that shares these parts of the model, with their weights and caches."""
        if isinstance(stack, HyperConnectedStack):
            raise ModelError(
                "--speculative self cannot draft for this model: each of its layers has state that "
                "a draft would change. Use mtp or lookup."
            )
        hybrid = stack.footprint().recurrent_layers > 0
        moes = [layer.mlp for layer in stack.layers if isinstance(layer.mlp, MoE)]
        if not hybrid and all(moe.routing.top_k == moe.router.out_features for moe in moes):
            raise ModelError(
                "--speculative self cannot draft for a dense model, which has no experts to leave "
                "out. Use lookup or a draft model."
            )
        drafting = (_draft_layer(layer, hybrid) for layer in stack.layers)
        layers = [layer for layer in drafting if layer.mixer or layer.mlp]
        return cls(embedding, replace(stack, layers=layers), lm_head)

    def __call__(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> list[Tensor]:
        drafts = [verdicts.next_token]
        for depth in range(batch.max_proposed):
            tokens = drafts[-1].clamp(min=0)
            metadata = lookahead_metadata(batch, tokens[:, None], verdicts.position + depth, depth)
            hidden = self.stack(self.embedding(tokens), metadata)
            drafts.append(self.lm_head.best_tokens(hidden))
        return drafts[1:]

    def update_cache(self, forward: ForwardOutput, batch: Batch, verdicts: Verdicts) -> None:
        """Do nothing: the draft pass reads the model's own cache."""

    def footprint(self) -> Footprint:
        mlps = (layer.mlp for layer in self.stack.layers if layer.mlp)
        return sum((mlp.footprint() for mlp in mlps), Footprint())


def _draft_layer(layer: Layer, hybrid: bool) -> Layer:
    mlp = layer.mlp
    if isinstance(mlp, MoE) and not hybrid:
        top_k = max(mlp.routing.top_k // TOP_K_DIVISOR, 1)
        mlp = replace(mlp, routing=replace(mlp.routing, top_k=top_k))
    elif isinstance(mlp, MoE):
        # Only the original will get a counter, so draft rows do not count as expert load.
        mlp = replace(mlp)
    is_recurrent = layer.mixer and layer.mixer.footprint().recurrent_layers
    return replace(layer, mixer=None if is_recurrent else layer.mixer, mlp=mlp)
