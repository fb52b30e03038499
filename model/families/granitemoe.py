"""IBM Granite MoE: grouped-query attention, a softmax over the top experts, four multipliers."""

from dataclasses import dataclass
from typing import Annotated

from lockstep.model.config import Key, ModelConfig
from lockstep.model.decoder import Decoder
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import Routing
from lockstep.model.layers.attention import Attention
from lockstep.model.layers.moe import MLP, MoE
from lockstep.model.layers.stack import Layer
from lockstep.model.loading.loader import Loader

ALIASES = (
    (r"block_sparse_moe\.input_linear\.weight$", "block_sparse_moe.experts.gate_up_proj"),
    (r"block_sparse_moe\.output_linear\.weight$", "block_sparse_moe.experts.down_proj"),
    (r"router\.layer\.", "router."),
)


@dataclass(frozen=True, kw_only=True)
class GraniteMultipliers(ModelConfig):
    embedding_multiplier: float
    attention_multiplier: float | None
    residual_multiplier: float
    logits_scaling: float


@dataclass(frozen=True, kw_only=True)
class GraniteMoeConfig(GraniteMultipliers):
    num_experts: Annotated[int, Key("num_local_experts")]
    intermediate_size: int


def build(loader: Loader[GraniteMoeConfig]) -> Decoder:
    return assemble(loader, [_layer(loader, index) for index in loader.layer_indices()])


def assemble(loader: Loader[GraniteMultipliers], layers: list[Layer]) -> Decoder:
    """Put the layers between the embedding and the LM head, each with Granite's multiplier."""
    config = loader.config
    return Decoder(
        loader.embedding(scale=config.embedding_multiplier),
        loader.stack(layers, residual_scale=config.residual_multiplier),
        loader.lm_head(scale=1 / config.logits_scaling),
    )


def _layer(loader: Loader[GraniteMoeConfig], index: int) -> Layer:
    prefix = f"model.layers.{index}"
    mixer = attention(loader, f"{prefix}.self_attn")
    return loader.layer(prefix, mixer, moe(loader, f"{prefix}.block_sparse_moe"))


def attention(loader: Loader[GraniteMultipliers], prefix: str) -> Attention:
    bias, scale = loader.config.attention_bias, loader.config.attention_multiplier
    return loader.attention(prefix, qkv_bias=bias, out_bias=bias, scale=scale)


def moe(loader: Loader[GraniteMoeConfig], prefix: str, shared: MLP | None = None) -> MoE:
    config = loader.config
    routing = Routing(config.num_experts_per_tok)
    return loader.moe(
        prefix, routing, config.num_experts, config.intermediate_size, shared, router_name="router"
    )


FAMILY = Family(GraniteMoeConfig, build, aliases=ALIASES)
