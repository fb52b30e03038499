"""Kimi Linear: Kimi delta attention between layers of latent attention that have no RoPE."""

from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar

import torch

from lockstep.model.config import Computed, ConfigSource, Key, ModelConfig, check_at_most
from lockstep.model.decoder import Decoder
from lockstep.model.families import deepseek_v3, glm4_moe, mixtral
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import Rotary
from lockstep.model.layers.base import Mixer
from lockstep.model.layers.delta_attention import DeltaAttention
from lockstep.model.layers.recurrent import MAX_CONV_WIDTH
from lockstep.model.loading.loader import Loader

DELTA_ALIASES = ((r"\.forget_gate\.", "."),)


def _unrotated(source: ConfigSource) -> Rotary:
    """A key keeps the part that all heads share, and every position turns it by an angle of 0."""
    return Rotary((0.0,) * (source["qk_rope_head_dim"] // 2))


def plain_softmax_scale(source: ConfigSource) -> float:
    return float(source["qk_head_dim"] ** -0.5)


@dataclass(frozen=True, kw_only=True)
class DeltaAttentionConfig(ModelConfig):
    linear_num_heads: int
    linear_head_dim: int
    linear_conv_kernel_dim: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_most("linear_conv_kernel_dim", self.linear_conv_kernel_dim, MAX_CONV_WIDTH)


@dataclass(frozen=True, kw_only=True)
class KimiLinearConfig(deepseek_v3.DeepseekV3Config, DeltaAttentionConfig):
    required_values: ClassVar[dict[str, object]] = {
        "mla_use_nope": True,
        "moe_router_activation_func": "sigmoid",
    }

    max_position_embeddings: Annotated[int, Key("model_max_length")]
    num_experts: int
    num_experts_per_tok: Annotated[int, Key("num_experts_per_token")]
    n_shared_experts: Annotated[int, Key("num_shared_experts")]
    n_group: Annotated[int, Key("num_expert_group")]
    rope: Annotated[Rotary, Computed(_unrotated)]
    rope_interleave: bool = field(default=True, init=False)
    softmax_scale: Annotated[float, Computed(plain_softmax_scale)]


def build(loader: Loader[KimiLinearConfig]) -> Decoder:
    def mixer(index: int, prefix: str) -> Mixer:
        if loader.config.layer_types[index] == "linear_attention":
            return delta_attention(loader, prefix, (1, 1, loader.config.linear_num_heads, 1))
        return deepseek_v3.attention(loader, prefix)

    return glm4_moe.assemble(loader, mixer)


def delta_attention(
    loader: Loader[DeltaAttentionConfig],
    prefix: str,
    a_log_shape: tuple[int, ...] = (),
    min_log_decay: float = 0.0,
) -> DeltaAttention:
    config = loader.config
    heads, dim = config.linear_num_heads, config.linear_head_dim
    size, shards = heads * dim, loader.shard_heads(heads, heads)
    outputs = {"q": size, "k": size, "v": size, "b": heads}
    own = [loader.whole(f"{prefix}.{x}_proj", n).shard(shards.heads) for x, n in outputs.items()]
    latents = [loader.whole(f"{prefix}.{x}_a_proj", dim) for x in "fg"]
    steps_up, gate_up = (
        loader.fuse(
            [loader.whole(f"{prefix}.{x}_b_proj", size, in_features=dim).shard(shards.heads)]
        )
        for x in "fg"
    )
    conv_shape = size, 1, config.linear_conv_kernel_dim
    convolutions = [loader.host_tensor(f"{prefix}.{x}_conv1d.weight", *conv_shape) for x in "qkv"]
    recurrence = loader.recurrence(
        prefix,
        shards,
        key_dim=dim,
        value_dim=dim,
        conv_weight=torch.cat(convolutions),
        decays_per_head=dim,
        a_log_shape=a_log_shape,
    )
    return DeltaAttention(
        loader.ops,
        loader.fuse(own + latents),
        replace(recurrence, min_log_decay=min_log_decay),
        loader.norm_of_heads(f"{prefix}.o_norm", dim, recurrence.heads),
        norm_size=dim,
        out=loader.out_projection(f"{prefix}.o_proj", size, shards.heads),
        steps_up=steps_up,
        gate_up=gate_up,
    )


FAMILY = Family(KimiLinearConfig, build, aliases=(*mixtral.ALIASES, *DELTA_ALIASES))
