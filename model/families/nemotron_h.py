"""Nemotron-H and Nemotron 3: each layer is just one of Mamba-2, attention, experts or an MLP.

Attention has no RoPE, and MLPs and experts have a squared ReLU with no gate.
"""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from lockstep.model.config import Computed, ConfigSource, Key, slices_if
from lockstep.model.decoder import Decoder
from lockstep.model.drafters.mtp import MTP, ConcatMTP
from lockstep.model.errors import ModelError
from lockstep.model.families import glm4_moe, granitemoehybrid
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import SQUARED_RELU, Rotary
from lockstep.model.layers.moe import MLP, LatentProjections, MoE
from lockstep.model.layers.stack import Layer
from lockstep.model.loading.loader import Loader

ALIASES = ((r"^backbone\.", "model."), (r"^model\.embeddings?\.", "model.embed_tokens."))
MTP_LAYERS = ("full_attention", "moe")
MLP_SIZE = "intermediate_size"


def _is_dense(source: ConfigSource) -> bool:
    return "moe" not in source["layer_types"]


@dataclass(frozen=True, kw_only=True)
class NemotronHConfig(granitemoehybrid.Mamba2Config, glm4_moe.GroupedRoutingConfig):
    required_values: ClassVar[dict[str, object]] = granitemoehybrid.Mamba2Config.required_values | {
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "mlp_bias": False,
    }
    supported_layer_types: ClassVar[tuple[str, ...]] = ("linear_attention", "mlp", *MTP_LAYERS)

    rope: Rotary = field(default=Rotary(), init=False)
    rms_norm_eps: Annotated[float, Key("layer_norm_epsilon")]
    is_dense: Annotated[bool, Computed(_is_dense)]
    num_experts: Annotated[int, slices_if(_is_dense, MLP_SIZE, "n_routed_experts")]
    num_experts_per_tok: Annotated[int, slices_if(_is_dense, MLP_SIZE, "num_experts_per_tok")]
    moe_shared_expert_intermediate_size: int
    moe_latent_size: int | None
    mtp_layers_block_type: tuple[str, ...]
    mamba_n_groups: Annotated[int, Key("n_groups")]
    mamba_d_state: Annotated[int, Key("ssm_state_size")]
    mamba_n_heads: Annotated[int, Key("mamba_num_heads")]
    mamba_d_head: Annotated[int, Key("mamba_head_dim")]
    mamba_d_conv: Annotated[int, Key("conv_kernel")]
    mamba_conv_bias: Annotated[bool, Key("use_conv_bias")]
    mamba_proj_bias: Annotated[bool, Key("use_bias")]


def build(loader: Loader[NemotronHConfig]) -> Decoder:
    kinds = loader.config.layer_types
    layers = [_layer(loader, f"model.layers.{i}", kinds[i]) for i in loader.layer_indices()]
    return Decoder(loader.embedding(), loader.stack(layers, "model.norm_f"), loader.lm_head())


def load_mtp(loader: Loader[NemotronHConfig], decoder: Decoder) -> MTP | None:
    if not loader.has_linear("mtp.layers.0.eh_proj"):
        return None
    if (kinds := loader.config.mtp_layers_block_type) != MTP_LAYERS:
        raise ModelError(
            f"The MTP module has the layers {list(kinds)}, but only attention followed by experts "
            "is supported. Use --speculative lookup."
        )
    layers = [_layer(loader, f"mtp.layers.{index}", kind) for index, kind in enumerate(kinds)]
    hidden_size = loader.config.hidden_size
    return ConcatMTP(
        loader.ops,
        decoder.embedding,
        embedding_norm=loader.norm("mtp.layers.0.enorm"),
        hidden_norm=loader.norm("mtp.layers.0.hnorm"),
        projection=loader.linear("mtp.layers.0.eh_proj", hidden_size, 2 * hidden_size),
        stack=loader.stack(layers, norm="mtp.layers.1.final_layernorm"),
        lm_head=decoder.lm_head,
    )


def _layer(loader: Loader[NemotronHConfig], prefix: str, kind: str) -> Layer:
    norm, name = loader.norm(f"{prefix}.norm"), f"{prefix}.mixer"
    if kind == "linear_attention":
        return Layer(norm, granitemoehybrid.mamba(loader, name), norm, None)
    if kind == "full_attention":
        return Layer(norm, loader.attention(name), norm, None)
    return Layer(norm, None, norm, _moe(loader, name) if kind == "moe" else _mlp(loader, name))


def _mlp(loader: Loader[NemotronHConfig], prefix: str) -> MLP | MoE:
    size = loader.config.intermediate_size
    if loader.config.is_dense:
        return loader.sliced_mlp(loader.mlp_weights(prefix, size, SQUARED_RELU), SQUARED_RELU)
    return loader.mlp(prefix, size, activation=SQUARED_RELU)


def _moe(loader: Loader[NemotronHConfig], prefix: str) -> MoE:
    config, latent_size = loader.config, loader.config.moe_latent_size
    shared_size = config.moe_shared_expert_intermediate_size
    moe = loader.moe(
        prefix,
        glm4_moe.routing(loader, prefix),
        config.num_experts,
        config.moe_intermediate_size,
        shared=loader.mlp(f"{prefix}.shared_experts", shared_size, activation=SQUARED_RELU),
        activation=SQUARED_RELU,
        latent_size=latent_size,
    )
    if latent_size:
        moe.latent = LatentProjections(
            loader.ops,
            into=loader.linear(f"{prefix}.fc1_latent_proj", latent_size, config.hidden_size),
            out_of=loader.linear(f"{prefix}.fc2_latent_proj", config.hidden_size, latent_size),
        )
    return moe


FAMILY = Family(NemotronHConfig, build, load_mtp, ALIASES)
