"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention over an indexer's top-k positions."""

from collections.abc import Callable, Sequence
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


@dataclass(frozen=True, kw_only=True)
class DeepseekV32Config(deepseek_v3.DeepseekV3Config):
    supported_layer_types: ClassVar[tuple[str, ...]] = ("indexed_attention",)
    indexer_rope_interleave: ClassVar[bool] = False
    indexer_rope_first: ClassVar[bool] = True  # Whether it acts on a head's first values.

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

    @property
    def indexer_eps(self) -> float:
        return 1e-6

    @property
    def num_selected(self) -> int:
        """The number of its keys that an indexer selects."""
        return self.index_topk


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
        by_layer = zip(self.indexer_types, self.layer_types, strict=False)
        first = next((own for own, kind in by_layer if kind == "indexed_attention"), "full")
        if len(self.indexer_types) != self.num_hidden_layers or first == "shared":
            raise ConfigError("must have one of indexer_types for each layer, the first 'full'.")

    def has_indexer(self, index: int) -> bool:
        return self.indexer_types[index] != "shared"


def build(loader: Loader[DeepseekV32Config]) -> Decoder:
    return glm4_moe.assemble(loader, SparseLayers(loader, partial(read_indexer, loader)))


def load_mtp(loader: Loader[DeepseekV32Config], decoder: Decoder) -> MTP | None:
    attention = SparseLayers(loader, partial(read_indexer, loader))
    return glm4_moe.assemble_mtp(loader, decoder, attention)


@dataclass
class SparseLayers:
    """Builds attention layers in their order. One without an indexer gets the last one before."""

    loader: Loader[DeepseekV32Config]
    read_indexer: Callable[[str], Indexer]
    _indexers: list[Indexer] = field(default_factory=list)

    def __call__(self, index: int, prefix: str, **more: object) -> Mixer:
        """`more` are further fields of `SparseAttention`."""
        config = self.loader.config
        if owns := index == config.num_hidden_layers or config.has_indexer(index):
            self._indexers.append(self.read_indexer(f"{prefix}.indexer"))
        make = partial(SparseAttention, indexer=self._indexers[-1], owns_indexer=owns)
        return deepseek_v3.attention(self.loader, prefix, partial(make, **more))


def read_indexer(
    loader: Loader[DeepseekV32Config],
    prefix: str,
    make: Callable[..., Indexer] = Indexer,
    after_key: Sequence[WeightSlice] = (),
) -> Indexer:
    """Read an indexer, and give its weights to `make`. A head's part with RoPE goes last."""
    config, pack = loader.config, loader.ops.pack_floats
    heads, dim, rope_dim = config.index_n_heads, config.index_head_dim, config.qk_rope_head_dim
    moved = rope_dim if config.indexer_rope_first else 0

    def read(name: str, count: int, in_features: int | None = None) -> list[WeightSlice]:
        whole = loader.whole(f"{prefix}.{name}", count * dim, in_features=in_features)
        return whole.rope_last(dim, moved) if moved else [whole]

    weight, bias = (
        pack(loader.host_tensor(f"{prefix}.k_norm.{name}", dim).roll(-moved))
        for name in ("weight", "bias")
    )
    head_weights = loader.whole(f"{prefix}.weights_proj", heads)
    return make(
        loader.ops,
        down=loader.fuse([*read("wk", 1), *after_key, head_weights]),
        query_up=loader.fuse(read("wq_b", heads, config.q_lora_rank)),
        key_norm=Norm(weight, config.indexer_eps, bias),
        rope=loader.rope(config.rope, config.indexer_rope_interleave) if rope_dim else None,
        top_k=config.num_selected,
    )


FAMILY = Family(DeepseekV32Config, build, load_mtp)
GLM_FAMILY = Family(GlmMoeDsaConfig, build, load_mtp)
