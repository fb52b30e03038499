"""GLM-5.3-Flash: Kimi delta attention, and sparse attention over pools of keys, between residual
streams. No layer has RoPE.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, ClassVar

from lockstep.model.config import Computed, ConfigSource
from lockstep.model.decoder import Decoder
from lockstep.model.errors import ConfigError
from lockstep.model.families import deepseek_v32, glm4_moe, kimi_linear
from lockstep.model.families.base import Family
from lockstep.model.kernels.mla_types import POOLED_ROWS, Compressor
from lockstep.model.kernels.types import Activation, Rotary
from lockstep.model.layers.base import Mixer
from lockstep.model.layers.sparse_attention import Indexer, PooledIndexer
from lockstep.model.loading.hyper_connections import HyperConnectedConfig, connected_stack
from lockstep.model.loading.loader import Loader

ALIASES = (
    (r"^model\.language_model\.", "model."),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.index_kpool_compress_gate$", r"\g<0>.weight"),
    *kimi_linear.DELTA_ALIASES,
)


def _min_log_decay(source: ConfigSource) -> float:
    if (bound := source["linear_lower_bound"]) is not None and not -100 <= bound < 0:
        raise ConfigError(f"has linear_lower_bound {bound!r}, but it must be from -100 to below 0.")
    return float(bound or 0)


@dataclass(frozen=True, kw_only=True)
class Glm5NextConfig(
    deepseek_v32.GlmMoeDsaConfig, HyperConnectedConfig, kimi_linear.DeltaAttentionConfig
):
    required_values: ClassVar[dict[str, object]] = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "mhc": True,
        "index_kpool_compress": True,
        "index_kpool_always_select_tail": True,
    }
    supported_layer_types: ClassVar[tuple[str, ...]] = ("linear_attention", "indexed_attention")
    zero_keys: ClassVar[tuple[str, ...]] = ("head_dim", "qk_rope_head_dim")

    head_dim: int = field(default=0, init=False)
    qk_rope_head_dim: int = field(default=0, init=False)
    rope: Rotary = field(default=Rotary(), init=False)
    softmax_scale: Annotated[float, Computed(kimi_linear.plain_softmax_scale)]
    min_log_decay: Annotated[float, Computed(_min_log_decay)]
    index_kpool: int
    swiglu_limit: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.index_kpool % POOLED_ROWS:
            raise ConfigError(
                f"has index_kpool {self.index_kpool}, not a multiple of {POOLED_ROWS}."
            )

    def activation(self, routed: bool) -> Activation:
        return Activation(limit=self.swiglu_limit)

    @property
    def latent_eps(self) -> float:
        return self.rms_norm_eps

    @property
    def num_selected(self) -> int:
        return self.index_topk // self.index_kpool


def build(loader: Loader[Glm5NextConfig]) -> Decoder:
    config, sparse = loader.config, deepseek_v32.SparseLayers(loader, partial(_indexer, loader))

    def mixer(index: int, prefix: str) -> Mixer:
        if config.layer_types[index] == "linear_attention":
            return kimi_linear.delta_attention(loader, prefix, min_log_decay=config.min_log_decay)
        return sparse(index, prefix)

    stack = connected_stack(loader, glm4_moe.layers(loader, mixer), ends_in_mean=True)
    embedding = replace(loader.embedding(), num_residuals=config.hc_mult)
    return Decoder(embedding, stack, loader.lm_head())


def _indexer(loader: Loader[Glm5NextConfig], prefix: str) -> Indexer:
    name, dim = f"{prefix}.index_kpool_compress", loader.config.index_head_dim
    bias = loader.host_tensor(f"{name}_ape", loader.config.index_kpool, dim)
    make = partial(PooledIndexer, compressor=Compressor(loader.ops.pack_floats(bias)))
    return deepseek_v32.read_indexer(loader, prefix, make, [loader.whole(f"{name}_gate", dim)])


FAMILY = Family(Glm5NextConfig, build, aliases=ALIASES)
