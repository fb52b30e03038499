"""GLM-4.5 and its kin: leading dense layers, sigmoid routing, a shared expert, an MTP head."""

from collections.abc import Callable
from functools import partial

from model.decoder import Decoder
from model.drafters.mtp import MTP, JoinedMTP
from model.kernels.types import Routing
from model.layers.base import Mixer
from model.layers.moe import MoE
from model.layers.stack import Layer, Stack
from model.loading.loader import Loader

Attend = Callable[[Loader, str], Mixer]


def _attention(load: Loader, prefix: str) -> Mixer:
    bias, normed = load.config.attention_bias, load.config.use_qk_norm
    return load.attention(prefix, load.heads(), qkv_bias=bias, out_bias=False, qk_norm=normed)


def build(load: Loader, attention: Attend = _attention) -> Decoder:
    layers = [_layer(load, number, attention) for number in load.layer_numbers()]
    return Decoder(load.embedding(), Stack(load.ops, layers, load.norm("model.norm")), load.head())


def find_mtp(load: Loader, attention: Attend = _attention) -> Callable[[Decoder], MTP] | None:
    """The head is stored as one more layer. Configs announce heads that are not there."""
    number = load.config.num_hidden_layers
    present = f"model.layers.{number}.eh_proj.weight" in load.checkpoint
    return partial(_mtp, load, number, attention) if present else None


def _mtp(load: Loader, number: int, attention: Attend, decoder: Decoder) -> MTP:
    prefix, layer = f"model.layers.{number}", _layer(load, number, attention)
    return JoinedMTP(
        load.ops,
        decoder.embedding,
        embedding_norm=load.norm(f"{prefix}.enorm"),
        hidden_norm=load.norm(f"{prefix}.hnorm"),
        projection=load.matrix(f"{prefix}.eh_proj", load.width, 2 * load.width),
        stack=Stack(load.ops, [layer], load.norm(f"{prefix}.shared_head.norm")),
        head=decoder.head,
    )


def _layer(load: Loader, number: int, attention: Attend) -> Layer:
    config, prefix = load.config, f"model.layers.{number}"
    mixer = attention(load, f"{prefix}.self_attn")
    if number < config.first_k_dense_replace:
        return load.layer(prefix, mixer, load.mlp(f"{prefix}.mlp", config.intermediate_size))
    return load.layer(prefix, mixer, _moe(load, f"{prefix}.mlp"))


def _moe(load: Loader, prefix: str) -> MoE:
    config = load.config
    count, inner = config.n_routed_experts, config.moe_intermediate_size
    routing = Routing(
        top_k=config.num_experts_per_tok,
        bias=load.vector(f"{prefix}.gate.e_score_correction_bias", count),
        groups=config.n_group,
        kept_groups=config.topk_group,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    shared = None
    if config.n_shared_experts:
        shared = load.mlp(f"{prefix}.shared_experts", inner * config.n_shared_experts)
    return load.moe(prefix, routing, count, inner, shared)
