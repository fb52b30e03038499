"""MiniMax-M2: queries and keys normalised over all heads together, and sigmoid routing."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from lockstep.model.config import Key, ModelConfig
from lockstep.model.decoder import Decoder
from lockstep.model.families import mixtral
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import Routing
from lockstep.model.layers.stack import Layer
from lockstep.model.loading.loader import Loader


@dataclass(frozen=True, kw_only=True)
class MiniMaxM2Config(ModelConfig):
    required_values: ClassVar[dict[str, object]] = {
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "shared_intermediate_size": 0,
    }

    num_experts: Annotated[int, Key("num_local_experts")]
    intermediate_size: int


def build(loader: Loader[MiniMaxM2Config]) -> Decoder:
    layers = [_layer(loader, f"model.layers.{index}") for index in loader.layer_indices()]
    return Decoder(loader.embedding(), loader.stack(layers), loader.lm_head())


def _layer(loader: Loader[MiniMaxM2Config], prefix: str) -> Layer:
    config = loader.config
    attention = loader.attention(f"{prefix}.self_attn")
    attention.norms = (
        loader.norm(f"{prefix}.self_attn.q_norm", config.num_attention_heads * config.head_dim),
        loader.norm(f"{prefix}.self_attn.k_norm", config.num_key_value_heads * config.head_dim),
    )
    bias = loader.vector(f"{prefix}.mlp.e_score_correction_bias", config.num_experts)
    routing = Routing(config.num_experts_per_tok, bias)
    moe = loader.moe(f"{prefix}.mlp", routing, config.num_experts, config.intermediate_size)
    return loader.layer(prefix, attention, moe)


FAMILY = Family(MiniMaxM2Config, build, aliases=mixtral.ALIASES)
