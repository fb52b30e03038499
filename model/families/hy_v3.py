"""Hy3: GLM-4.5's layers and MTP module under other names, with Qwen3's attention."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from lockstep.model.config import Key
from lockstep.model.decoder import Decoder
from lockstep.model.drafters.mtp import MTP
from lockstep.model.families import glm4_moe, qwen3_moe
from lockstep.model.families.base import Family
from lockstep.model.loading.loader import Loader

ALIASES = (
    (r"\.mlp\.router\.gate\.", ".mlp.gate."),
    (r"\.mlp\.(expert|e_score_correction)_bias", ".mlp.gate.e_score_correction_bias"),
    (r"\.mlp\.shared_mlp\.", ".mlp.shared_experts."),
    (r"\.final_layernorm\.", ".shared_head.norm."),
)


@dataclass(frozen=True, kw_only=True)
class HyV3Config(glm4_moe.GroupedMoeConfig):
    required_values: ClassVar[dict[str, object]] = {
        "mlp_bias": False,
        "qk_norm": True,
        "route_norm": True,
        "moe_router_use_sigmoid": True,
        "moe_router_enable_expert_bias": True,
    }

    num_experts: int
    n_shared_experts: Annotated[int, Key("num_shared_experts")]
    routed_scaling_factor: Annotated[float, Key("router_scaling_factor")]
    n_group: int = field(default=1, init=False)
    topk_group: int = field(default=1, init=False)
    norm_topk_prob: bool = field(default=True, init=False)


def build(loader: Loader[HyV3Config]) -> Decoder:
    return glm4_moe.assemble(loader, lambda _, name: qwen3_moe.attention(loader, name))


def load_mtp(loader: Loader[HyV3Config], decoder: Decoder) -> MTP | None:
    return glm4_moe.assemble_mtp(loader, decoder, lambda _, name: qwen3_moe.attention(loader, name))


FAMILY = Family(HyV3Config, build, load_mtp, ALIASES)
