"""IBM Granite MoE: grouped-query attention, a softmax over the top experts, four multipliers."""

from collections.abc import Callable

from model.decoder import Decoder
from model.kernels.types import Routing
from model.layers.attention import Attention
from model.layers.moe import MLP, MoE
from model.layers.stack import Layer, Stack
from model.loading.loader import Loader


def build(load: Loader) -> Decoder:
    return assemble(load, _layer)


def assemble(load: Loader, layer: Callable[[Loader, int], Layer]) -> Decoder:
    config = load.config
    layers = [layer(load, number) for number in load.layer_numbers()]
    return Decoder(
        load.embedding(config.embedding_multiplier),
        Stack(load.ops, layers, load.norm("model.norm"), config.residual_multiplier),
        load.head(1 / config.logits_scaling),
    )


def attention(load: Loader, prefix: str, rotary: bool = True) -> Attention:
    return load.attention(
        f"{prefix}.self_attn",
        load.heads(load.config.attention_multiplier, rotary),
        qkv_bias=load.config.attention_bias,
        out_bias=load.config.attention_bias,
        qk_norm=False,
    )


def moe(load: Loader, prefix: str, shared: MLP | None = None) -> MoE:
    config, name = load.config, f"{prefix}.block_sparse_moe"
    count, inner = config.num_local_experts, config.intermediate_size
    routing = Routing(config.num_experts_per_tok)
    return load.moe(name, routing, count, inner, shared, router="router")


def _layer(load: Loader, number: int) -> Layer:
    prefix = f"model.layers.{number}"
    return load.layer(prefix, attention(load, prefix), moe(load, prefix))
