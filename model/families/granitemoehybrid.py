"""IBM Granite 4.0-H: Granite MoE with Mamba-2 in most layers, and a shared MLP in all.

The smallest models have no experts, and only that MLP.
"""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from lockstep.model.config import (
    Computed,
    ConfigSource,
    ModelConfig,
    check_at_most,
    check_divides,
    slices_if,
)
from lockstep.model.decoder import Decoder
from lockstep.model.families import granitemoe
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import Norm, Rotary
from lockstep.model.layers.base import Mixer
from lockstep.model.layers.recurrent import MAX_CONV_WIDTH, Recurrent
from lockstep.model.layers.stack import Layer
from lockstep.model.loading.loader import Loader
from lockstep.model.quantization.formats import HostWeight

SHARED_SIZE = "shared_intermediate_size"


def _is_dense(source: ConfigSource) -> bool:
    return not source["num_local_experts"]


def _rope_if_used(source: ConfigSource) -> Rotary:
    return source.rope() if source["position_embedding_type"] == "rope" else Rotary()


@dataclass(frozen=True, kw_only=True)
class Mamba2Config(ModelConfig):
    required_values: ClassVar[dict[str, object]] = {"time_step_limit": (0.0, math.inf)}

    mamba_n_groups: int
    mamba_d_state: int
    mamba_n_heads: int
    mamba_d_head: int
    mamba_d_conv: int
    mamba_conv_bias: bool
    mamba_proj_bias: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        check_divides("mamba_n_groups", self.mamba_n_groups, "mamba_n_heads", self.mamba_n_heads)
        check_at_most("mamba_d_conv", self.mamba_d_conv, MAX_CONV_WIDTH)


@dataclass(frozen=True, kw_only=True)
class GraniteMoeHybridConfig(Mamba2Config, granitemoe.GraniteMoeConfig):
    rope: Annotated[Rotary, Computed(_rope_if_used)]
    shared_intermediate_size: int
    is_dense: Annotated[bool, Computed(_is_dense)]
    num_experts: Annotated[int, slices_if(_is_dense, SHARED_SIZE, "num_local_experts")]
    num_experts_per_tok: Annotated[int, slices_if(_is_dense, SHARED_SIZE, "num_experts_per_tok")]


def build(loader: Loader[GraniteMoeHybridConfig]) -> Decoder:
    return granitemoe.assemble(loader, [_layer(loader, index) for index in loader.layer_indices()])


def _layer(loader: Loader[GraniteMoeHybridConfig], index: int) -> Layer:
    prefix = f"model.layers.{index}"
    mixer: Mixer
    if loader.config.layer_types[index] == "linear_attention":
        mixer = mamba(loader, f"{prefix}.mamba")
    else:
        mixer = granitemoe.attention(loader, f"{prefix}.self_attn")
    weights = _shared_weights(loader, f"{prefix}.shared_mlp")
    if loader.config.is_dense:
        return loader.layer(prefix, mixer, loader.sliced_mlp(weights))
    shared = loader.parallel_mlp(weights)
    return loader.layer(prefix, mixer, granitemoe.moe(loader, f"{prefix}.block_sparse_moe", shared))


def _shared_weights(loader: Loader[GraniteMoeHybridConfig], prefix: str) -> list[HostWeight]:
    size, hidden_size = loader.config.shared_intermediate_size, loader.config.hidden_size
    gate_up = loader.host_weight(f"{prefix}.input_linear", 2 * size, hidden_size).split([size] * 2)
    return [*gate_up, loader.host_weight(f"{prefix}.output_linear", hidden_size, size)]


def mamba(loader: Loader[Mamba2Config], prefix: str) -> Recurrent:
    """Build a Mamba-2 layer. Its C, B and x are the recurrence's queries, keys and values."""
    config = loader.config
    groups, heads, bias = config.mamba_n_groups, config.mamba_n_heads, config.mamba_proj_bias
    keys, values = groups * config.mamba_d_state, heads * config.mamba_d_head

    def conv_tensor(name: str, *shape: int) -> Tensor:
        stored = loader.host_tensor(f"{prefix}.conv1d.{name}", values + 2 * keys, *shape)
        x, b, c = stored.split([values, keys, keys])
        return torch.cat([c, b, x])

    z, x, b, c, dt = loader.slices(f"{prefix}.in_proj", [values, values, keys, keys, heads], bias)
    own, own_groups = shards = loader.shard_heads(heads, groups)
    slices = [c.shard(own_groups), b.shard(own_groups), *(each.shard(own) for each in (x, dt, z))]
    recurrence = loader.recurrence(
        prefix,
        shards,
        key_dim=config.mamba_d_state,
        value_dim=config.mamba_d_head,
        conv_weight=conv_tensor("weight", 1, config.mamba_d_conv),
        conv_bias=conv_tensor("bias") if config.mamba_conv_bias else None,
        skip=loader.vector(f"{prefix}.D", heads, own),
    )
    # The norm is over a group's heads, so a rank that lacks some of those normalises all.
    before_norm = None
    if not own_groups.is_exclusive:
        before_norm = loader.gather(own, values), loader.gather(own, values, name="gathered gate")
    normed = None if before_norm else own
    return Recurrent(
        loader.ops,
        loader.fuse(slices),
        recurrence,
        Norm(loader.vector(f"{prefix}.norm.weight", values, normed), config.rms_norm_eps),
        norm_size=values // groups,
        out=loader.out_projection(f"{prefix}.out_proj", values, normed, bias),
        before_norm=before_norm,
    )


FAMILY = Family(GraniteMoeHybridConfig, build, aliases=granitemoe.ALIASES)
