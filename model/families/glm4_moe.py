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


def _attention(loader: Loader, prefix: str) -> Mixer:
    bias, normed = loader.config.attention_bias, loader.config.use_qk_norm
    return loader.attention(
        prefix, loader.attention_config(), qkv_bias=bias, out_bias=False, qk_norm=normed
    )


def build(loader: Loader, attention: Attend = _attention) -> Decoder:
    layers = [_layer(loader, number, attention) for number in loader.layer_numbers()]
    return Decoder(
        loader.embedding(), Stack(loader.ops, layers, loader.norm("model.norm")), loader.lm_head()
    )


def find_mtp(loader: Loader, attention: Attend = _attention) -> Callable[[Decoder], MTP] | None:
    """The head is stored as one more layer. Configs announce heads that are not there."""
    number = loader.config.num_hidden_layers
    present = f"model.layers.{number}.eh_proj.weight" in loader.checkpoint
    return partial(_mtp, loader, number, attention) if present else None


def _mtp(loader: Loader, number: int, attention: Attend, decoder: Decoder) -> MTP:
    prefix, layer = f"model.layers.{number}", _layer(loader, number, attention)
    return JoinedMTP(
        loader.ops,
        decoder.embedding,
        embedding_norm=loader.norm(f"{prefix}.enorm"),
        hidden_norm=loader.norm(f"{prefix}.hnorm"),
        projection=loader.matrix(f"{prefix}.eh_proj", loader.hidden_size, 2 * loader.hidden_size),
        stack=Stack(loader.ops, [layer], loader.norm(f"{prefix}.shared_head.norm")),
        head=decoder.lm_head,
    )


def _layer(loader: Loader, number: int, attention: Attend) -> Layer:
    config, prefix = loader.config, f"model.layers.{number}"
    mixer = attention(loader, f"{prefix}.self_attn")
    if number < config.first_k_dense_replace:
        return loader.layer(prefix, mixer, loader.mlp(f"{prefix}.mlp", config.intermediate_size))
    return loader.layer(prefix, mixer, _moe(loader, f"{prefix}.mlp"))


def _moe(loader: Loader, prefix: str) -> MoE:
    config = loader.config
    count, inner = config.n_routed_experts, config.moe_intermediate_size
    routing = Routing(
        top_k=config.num_experts_per_tok,
        bias=loader.vector(f"{prefix}.gate.e_score_correction_bias", count),
        num_groups=config.n_group,
        top_k_groups=config.topk_group,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    shared = None
    if config.n_shared_experts:
        shared = loader.mlp(f"{prefix}.shared_experts", inner * config.n_shared_experts)
    return loader.moe(prefix, routing, count, inner, shared)
