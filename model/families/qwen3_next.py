"""Qwen3-Next: gated delta nets between layers of gated attention, and an MTP module."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from lockstep.model.config import ModelConfig, check_at_most, check_divides
from lockstep.model.decoder import Decoder
from lockstep.model.drafters.mtp import MTP, ConcatMTP
from lockstep.model.families import qwen3_moe
from lockstep.model.families.base import Family
from lockstep.model.layers.base import Mixer
from lockstep.model.layers.moe import MLP, MoE
from lockstep.model.layers.recurrent import MAX_CONV_WIDTH, Recurrent
from lockstep.model.layers.stack import Layer
from lockstep.model.loading.loader import Loader
from lockstep.model.loading.weight_reader import WeightSlice
from lockstep.model.sharding import HeadShards

# In a multimodal checkpoint, the language model is nested beside a vision tower.
ALIASES = ((r"^model\.language_model\.", "model."),)


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(ModelConfig):
    required_values: ClassVar[dict[str, object]] = {}
    norm_offset: ClassVar[float] = 1.0

    linear_num_key_heads: int
    linear_key_head_dim: int
    linear_num_value_heads: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int

    def __post_init__(self) -> None:
        super().__post_init__()
        key_heads, value_heads = self.linear_num_key_heads, self.linear_num_value_heads
        check_divides("linear_num_key_heads", key_heads, "linear_num_value_heads", value_heads)
        check_at_most("linear_conv_kernel_dim", self.linear_conv_kernel_dim, MAX_CONV_WIDTH)

    @property
    def value_size(self) -> int:
        """The delta net's values, over all its heads."""
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def conv_channels(self) -> int:
        """The delta net's queries, keys and values, which all go through its convolution."""
        return 2 * self.linear_num_key_heads * self.linear_key_head_dim + self.value_size


@dataclass(frozen=True, kw_only=True)
class Qwen3NextConfig(DeltaNetConfig, qwen3_moe.Qwen3MoeConfig):
    shared_expert_intermediate_size: int


# Reads this rank's heads of a delta net's input projection, in the order q, k, v, a, b, z.
InProjection = Callable[[Loader[DeltaNetConfig], str, HeadShards], list[WeightSlice]]
# Builds the MLP or experts of the layer with that index, whose tensors have that prefix.
MlpBuilder = Callable[[int, str], MLP | MoE]


def build(loader: Loader[Qwen3NextConfig]) -> Decoder:
    return assemble(loader, _in_projection, partial(mlp, loader))


def load_mtp(loader: Loader[Qwen3NextConfig], decoder: Decoder) -> MTP | None:
    return assemble_mtp(loader, decoder, partial(mlp, loader))


def assemble(
    loader: Loader[DeltaNetConfig], in_projection: InProjection, make_mlp: MlpBuilder
) -> Decoder:
    layers = [_layer(loader, index, in_projection, make_mlp) for index in loader.layer_indices()]
    return Decoder(loader.embedding(), loader.stack(layers), loader.lm_head())


def assemble_mtp(
    loader: Loader[DeltaNetConfig], decoder: Decoder, make_mlp: MlpBuilder
) -> MTP | None:
    if not loader.has_linear("mtp.fc"):
        return None
    prefix, hidden_size = "mtp.layers.0", loader.config.hidden_size
    mixer = qwen3_moe.attention(loader, f"{prefix}.self_attn", gated=True)
    layer = loader.layer(prefix, mixer, make_mlp(0, f"{prefix}.mlp"))
    return ConcatMTP(
        loader.ops,
        decoder.embedding,
        embedding_norm=loader.norm("mtp.pre_fc_norm_embedding"),
        hidden_norm=loader.norm("mtp.pre_fc_norm_hidden"),
        projection=loader.linear("mtp.fc", hidden_size, 2 * hidden_size),
        stack=loader.stack([layer], norm="mtp.norm"),
        lm_head=decoder.lm_head,
    )


def _layer(
    loader: Loader[DeltaNetConfig], index: int, in_projection: InProjection, make_mlp: MlpBuilder
) -> Layer:
    prefix = f"model.layers.{index}"
    mixer: Mixer
    if loader.config.layer_types[index] == "linear_attention":
        mixer = _delta_net(loader, f"{prefix}.linear_attn", in_projection)
    else:
        mixer = qwen3_moe.attention(loader, f"{prefix}.self_attn", gated=True)
    return loader.layer(prefix, mixer, make_mlp(index, f"{prefix}.mlp"))


def _delta_net(
    loader: Loader[DeltaNetConfig], prefix: str, in_projection: InProjection
) -> Recurrent:
    config = loader.config
    shards = loader.shard_heads(config.linear_num_value_heads, config.linear_num_key_heads)
    value_dim = config.linear_value_head_dim
    projection = loader.fuse(in_projection(loader, prefix, shards))
    recurrence = loader.recurrence(
        prefix,
        shards,
        key_dim=config.linear_key_head_dim,
        value_dim=value_dim,
        conv_weight=loader.host_tensor(
            f"{prefix}.conv1d.weight", config.conv_channels, 1, config.linear_conv_kernel_dim
        ),
    )
    return Recurrent(
        loader.ops,
        projection,
        recurrence,
        loader.norm_of_heads(f"{prefix}.norm", value_dim, recurrence.heads),
        norm_size=value_dim,
        out=loader.out_projection(f"{prefix}.out_proj", config.value_size, shards.heads),
    )


def _in_projection(
    loader: Loader[DeltaNetConfig], prefix: str, shards: HeadShards
) -> list[WeightSlice]:
    """Regroup the checkpoint's rows, in which all that belongs to one key head stands together."""
    config = loader.config
    key_heads, key_dim = config.linear_num_key_heads, config.linear_key_head_dim
    group = config.linear_num_value_heads // key_heads
    values = group * config.linear_value_head_dim

    def by_key_head(name: str, sizes: list[int]) -> list[list[WeightSlice]]:
        whole = loader.whole(f"{prefix}.{name}", key_heads * sum(sizes))
        parts = whole.shard(shards.kv_heads).split(sizes * len(shards.kv_heads.own))
        return [parts[first :: len(sizes)] for first in range(len(sizes))]

    q, k, v, z = by_key_head("in_proj_qkvz", [key_dim, key_dim, values, values])
    b, a = by_key_head("in_proj_ba", [group, group])
    within = shards.within_kv_head
    return q + k + [each.shard(within) for each in v + a + b + z]


def mlp(loader: Loader[Qwen3NextConfig], index: int, prefix: str) -> MLP | MoE:
    config = loader.config
    if config.is_dense(index):
        return loader.mlp(prefix, config.intermediate_size)
    gate = loader.linear(f"{prefix}.shared_expert_gate", 1, config.hidden_size)
    shared = loader.mlp(f"{prefix}.shared_expert", config.shared_expert_intermediate_size, gate)
    return qwen3_moe.moe(loader, prefix, shared)


FAMILY = Family(Qwen3NextConfig, build, load_mtp, ALIASES)
