"""Qwen3-MoE: grouped-query attention with normalised queries and keys, and softmax routing."""

from dataclasses import dataclass
from typing import ClassVar

from lockstep.model.config import ModelConfig
from lockstep.model.decoder import Decoder
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import Routing
from lockstep.model.layers.attention import Attention
from lockstep.model.layers.moe import MLP, MoE
from lockstep.model.layers.stack import Layer
from lockstep.model.loading.loader import Loader


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(ModelConfig):
    required_values: ClassVar[dict[str, object]] = {"use_sliding_window": False}

    intermediate_size: int
    moe_intermediate_size: int
    norm_topk_prob: bool
    mlp_only_layers: tuple[int, ...]
    decoder_sparse_step: int

    def is_dense(self, index: int) -> bool:
        """Return whether that layer has a dense MLP instead of experts."""
        return index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step != 0


def build(loader: Loader[Qwen3MoeConfig]) -> Decoder:
    layers = [_layer(loader, index) for index in loader.layer_indices()]
    return Decoder(loader.embedding(), loader.stack(layers), loader.lm_head())


def _layer(loader: Loader[Qwen3MoeConfig], index: int) -> Layer:
    config, prefix = loader.config, f"model.layers.{index}"
    mixer = attention(loader, f"{prefix}.self_attn")
    if config.is_dense(index):
        return loader.layer(prefix, mixer, loader.mlp(f"{prefix}.mlp", config.intermediate_size))
    return loader.layer(prefix, mixer, moe(loader, f"{prefix}.mlp"))


def attention(loader: Loader[ModelConfig], prefix: str, gated: bool = False) -> Attention:
    bias = loader.config.attention_bias
    return loader.attention(prefix, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=gated)


def moe(loader: Loader[Qwen3MoeConfig], prefix: str, shared: MLP | None = None) -> MoE:
    config = loader.config
    routing = Routing(config.num_experts_per_tok, normalize=config.norm_topk_prob)
    return loader.moe(prefix, routing, config.num_experts, config.moe_intermediate_size, shared)


FAMILY = Family(Qwen3MoeConfig, build)
