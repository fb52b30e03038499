"""Qwen3.5-MoE: Qwen3-Next with experts in every layer, and separate delta-net projections."""

from dataclasses import dataclass, field
from functools import partial

from lockstep.model.decoder import Decoder
from lockstep.model.families import qwen3_next
from lockstep.model.families.base import Family
from lockstep.model.families.qwen3_next import DeltaNetConfig, Qwen3NextConfig
from lockstep.model.loading.loader import Loader
from lockstep.model.loading.weight_reader import WeightSlice
from lockstep.model.sharding import HeadShards


@dataclass(frozen=True, kw_only=True)
class Qwen35MoeConfig(Qwen3NextConfig):
    # config.json has none of these: no layer is dense, and routing weights always sum to 1.
    intermediate_size: int = field(default=0, init=False)
    mlp_only_layers: tuple[int, ...] = field(default=(), init=False)
    decoder_sparse_step: int = field(default=1, init=False)
    norm_topk_prob: bool = field(default=True, init=False)


def build(loader: Loader[Qwen35MoeConfig]) -> Decoder:
    return qwen3_next.assemble(loader, in_projection, partial(qwen3_next.mlp, loader))


def in_projection(
    loader: Loader[DeltaNetConfig], prefix: str, shards: HeadShards
) -> list[WeightSlice]:
    config, (heads, key_heads) = loader.config, shards
    keys = key_heads.units * config.linear_key_head_dim
    q, k, v = loader.slices(f"{prefix}.in_proj_qkv", [keys, keys, config.value_size])
    sizes = {"a": heads.units, "b": heads.units, "z": config.value_size}
    others = [loader.whole(f"{prefix}.in_proj_{part}", size) for part, size in sizes.items()]
    return [q.shard(key_heads), k.shard(key_heads), *(each.shard(heads) for each in (v, *others))]


FAMILY = Family(Qwen35MoeConfig, build, qwen3_next.load_mtp, qwen3_next.ALIASES)
