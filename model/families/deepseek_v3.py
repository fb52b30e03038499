"""DeepSeek-V3 and R1: multi-head latent attention (MLA), and everything else as in GLM-4.5.

GLM-4.7-Flash (`glm4_moe_lite`) is the same architecture.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

from transformers.modeling_rope_utils import yarn_apply_mscale

from lockstep.model.config import Computed, ConfigSource
from lockstep.model.decoder import Decoder
from lockstep.model.drafters.mtp import MTP
from lockstep.model.families import glm4_moe
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import Rotary
from lockstep.model.layers.mla import LatentAttention
from lockstep.model.loading.loader import Loader


def _rope(source: ConfigSource) -> Rotary:
    return source.rope(head_dim=source["qk_rope_head_dim"])


def _softmax_scale(source: ConfigSource) -> float:
    qk_dim = source["qk_nope_head_dim"] + source["qk_rope_head_dim"]
    return float(yarn_apply_mscale(source["rope_parameters"], qk_dim**-0.5))


@dataclass(frozen=True, kw_only=True)
class DeepseekV3Config(glm4_moe.GroupedMoeConfig):
    required_values: ClassVar[dict[str, object]] = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    }

    q_lora_rank: int | None  # None if the queries are projected in one step.
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope: Annotated[Rotary, Computed(_rope)]
    rope_interleave: bool
    softmax_scale: Annotated[float, Computed(_softmax_scale)]

    @property
    def latent_eps(self) -> float:
        """That of the two latents' norms."""
        return 1e-6


def build(loader: Loader[DeepseekV3Config]) -> Decoder:
    return glm4_moe.assemble(loader, lambda _, prefix: attention(loader, prefix))


def load_mtp(loader: Loader[DeepseekV3Config], decoder: Decoder) -> MTP | None:
    return glm4_moe.assemble_mtp(loader, decoder, lambda _, prefix: attention(loader, prefix))


def attention(
    loader: Loader[DeepseekV3Config],
    prefix: str,
    make: Callable[..., LatentAttention] = LatentAttention,
) -> LatentAttention:
    """Read an attention layer, and give its weights to `make`."""
    config, ops, bias = loader.config, loader.ops, loader.config.attention_bias
    heads, q_rank, kv_rank = config.num_attention_heads, config.q_lora_rank, config.kv_lora_rank
    nope_dim, rope_dim, v_dim = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    shard, eps = loader.shard_units(heads), config.latent_eps

    # Regroup the queries: every head's part without RoPE, and then every head's part with it.
    q_name = f"{prefix}.q_b_proj" if q_rank else f"{prefix}.q_proj"
    whole = loader.whole(q_name, heads * (nope_dim + rope_dim), in_features=q_rank)
    q_by_head = whole.shard(shard).split([nope_dim, rope_dim] * len(shard.own))
    q = q_by_head[0::2] + (q_by_head[1::2] if rope_dim else [])
    query_up = None
    if q_rank:
        query_up = loader.norm(f"{prefix}.q_a_layernorm", q_rank, eps), loader.fuse(q)
        q = [loader.whole(f"{prefix}.q_a_proj", q_rank, bias)]

    kv_down = loader.whole(f"{prefix}.kv_a_proj_with_mqa", kv_rank + rope_dim, bias)
    kv_up = loader.whole(f"{prefix}.kv_b_proj", heads * (nope_dim + v_dim), in_features=kv_rank)
    kv_by_head = kv_up.shard(shard).weight.split([nope_dim, v_dim] * len(shard.own))
    k_up, v_up = kv_by_head[0::2], kv_by_head[1::2]
    # The keys' projection is applied to the queries, transposed. It can stay quantised only if
    # no scale is shared between two of the parts above.
    rows, columns = loader.scale_block
    whole_blocks = rows == columns and nope_dim % rows == v_dim % rows == 0
    return make(
        ops,
        down=loader.fuse([*q, kv_down]),
        query_up=query_up,
        norm=loader.norm(f"{prefix}.kv_a_layernorm", kv_rank, eps),
        rope=loader.rope(config.rope, interleaved=config.rope_interleave) if rope_dim else None,
        to_latent=loader.batched([weight.transposed(whole_blocks) for weight in k_up], shard),
        from_latent=loader.batched(v_up, shard),
        out=loader.out_projection(f"{prefix}.o_proj", heads * v_dim, shard, bias),
        scale=config.softmax_scale,
    )


FAMILY = Family(DeepseekV3Config, build, load_mtp)
