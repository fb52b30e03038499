"""MiniMax-M2: queries and keys normalised over all heads together, and sigmoid routing."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from lockstep.model.config import Key, ModelConfig
from lockstep.model.decoder import Decoder
from lockstep.model.families import mixtral
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import Routing
from lockstep.model.layers.attention import JointNorms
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
    attention.joint_norms = _joint_norms(loader, f"{prefix}.self_attn")
    bias = loader.vector(f"{prefix}.mlp.e_score_correction_bias", config.num_experts)
    routing = Routing(config.num_experts_per_tok, bias)
    moe = loader.moe(f"{prefix}.mlp", routing, config.num_experts, config.intermediate_size)
    return loader.layer(prefix, attention, moe)


def _joint_norms(loader: Loader[MiniMaxM2Config], prefix: str) -> JointNorms:
    heads, kv_heads = loader.attention_heads
    q_size, k_size = (each.units * loader.config.head_dim for each in (heads, kv_heads))
    norms = loader.norm(f"{prefix}.q_norm", q_size), loader.norm(f"{prefix}.k_norm", k_size)
    gathers = loader.gather(heads, q_size), loader.gather(kv_heads, k_size)
    return JointNorms(loader.ops, norms, gathers)


FAMILY = Family(MiniMaxM2Config, build, aliases=mixtral.ALIASES)
