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


def build(loader: Loader) -> Decoder:
    return granitemoe.assemble(loader, _layer)


def _layer(loader: Loader, number: int) -> Layer:
    config, prefix = loader.config, f"model.layers.{number}"
    mixer: Mixer
    if config.layer_types[number] == "linear_attention":
        mixer = _mamba(loader, f"{prefix}.mamba")
    else:
        mixer = granitemoe.attention(loader, prefix, config.position_embedding_type == "rope")
    shared = _shared(loader, f"{prefix}.shared_mlp")
    return loader.layer(prefix, mixer, granitemoe.moe(loader, prefix, shared))


def _shared(loader: Loader, prefix: str) -> MLP:
    inner = loader.config.shared_intermediate_size
    gate, up = loader.slices(f"{prefix}.input_linear", [inner, inner])
    down = loader.matrix(f"{prefix}.output_linear", loader.hidden_size, inner)
    return MLP(loader.ops, loader.ops.pack_swiglu(gate.weight, up.weight), down)


def _mamba(loader: Loader, prefix: str) -> Recurrent:
    """Mamba's C, B and x are the recurrence's queries, keys and values."""
    config = loader.config
    groups, heads, biased = config.mamba_n_groups, config.mamba_n_heads, config.mamba_proj_bias
    keys, values = groups * config.mamba_d_state, heads * config.mamba_d_head

    def by_channel(name: str, *shape: int) -> Tensor:
        stored = loader.values(f"{prefix}.conv1d.{name}", values + 2 * keys, *shape)
        return torch.cat(stored.split([values, keys, keys])[::-1])

    z, x, b, c, step = loader.slices(
        f"{prefix}.in_proj", [values, values, keys, keys, heads], biased
    )
    recurrence = loader.recurrence(
        prefix,
        (groups, config.mamba_d_state, heads, config.mamba_d_head),
        taps=by_channel("weight", 1, config.mamba_d_conv),
        bias=by_channel("bias") if config.mamba_conv_bias else None,
        skip=loader.vector(f"{prefix}.D", heads),
    )
    return Recurrent(
        loader.ops,
        loader.joined([c, b, x, step, z]),
        recurrence,
        loader.norm(f"{prefix}.norm", values),
        norm_size=values // groups,
        out=loader.matrix(f"{prefix}.out_proj", loader.hidden_size, values, biased),
    )
