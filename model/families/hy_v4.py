"""Hy4: GLM-5's sparse attention with sinks and an output gate, between residual streams."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

from lockstep.model.decoder import Decoder
from lockstep.model.families import deepseek_v32, glm4_moe
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import SWIGLU, Activation
from lockstep.model.layers.base import Mixer
from lockstep.model.loading.hyper_connections import HyperConnectedConfig, connected_stack
from lockstep.model.loading.loader import Loader

# These cover the hub's names, and the mixture of those and its own that transformers saves.
ALIASES = (
    (r"^model\.mtp_layers\.", "mtp."),
    (r"\.hc_pre\.hc_", ".hc_"),
    (r"\.(hc_attn_layer\.hc_|attn_hc\.)", ".hc_attn_"),
    (r"\.(hc_mlp_layer\.hc_|ffn_hc\.)", ".hc_ffn_"),
    (r"\.hc_head\.hc_(head_)?", ".hc_head_"),
    (r"\.learnable_sink_param", ".sinks"),
    (r"\.linear_gate\.", ".gate_proj."),
)


@dataclass(frozen=True, kw_only=True)
class HyV4Config(deepseek_v32.GlmMoeDsaConfig, HyperConnectedConfig):
    required_values: ClassVar[dict[str, object]] = deepseek_v32.GlmMoeDsaConfig.required_values | {
        "enable_ihc": True,
        "gated_mla": True,
        "gating_type": "elementwise",
    }
    indexer_rope_first: ClassVar[bool] = False

    hc_sinkhorn_iters: int = field(default=0, init=False)
    hc_magnitude: float = field()
    swiglu_limit: float

    def activation(self, routed: bool) -> Activation:
        return Activation(limit=self.swiglu_limit) if routed else SWIGLU

    @property
    def indexer_eps(self) -> float:
        return self.rms_norm_eps


def build(loader: Loader[HyV4Config]) -> Decoder:
    config, heads = loader.config, loader.config.num_attention_heads
    sparse = deepseek_v32.SparseLayers(loader, partial(deepseek_v32.read_indexer, loader))
    shard = loader.shard_units(heads)

    def attention(index: int, prefix: str) -> Mixer:
        gate = loader.whole(f"{prefix}.gate_proj", heads * config.v_head_dim).shard(shard)
        sinks = loader.vector(f"{prefix}.sinks", heads, shard)
        return sparse(index, prefix, gate=loader.fuse([gate]), sinks=sinks)

    stack = connected_stack(loader, glm4_moe.layers(loader, attention))
    embedding = replace(loader.embedding(), num_residuals=config.hc_mult)
    return Decoder(embedding, stack, loader.lm_head())


FAMILY = Family(HyV4Config, build, aliases=ALIASES)
