"""IBM Granite MoE: grouped-query attention, a softmax over the top experts, four multipliers."""

from model.decoder import Decoder
from model.kernels.types import Routing
from model.layers import Layer, MoE, Stack
from model.loader import Loader


def build(load: Loader) -> Decoder:
    config = load.config
    layers = [_layer(load, f"model.layers.{number}") for number in load.layer_numbers()]
    return Decoder(
        load.embedding(config.embedding_multiplier),
        Stack(load.ops, layers, load.norm("model.norm"), config.residual_multiplier),
        load.head(1 / config.logits_scaling),
    )


def _layer(load: Loader, prefix: str) -> Layer:
    config, moe = load.config, f"{prefix}.block_sparse_moe"
    attention = load.attention(
        f"{prefix}.self_attn",
        load.heads(config.attention_multiplier),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        qk_norm=False,
    )
    count = config.num_local_experts
    router = load.matrix(f"{moe}.router.layer", count, load.width)
    experts = load.fused_experts(
        f"{moe}.input_linear.weight", f"{moe}.output_linear.weight", count, config.intermediate_size
    )
    routing = Routing(config.num_experts_per_tok)
    return load.layer(prefix, attention, MoE(load.ops, load.group, router, routing, experts))
