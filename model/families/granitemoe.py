"""IBM Granite MoE: grouped-query attention, a softmax over the top experts, four multipliers."""

from collections.abc import Callable

from model.decoder import Decoder
from model.kernels.types import Routing
from model.layers.attention import Attention
from model.layers.moe import MLP, MoE
from model.layers.stack import Layer, Stack
from model.loading.loader import Loader


def build(loader: Loader) -> Decoder:
    return assemble(loader, _layer)


def assemble(loader: Loader, layer: Callable[[Loader, int], Layer]) -> Decoder:
    config = loader.config
    layers = [layer(loader, number) for number in loader.layer_numbers()]
    return Decoder(
        loader.embedding(config.embedding_multiplier),
        Stack(loader.ops, layers, loader.norm("model.norm"), config.residual_multiplier),
        loader.lm_head(1 / config.logits_scaling),
    )


def attention(loader: Loader, prefix: str, rotary: bool = True) -> Attention:
    return loader.attention(
        f"{prefix}.self_attn",
        loader.attention_config(loader.config.attention_multiplier, rotary),
        qkv_bias=loader.config.attention_bias,
        out_bias=loader.config.attention_bias,
        qk_norm=False,
    )


def moe(loader: Loader, prefix: str, shared: MLP | None = None) -> MoE:
    config, name = loader.config, f"{prefix}.block_sparse_moe"
    count, inner = config.num_local_experts, config.intermediate_size
    routing = Routing(config.num_experts_per_tok)
    return loader.moe(name, routing, count, inner, shared, router="router")


def _layer(loader: Loader, number: int) -> Layer:
    prefix = f"model.layers.{number}"
    return loader.layer(prefix, attention(loader, prefix), moe(loader, prefix))
