"""Qwen3-MoE: grouped-query attention with normalised queries and keys, and softmax routing."""

from typing import Any

from model.decoder import Decoder
from model.kernels.types import Routing
from model.layers.attention import Attention
from model.layers.moe import MLP, MoE
from model.layers.stack import Layer, Stack
from model.loading.loader import Loader


def build(loader: Loader) -> Decoder:
    layers = [_layer(loader, number) for number in loader.layer_numbers()]
    return Decoder(
        loader.embedding(), Stack(loader.ops, layers, loader.norm("model.norm")), loader.lm_head()
    )


def is_dense(config: Any, number: int) -> bool:
    return number in config.mlp_only_layers or (number + 1) % config.decoder_sparse_step != 0


def attention(loader: Loader, prefix: str, gated: bool = False) -> Attention:
    bias = loader.config.attention_bias
    return loader.attention(
        f"{prefix}.self_attn",
        loader.attention_config(),
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
        gated=gated,
    )


def moe(loader: Loader, prefix: str, normalize: bool, shared: MLP | None = None) -> MoE:
    config = loader.config
    routing = Routing(config.num_experts_per_tok, normalize=normalize)
    return loader.moe(prefix, routing, config.num_experts, config.moe_intermediate_size, shared)


def _layer(loader: Loader, number: int) -> Layer:
    config, prefix = loader.config, f"model.layers.{number}"
    mixer, name = attention(loader, prefix), f"{prefix}.mlp"
    if is_dense(config, number):
        return loader.layer(prefix, mixer, loader.mlp(name, config.intermediate_size))
    return loader.layer(prefix, mixer, moe(loader, name, config.norm_topk_prob))
