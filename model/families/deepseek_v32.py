"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention over an indexer's top-k positions."""

from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from lockstep.model.decoder import Decoder
from lockstep.model.drafters.mtp import MTP
from lockstep.model.errors import ConfigError
from lockstep.model.families import deepseek_v3, glm4_moe
from lockstep.model.families.base import Family
from lockstep.model.kernels.types import Norm
from lockstep.model.layers.base import Mixer
from lockstep.model.layers.sparse_attention import Indexer, SparseAttention
from lockstep.model.loading.loader import Loader
from lockstep.model.loading.weight_reader import WeightSlice

KEY_NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class DeepseekV32Config(deepseek_v3.DeepseekV3Config):
    supported_layer_types: ClassVar[tuple[str, ...]] = ("indexed_attention",)
    indexer_rope_interleave: ClassVar[bool] = False

    rope_interleave: bool = field(default=True, init=False)
    q_lora_rank: int
    index_topk: int
    index_head_dim: int
    index_n_heads: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ConfigError("has an index_head_dim that is less than qk_rope_head_dim.")

    def has_indexer(self, index: int) -> bool:
        """Return whether that layer has an indexer, or else uses the last one's choice."""
        return True


@dataclass(frozen=True, kw_only=True)
class GlmMoeDsaConfig(DeepseekV32Config):
    required_values: ClassVar[dict[str, object]] = DeepseekV32Config.required_values | {
        "rope_interleave": True,
        "indexer_rope_interleave": True,
    }
    indexer_rope_interleave: ClassVar[bool] = True

    indexer_types: tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.indexer_types) != self.num_hidden_layers or not self.has_indexer(0):
            raise ConfigError("must have one of indexer_types for each layer, the first 'full'.")

    def has_indexer(self, index: int) -> bool:
        return self.indexer_types[index] != "shared"


def build(loader: Loader[DeepseekV32Config]) -> Decoder:
    by_layer = map(loader.config.has_indexer, range(loader.config.num_hidden_layers))
    indexers: list[Indexer] = []

    def attention(prefix: str) -> Mixer:
        if owns_indexer := next(by_layer):
            indexers.append(_indexer(loader, f"{prefix}.indexer"))
        make = partial(SparseAttention, indexer=indexers[-1], owns_indexer=owns_indexer)
        return deepseek_v3.attention(loader, prefix, make)

    return glm4_moe.assemble(loader, attention)


def load_mtp(loader: Loader[DeepseekV32Config], decoder: Decoder) -> MTP | None:
    def attention(prefix: str) -> Mixer:
        indexer = _indexer(loader, f"{prefix}.indexer")
        make = partial(SparseAttention, indexer=indexer, owns_indexer=True)
        return deepseek_v3.attention(loader, prefix, make)

    return glm4_moe.assemble_mtp(loader, decoder, attention)


def _indexer(loader: Loader[DeepseekV32Config], prefix: str) -> Indexer:
    """Read an indexer. RoPE acts on a head's first values, which are moved to its end."""
    config, pack = loader.config, loader.ops.pack_floats
    heads, dim, rope_dim = config.index_n_heads, config.index_head_dim, config.qk_rope_head_dim

    def rope_last(name: str, count: int, in_features: int | None = None) -> list[WeightSlice]:
        sizes = [rope_dim, dim - rope_dim] * count
        parts = loader.slices(f"{prefix}.{name}", sizes, in_features=in_features)
        return [parts[index ^ 1] for index in range(len(parts))]

    weight, bias = (
        pack(loader.host_tensor(f"{prefix}.k_norm.{name}", dim).roll(-rope_dim))
        for name in ("weight", "bias")
    )
    return Indexer(
        loader.ops,
        down=loader.fuse([*rope_last("wk", 1), loader.whole(f"{prefix}.weights_proj", heads)]),
        query_up=loader.fuse(rope_last("wq_b", heads, config.q_lora_rank)),
        key_norm=Norm(weight, KEY_NORM_EPS, bias),
        rope=loader.rope(config.rope, interleaved=config.indexer_rope_interleave),
        top_k=config.index_topk,
    )


FAMILY = Family(DeepseekV32Config, build, load_mtp)
GLM_FAMILY = Family(GlmMoeDsaConfig, build, load_mtp)
