"""Mixtral: Mistral's attention, and a softmax over the top experts."""

from dataclasses import dataclass
from typing import Annotated

from lockstep.model.config import Key, ModelConfig
from lockstep.model.decoder import Decoder
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import Routing
from lockstep.model.layers.stack import Layer
from lockstep.model.loading.loader import Loader

ALIASES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(ModelConfig):
    num_experts: Annotated[int, Key("num_local_experts")]
    intermediate_size: int
    sliding_window: int | None


def build(loader: Loader[MixtralConfig]) -> Decoder:
    layers = [_layer(loader, f"model.layers.{index}") for index in loader.layer_indices()]
    return Decoder(loader.embedding(), loader.stack(layers), loader.lm_head())


def _layer(loader: Loader[MixtralConfig], prefix: str) -> Layer:
    config, routing = loader.config, Routing(loader.config.num_experts_per_tok)
    attention = loader.attention(f"{prefix}.self_attn", window=config.sliding_window)
    moe = loader.moe(f"{prefix}.mlp", routing, config.num_experts, config.intermediate_size)
    return loader.layer(prefix, attention, moe)


FAMILY = Family(MixtralConfig, build, aliases=ALIASES)
