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
from model.loading.loader import Loader, WeightSlice


def build(loader: Loader) -> Decoder:
    loader = _adapted(loader)
    layers = [
        _layer(loader, f"model.layers.{number}", loader.config.layer_types[number], number)
        for number in loader.layer_numbers()
    ]
    stack = Stack(loader.ops, layers, loader.norm("model.norm"))
    return Decoder(loader.embedding(), stack, loader.lm_head())


def find_mtp(loader: Loader) -> Callable[[Decoder], MTP] | None:
    return partial(_mtp, _adapted(loader)) if "mtp.fc.weight" in loader.checkpoint else None


def _adapted(loader: Loader) -> Loader:
    return replace(loader, norm_offset=1.0)


def _mtp(loader: Loader, decoder: Decoder) -> MTP:
    layer = _layer(loader, "mtp.layers.0", "full_attention", 0)
    return JoinedMTP(
        loader.ops,
        decoder.embedding,
        embedding_norm=loader.norm("mtp.pre_fc_norm_embedding"),
        hidden_norm=loader.norm("mtp.pre_fc_norm_hidden"),
        projection=loader.matrix("mtp.fc", loader.hidden_size, 2 * loader.hidden_size),
        stack=Stack(loader.ops, [layer], loader.norm("mtp.norm")),
        head=decoder.lm_head,
    )


def _layer(loader: Loader, prefix: str, kind: str, number: int) -> Layer:
    mixer: Mixer
    if kind == "linear_attention":
        mixer = _delta_net(loader, f"{prefix}.linear_attn")
    else:
        mixer = qwen3_moe.attention(loader, prefix, gated=True)
    return loader.layer(prefix, mixer, _mlp(loader, f"{prefix}.mlp", number))


def _delta_net(loader: Loader, prefix: str) -> Recurrent:
    config = loader.config
    key_heads, key_dim = config.linear_num_key_heads, config.linear_key_head_dim
    heads, value_dim = config.linear_num_value_heads, config.linear_value_head_dim
    sizes, values = (key_heads, key_dim, heads, value_dim), heads * value_dim
    channels = 2 * key_heads * key_dim + values
    if config.model_type == "qwen3_next":
        pieces = _interleaved(loader, prefix, *sizes)
    else:
        parts = {"qkv": channels, "a": heads, "b": heads, "z": values}
        pieces = [loader.slices(f"{prefix}.in_proj_{p}", [size])[0] for p, size in parts.items()]
    taps = loader.values(f"{prefix}.conv1d.weight", channels, 1, config.linear_conv_kernel_dim)
    # The heads share one weight, and this norm alone adds nothing to it.
    weight = loader.values(f"{prefix}.norm.weight", value_dim).repeat(heads)
    return Recurrent(
        loader.ops,
        loader.joined(pieces),
        loader.recurrence(prefix, sizes, taps),
        Norm(loader.ops.pack_floats(weight), config.rms_norm_eps),
        norm_size=value_dim,
        out=loader.matrix(f"{prefix}.out_proj", loader.hidden_size, values),
    )


def _interleaved(
    loader: Loader, prefix: str, key_heads: int, key_dim: int, heads: int, value_dim: int
) -> list[WeightSlice]:
    """Qwen3-Next stores everything that belongs to one key head together."""
    each = heads // key_heads
    sizes = [key_dim, key_dim, each * value_dim, each * value_dim]
    qkvz = loader.slices(f"{prefix}.in_proj_qkvz", sizes * key_heads)
    ba = loader.slices(f"{prefix}.in_proj_ba", [each, each] * key_heads)
    return qkvz[0::4] + qkvz[1::4] + qkvz[2::4] + ba[1::2] + ba[0::2] + qkvz[3::4]


def _mlp(loader: Loader, prefix: str, number: int) -> MLP | MoE:
    config, normalize = loader.config, True
    if config.model_type == "qwen3_next":
        if qwen3_moe.is_dense(config, number):
            return loader.mlp(prefix, config.intermediate_size)
        normalize = config.norm_topk_prob
    gate = loader.matrix(f"{prefix}.shared_expert_gate", 1, loader.hidden_size)
    shared = loader.mlp(f"{prefix}.shared_expert", config.shared_expert_intermediate_size, gate)
    return qwen3_moe.moe(loader, prefix, normalize, shared)
