"""Qwen3-Next and Qwen3.5-MoE: gated delta nets between gated attention, and an MTP head."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from model.decoder import Decoder
from model.drafters.mtp import MTP, JoinedMTP
from model.families import qwen3_moe
from model.kernels.types import Norm
from model.layers.base import Mixer
from model.layers.moe import MLP, MoE
from model.layers.recurrent import Recurrent
from model.layers.stack import Layer, Stack
from model.loading.loader import Loader, Piece


def build(load: Loader) -> Decoder:
    load = _adapted(load)
    layers = [
        _layer(load, f"model.layers.{number}", load.config.layer_types[number], number)
        for number in load.layer_numbers()
    ]
    stack = Stack(load.ops, layers, load.norm("model.norm"))
    return Decoder(load.embedding(), stack, load.head())


def find_mtp(load: Loader) -> Callable[[Decoder], MTP] | None:
    return partial(_mtp, _adapted(load)) if "mtp.fc.weight" in load.checkpoint else None


def _adapted(load: Loader) -> Loader:
    return replace(load, norm_offset=1.0)


def _mtp(load: Loader, decoder: Decoder) -> MTP:
    layer = _layer(load, "mtp.layers.0", "full_attention", 0)
    return JoinedMTP(
        load.ops,
        decoder.embedding,
        embedding_norm=load.norm("mtp.pre_fc_norm_embedding"),
        hidden_norm=load.norm("mtp.pre_fc_norm_hidden"),
        projection=load.matrix("mtp.fc", load.width, 2 * load.width),
        stack=Stack(load.ops, [layer], load.norm("mtp.norm")),
        head=decoder.head,
    )


def _layer(load: Loader, prefix: str, kind: str, number: int) -> Layer:
    mixer: Mixer
    if kind == "linear_attention":
        mixer = _delta_net(load, f"{prefix}.linear_attn")
    else:
        mixer = qwen3_moe.attention(load, prefix, gated=True)
    return load.layer(prefix, mixer, _mlp(load, f"{prefix}.mlp", number))


def _delta_net(load: Loader, prefix: str) -> Recurrent:
    config = load.config
    key_heads, key_dim = config.linear_num_key_heads, config.linear_key_head_dim
    heads, value_dim = config.linear_num_value_heads, config.linear_value_head_dim
    sizes, values = (key_heads, key_dim, heads, value_dim), heads * value_dim
    channels = 2 * key_heads * key_dim + values
    if config.model_type == "qwen3_next":
        pieces = _interleaved(load, prefix, *sizes)
    else:
        parts = {"qkv": channels, "a": heads, "b": heads, "z": values}
        pieces = [load.pieces(f"{prefix}.in_proj_{p}", [size])[0] for p, size in parts.items()]
    taps = load.values(f"{prefix}.conv1d.weight", channels, 1, config.linear_conv_kernel_dim)
    # The heads share one weight, and this norm alone adds nothing to it.
    weight = load.values(f"{prefix}.norm.weight", value_dim).repeat(heads)
    return Recurrent(
        load.ops,
        load.joined(pieces),
        load.recurrence(prefix, sizes, taps),
        Norm(load.ops.floats(weight), config.rms_norm_eps),
        norm_size=value_dim,
        out=load.matrix(f"{prefix}.out_proj", load.width, values),
    )


def _interleaved(
    load: Loader, prefix: str, key_heads: int, key_dim: int, heads: int, value_dim: int
) -> list[Piece]:
    """Qwen3-Next stores everything that belongs to one key head together."""
    each = heads // key_heads
    sizes = [key_dim, key_dim, each * value_dim, each * value_dim]
    qkvz = load.pieces(f"{prefix}.in_proj_qkvz", sizes * key_heads)
    ba = load.pieces(f"{prefix}.in_proj_ba", [each, each] * key_heads)
    return qkvz[0::4] + qkvz[1::4] + qkvz[2::4] + ba[1::2] + ba[0::2] + qkvz[3::4]


def _mlp(load: Loader, prefix: str, number: int) -> MLP | MoE:
    config, normalize = load.config, True
    if config.model_type == "qwen3_next":
        if qwen3_moe.is_dense(config, number):
            return load.mlp(prefix, config.intermediate_size)
        normalize = config.norm_topk_prob
    gate = load.matrix(f"{prefix}.shared_expert_gate", 1, load.width)
    shared = load.mlp(f"{prefix}.shared_expert", config.shared_expert_intermediate_size, gate)
    return qwen3_moe.moe(load, prefix, normalize, shared)
