"""IBM Granite 4.0-H: Granite MoE with Mamba-2 in most layers, and a shared MLP in all."""

import torch
from torch import Tensor

from model.decoder import Decoder
from model.families import granitemoe
from model.layers.base import Mixer
from model.layers.moe import MLP
from model.layers.recurrent import Recurrent
from model.layers.stack import Layer
from model.loading.loader import Loader


def build(load: Loader) -> Decoder:
    return granitemoe.assemble(load, _layer)


def _layer(load: Loader, number: int) -> Layer:
    config, prefix = load.config, f"model.layers.{number}"
    mixer: Mixer
    if config.layer_types[number] == "linear_attention":
        mixer = _mamba(load, f"{prefix}.mamba")
    else:
        mixer = granitemoe.attention(load, prefix, config.position_embedding_type == "rope")
    shared = _shared(load, f"{prefix}.shared_mlp")
    return load.layer(prefix, mixer, granitemoe.moe(load, prefix, shared))


def _shared(load: Loader, prefix: str) -> MLP:
    inner = load.config.shared_intermediate_size
    gate, up = load.pieces(f"{prefix}.input_linear", [inner, inner])
    down = load.matrix(f"{prefix}.output_linear", load.width, inner)
    return MLP(load.ops, load.ops.pack_gated(gate.weight, up.weight), down)


def _mamba(load: Loader, prefix: str) -> Recurrent:
    """Mamba's C, B and x are the recurrence's queries, keys and values."""
    config = load.config
    groups, heads, biased = config.mamba_n_groups, config.mamba_n_heads, config.mamba_proj_bias
    keys, values = groups * config.mamba_d_state, heads * config.mamba_d_head

    def by_channel(name: str, *shape: int) -> Tensor:
        stored = load.values(f"{prefix}.conv1d.{name}", values + 2 * keys, *shape)
        return torch.cat(stored.split([values, keys, keys])[::-1])

    z, x, b, c, step = load.pieces(f"{prefix}.in_proj", [values, values, keys, keys, heads], biased)
    recurrence = load.recurrence(
        prefix,
        (groups, config.mamba_d_state, heads, config.mamba_d_head),
        taps=by_channel("weight", 1, config.mamba_d_conv),
        bias=by_channel("bias") if config.mamba_conv_bias else None,
        skip=load.vector(f"{prefix}.D", heads),
    )
    return Recurrent(
        load.ops,
        load.joined([c, b, x, step, z]),
        recurrence,
        load.norm(f"{prefix}.norm", values),
        norm_size=values // groups,
        out=load.matrix(f"{prefix}.out_proj", load.width, values, biased),
    )
