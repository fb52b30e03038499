"""Mistral: Llama with an optional sliding window."""

from dataclasses import dataclass
from typing import ClassVar

from lockstep.model.decoder import Decoder
from lockstep.model.families import llama
from lockstep.model.families.base import Family, beside_vision_tower
from lockstep.model.loading.loader import Loader

ALIASES = beside_vision_tower("multi_modal_projector")  # In a `mistral3` checkpoint.


@dataclass(frozen=True, kw_only=True)
class MistralConfig(llama.DenseConfig):
    supported_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")

    sliding_window: int | None

    def window(self, index: int) -> int | None:
        """Return that layer's window. Without a list of layer types, all layers have one."""
        slides = not self.layer_types or self.layer_types[index] == "sliding_attention"
        return self.sliding_window if slides else None


def build(loader: Loader[MistralConfig]) -> Decoder:
    window = loader.config.window
    return llama.assemble(loader, lambda index, name: loader.attention(name, window=window(index)))


FAMILY = Family(MistralConfig, build, aliases=ALIASES)
