"""Qwen3-MoE: grouped-query attention with normalised queries and keys, and softmax routing."""

from typing import Any

from model.decoder import Decoder
from model.kernels.types import Routing
from model.layers.attention import Attention
from model.layers.moe import MLP, MoE
from model.layers.stack import Layer, Stack
from model.loading.loader import Loader


def build(load: Loader) -> Decoder:
    layers = [_layer(load, number) for number in load.layer_numbers()]
    return Decoder(load.embedding(), Stack(load.ops, layers, load.norm("model.norm")), load.head())


def is_dense(config: Any, number: int) -> bool:
    return number in config.mlp_only_layers or (number + 1) % config.decoder_sparse_step != 0


def attention(load: Loader, prefix: str, gated: bool = False) -> Attention:
    bias = load.config.attention_bias
    return load.attention(
        f"{prefix}.self_attn", load.heads(), qkv_bias=bias, out_bias=bias, qk_norm=True, gated=gated
    )


def moe(load: Loader, prefix: str, normalize: bool, shared: MLP | None = None) -> MoE:
    config = load.config
    routing = Routing(config.num_experts_per_tok, normalize=normalize)
    return load.moe(prefix, routing, config.num_experts, config.moe_intermediate_size, shared)


def _layer(load: Loader, number: int) -> Layer:
    config, prefix = load.config, f"model.layers.{number}"
    mixer, name = attention(load, prefix), f"{prefix}.mlp"
    if is_dense(config, number):
        return load.layer(prefix, mixer, load.mlp(name, config.intermediate_size))
    return load.layer(prefix, mixer, moe(load, name, config.norm_topk_prob))
