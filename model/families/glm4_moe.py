"""GLM-4.5 and its kin: leading dense layers, sigmoid routing, a shared expert, an MTP module.

Many families differ from it mainly in their attention, so the builders here take that as an
argument.
"""

from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

from lockstep.model.config import Computed, ConfigSource, Key, ModelConfig
from lockstep.model.decoder import Decoder
from lockstep.model.drafters.mtp import MTP, ConcatMTP
from lockstep.model.errors import ConfigError
from lockstep.model.families.base import Family
from lockstep.model.families.llama import AttentionBuilder
from lockstep.model.kernels.types import SWIGLU, Activation, Routing
from lockstep.model.layers.base import Mixer
from lockstep.model.layers.moe import MLP, MoE
from lockstep.model.layers.stack import Layer
from lockstep.model.loading.loader import Loader


def _dense_layers(source: ConfigSource) -> Container[int]:
    if kinds := source.get("mlp_layer_types"):
        return frozenset(index for index, kind in enumerate(kinds) if kind == "dense")
    return range(source["first_k_dense_replace"])


@dataclass(frozen=True, kw_only=True)
class GroupedRoutingConfig(ModelConfig):
    """The experts form `n_group` groups, and a token uses only its `topk_group` best groups."""

    # Without a bias for choosing, the scores are a softmax and not sigmoids.
    has_routing_bias: ClassVar[bool] = True

    num_experts: Annotated[int, Key("n_routed_experts")]
    intermediate_size: int
    moe_intermediate_size: int
    n_group: int
    topk_group: int
    norm_topk_prob: bool
    routed_scaling_factor: float

    def __post_init__(self) -> None:
        experts, groups, kept = self.num_experts, self.n_group, self.topk_group
        # A group is ranked by its two best experts.
        too_small = kept < groups and 0 < experts < 2 * groups
        if not 1 <= kept <= groups or experts % groups or too_small:
            raise ConfigError(f"keeps {kept} of {groups} groups of {experts} experts in all.")
        super().__post_init__()

    def num_eligible_experts(self) -> int:
        return self.num_experts // self.n_group * self.topk_group


@dataclass(frozen=True, kw_only=True)
class GroupedMoeConfig(GroupedRoutingConfig):
    dense_layers: Annotated[Container[int], Computed(_dense_layers)]
    n_shared_experts: int

    def activation(self, routed: bool) -> Activation:
        """Return that of the routed experts, or that of the shared ones and the dense layers."""
        return SWIGLU


@dataclass(frozen=True, kw_only=True)
class Glm4MoeConfig(GroupedMoeConfig):
    use_qk_norm: bool


def build(loader: Loader[Glm4MoeConfig]) -> Decoder:
    return assemble(loader, partial(_attention, loader))


def load_mtp(loader: Loader[Glm4MoeConfig], decoder: Decoder) -> MTP | None:
    return assemble_mtp(loader, decoder, partial(_attention, loader))


def _attention(loader: Loader[Glm4MoeConfig], index: int, prefix: str) -> Mixer:
    config = loader.config
    return loader.attention(prefix, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)


def assemble(loader: Loader[GroupedMoeConfig], attention: AttentionBuilder) -> Decoder:
    stack = loader.stack(list(layers(loader, attention).values()))
    return Decoder(loader.embedding(), stack, loader.lm_head())


def layers(loader: Loader[GroupedMoeConfig], attention: AttentionBuilder) -> dict[str, Layer]:
    """Return the layers by their tensors' prefixes."""
    return {f"model.layers.{n}": _layer(loader, n, attention) for n in loader.layer_indices()}


def assemble_mtp(
    loader: Loader[GroupedMoeConfig], decoder: Decoder, attention: AttentionBuilder
) -> MTP | None:
    """Build the MTP module, which a checkpoint stores as one more layer, if it is there."""
    index, hidden_size = loader.config.num_hidden_layers, loader.config.hidden_size
    prefix = f"model.layers.{index}"
    if not loader.has_linear(f"{prefix}.eh_proj"):
        return None
    layer = _layer(loader, index, attention)
    return ConcatMTP(
        loader.ops,
        decoder.embedding,
        embedding_norm=loader.norm(f"{prefix}.enorm"),
        hidden_norm=loader.norm(f"{prefix}.hnorm"),
        projection=loader.linear(f"{prefix}.eh_proj", hidden_size, 2 * hidden_size),
        stack=loader.stack([layer], norm=f"{prefix}.shared_head.norm"),
        lm_head=decoder.lm_head,
    )


def _layer(loader: Loader[GroupedMoeConfig], index: int, attention: AttentionBuilder) -> Layer:
    config, prefix = loader.config, f"model.layers.{index}"
    mixer = attention(index, f"{prefix}.self_attn")
    if index in config.dense_layers:
        return loader.layer(prefix, mixer, _mlp(loader, f"{prefix}.mlp", config.intermediate_size))
    return loader.layer(prefix, mixer, _moe(loader, f"{prefix}.mlp"))


def _mlp(loader: Loader[GroupedMoeConfig], prefix: str, size: int) -> MLP:
    return loader.mlp(prefix, size, activation=loader.config.activation(routed=False))


def _moe(loader: Loader[GroupedMoeConfig], prefix: str) -> MoE:
    config, size = loader.config, loader.config.moe_intermediate_size
    shared = None
    if config.n_shared_experts:
        shared = _mlp(loader, f"{prefix}.shared_experts", size * config.n_shared_experts)
    activation = config.activation(routed=True)
    return loader.moe(prefix, routing(loader, prefix), config.num_experts, size, shared, activation)


def routing(loader: Loader[GroupedRoutingConfig], prefix: str) -> Routing:
    config, bias = loader.config, f"{prefix}.gate.e_score_correction_bias"
    return Routing(
        top_k=config.num_experts_per_tok,
        bias=loader.vector(bias, config.num_experts) if config.has_routing_bias else None,
        num_groups=config.n_group,
        top_k_groups=config.topk_group,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )


FAMILY = Family(Glm4MoeConfig, build, load_mtp)
