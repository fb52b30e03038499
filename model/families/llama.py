"""Llama, and what the other dense families share with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

from lockstep.model.config import Computed, ModelConfig, count_slices
from lockstep.model.decoder import Decoder
from lockstep.model.families.base import Family
from lockstep.model.layers.base import Mixer
from lockstep.model.layers.moe import MoE
from lockstep.model.layers.stack import Layer
from lockstep.model.loading.loader import Loader

# Builds the attention of the layer with that index, whose tensors have that prefix.
AttentionBuilder = Callable[[int, str], Mixer]


@dataclass(frozen=True, kw_only=True)
class DenseConfig(ModelConfig):
    required_values: ClassVar[dict[str, object]] = {"mlp_bias": False}
    supported_layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)

    intermediate_size: int
    num_experts: Annotated[int, Computed(count_slices)]
    num_experts_per_tok: Annotated[int, Computed(count_slices)]


def build(loader: Loader[DenseConfig]) -> Decoder:
    bias = loader.config.attention_bias
    return assemble(loader, lambda _, name: loader.attention(name, qkv_bias=bias, out_bias=bias))


def assemble(loader: Loader[DenseConfig], attention: AttentionBuilder) -> Decoder:
    return Decoder(loader.embedding(), loader.stack(layers(loader, attention)), loader.lm_head())


def layers(loader: Loader[DenseConfig], attention: AttentionBuilder) -> list[Layer]:
    def layer(index: int) -> Layer:
        prefix = f"model.layers.{index}"
        mixer = attention(index, f"{prefix}.self_attn")
        return loader.layer(prefix, mixer, mlp(loader, f"{prefix}.mlp"))

    return [layer(index) for index in loader.layer_indices()]


def mlp(loader: Loader[DenseConfig], prefix: str) -> MoE:
    return loader.sliced_mlp(loader.mlp_weights(prefix, loader.config.intermediate_size))


FAMILY = Family(DenseConfig, build)
