"""Qwen3.5-MoE: Qwen3-Next with experts in every layer, and separate delta-net projections."""

from dataclasses import dataclass, field
from functools import partial

from lockstep.model.decoder import Decoder
from lockstep.model.families import qwen3_next
from lockstep.model.families.base import Family
from lockstep.model.families.qwen3_next import DeltaNetConfig, Qwen3NextConfig
from lockstep.model.loading.loader import Loader
from lockstep.model.loading.weight_reader import WeightSlice


@dataclass(frozen=True, kw_only=True)
class Qwen35MoeConfig(Qwen3NextConfig):
    # config.json has none of these: no layer is dense, and routing weights always sum to 1.
    intermediate_size: int = field(default=0, init=False)
    mlp_only_layers: tuple[int, ...] = field(default=(), init=False)
    decoder_sparse_step: int = field(default=1, init=False)
    norm_topk_prob: bool = field(default=True, init=False)


def build(loader: Loader[Qwen35MoeConfig]) -> Decoder:
    return qwen3_next.assemble(loader, in_projection, partial(qwen3_next.mlp, loader))


def in_projection(loader: Loader[DeltaNetConfig], prefix: str) -> list[WeightSlice]:
    config, heads = loader.config, loader.config.linear_num_value_heads
    sizes = {"qkv": config.conv_channels, "a": heads, "b": heads, "z": config.value_size}
    return [loader.whole(f"{prefix}.in_proj_{part}", size) for part, size in sizes.items()]


FAMILY = Family(Qwen35MoeConfig, build, qwen3_next.load_mtp, qwen3_next.ALIASES)
