"""Mistral Small 4: DeepSeek-V3 with softmax routing, and queries that grow with their position."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

from lockstep.model.config import Computed, ConfigSource
from lockstep.model.config_values import check_field
from lockstep.model.decoder import Decoder
from lockstep.model.families import deepseek_v3, glm4_moe, mistral
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import Rotary, RowScale
from lockstep.model.layers.mla import LatentAttention
from lockstep.model.loading.loader import Loader


def _query_scale(source: ConfigSource) -> RowScale | None:
    parameters = source["rope_parameters"]
    if not (beta := float(parameters.get("llama_4_scaling_beta") or 0)):
        return None
    check_field("llama_4_scaling_beta", beta)
    return RowScale(1.0, beta, parameters["original_max_position_embeddings"])


@dataclass(frozen=True, kw_only=True)
class Mistral4Config(deepseek_v3.DeepseekV3Config):
    required_values: ClassVar[dict[str, object]] = {"n_group": 1}
    has_routing_bias: ClassVar[bool] = False

    rope: Annotated[Rotary, Computed(ConfigSource.rope)]  # Its factor is of the whole head.
    query_scale: Annotated[RowScale | None, Computed(_query_scale)]


def build(loader: Loader[Mistral4Config]) -> Decoder:
    make = partial(LatentAttention, query_scale=loader.config.query_scale)
    return glm4_moe.assemble(loader, lambda _, prefix: deepseek_v3.attention(loader, prefix, make))


FAMILY = Family(Mistral4Config, build, aliases=mistral.ALIASES)
