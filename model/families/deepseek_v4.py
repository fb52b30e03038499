"""DeepSeek-V4: compressed attention, hyper-connections, and hash routing in its first layers."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import torch

from lockstep.model.config import Computed, ConfigSource, Key
from lockstep.model.decoder import Decoder
from lockstep.model.drafters.mtp import MTP, SumMTP
from lockstep.model.families.base import Family
from lockstep.model.kernels.mla_types import Compressor, RoPE
from lockstep.model.kernels.types import Activation, Norm, Rotary, Routing
from lockstep.model.layers.compressed_attention import (
    CompressedAttention,
    PagedWindowAttention,
    Projections,
)
from lockstep.model.layers.compressed_cache import (
    INDEXED_RATIO,
    CacheShape,
    check_ratios,
    plan_cache,
)
from lockstep.model.layers.moe import MoE
from lockstep.model.loading.checkpoint import INTEGERS
from lockstep.model.loading.hyper_connections import HyperConnectedConfig, connected_stack
from lockstep.model.loading.loader import Loader
from lockstep.model.loading.weight_reader import WeightSlice

# These cover the hub's names, and the mixture of those and its own that transformers saves.
ALIASES = (
    (r"^(?=(layers|norm)\.|hc_head_)", "model."),
    (r"^(model\.)?embed\.", "model.embed_tokens."),
    (r"^head\.", "lm_head."),
    (r"\.hc_head\.hc_", ".hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)


def _compress_ratios(source: ConfigSource) -> tuple[int, ...]:
    return tuple(source["compress_rates"].get(kind, 0) for kind in source["layer_types"])


@dataclass(frozen=True, kw_only=True)
class DeepseekV4Config(HyperConnectedConfig):
    required_values: ClassVar[dict[str, object]] = {
        "scoring_func": "sqrtsoftplus",
        "n_shared_experts": 1,
        "num_key_value_heads": 1,
    }
    supported_layer_types: ClassVar[tuple[str, ...]] = (
        "sliding_attention",
        "compressed_sparse_attention",
        "heavily_compressed_attention",
    )

    # For each layer, the tokens that make one compressed entry; 0 if it has only the window.
    compress_ratios: Annotated[tuple[int, ...], Computed(_compress_ratios)]
    sliding_window: int
    rope: Annotated[Rotary, Computed(lambda source: source.rope("main"))]
    compress_rope: Annotated[Rotary, Computed(lambda source: source.rope("compress"))]
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int

    num_experts: Annotated[int, Key("n_routed_experts")]
    mlp_layer_types: tuple[str, ...]
    moe_intermediate_size: int
    routed_scaling_factor: float
    swiglu_limit: float

    @classmethod
    def check_stored(cls, stored: dict[str, Any]) -> None:
        """Check the hub's list of ratios, which transformers would silently cut to length.

        The list may go on past the last layer with zeros, for MTP modules.
        """
        if "compress_ratios" in stored and "layer_types" not in stored:
            ratios, num_layers = stored["compress_ratios"], stored["num_hidden_layers"]
            if stored.get("num_nextn_predict_layers", 1) and not any(ratios[num_layers:]):
                ratios = ratios[:num_layers]
            check_ratios(ratios, num_layers)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cache_shape(torch.bfloat16)  # A CacheShape checks the window and the ratios.

    def cache_shape(self, dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> CacheShape:
        return CacheShape(
            layers=self.num_hidden_layers,
            ratios=self.compress_ratios,
            head_dim=self.head_dim,
            index_dim=self.index_head_dim,
            model_limit=self.max_position_embeddings,
            window=self.sliding_window,
            dtype=dtype,
            compressed_dtype=kv_dtype,
        )


def build(loader: Loader[DeepseekV4Config]) -> Decoder:
    shape = loader.config.cache_shape(loader.ops.dtype, loader.ops.kv_dtype)
    plan_cache(shape, shape.model_limit)  # Refuses a cache whose size would overflow.
    embedding = replace(loader.embedding(), num_residuals=loader.config.hc_mult)
    layers = {}
    for index in loader.layer_indices():
        prefix, hashed = f"model.layers.{index}", loader.config.mlp_layer_types[index] == "hash_moe"
        mixer = _attention(loader, f"{prefix}.attn", shape, index)
        layers[prefix] = loader.layer(prefix, mixer, _moe(loader, f"{prefix}.ffn", hashed))
    return Decoder(embedding, connected_stack(loader, layers), loader.lm_head())


def load_mtp(loader: Loader[DeepseekV4Config], decoder: Decoder) -> MTP | None:
    prefix, hidden_size = "mtp.0", loader.config.hidden_size
    # The prefix alone is not enough: some checkpoints keep another kind of drafter under it.
    if not loader.has_linear(f"{prefix}.e_proj"):
        return None
    weights = _projections(loader, f"{prefix}.attn", loader.rope(loader.config.rope), [], [])
    mixer = PagedWindowAttention(loader.ops, weights)
    layer = loader.layer(prefix, mixer, _moe(loader, f"{prefix}.ffn", hashed=False))
    return SumMTP(
        loader.ops,
        replace(decoder.embedding, num_residuals=1),
        embedding_norm=loader.norm(f"{prefix}.enorm"),
        hidden_norm=loader.norm(f"{prefix}.hnorm"),
        stack=connected_stack(loader, {prefix: layer}, prefix),
        lm_head=decoder.lm_head,
        embedding_projection=loader.linear(f"{prefix}.e_proj", hidden_size, hidden_size),
        residual_projection=loader.linear(f"{prefix}.h_proj", hidden_size, hidden_size),
    )


def _attention(
    loader: Loader[DeepseekV4Config], prefix: str, shape: CacheShape, index: int
) -> CompressedAttention:
    config, ratio = loader.config, shape.ratios[index]
    indexed = ratio == INDEXED_RATIO
    rope = loader.rope(config.compress_rope if ratio else config.rope)
    entry_dims = {}
    if ratio:
        entry_dims[f"{prefix}.compressor"] = config.head_dim
    if indexed:
        entry_dims[f"{prefix}.indexer.compressor"] = config.index_head_dim

    down: list[WeightSlice] = []
    up: list[WeightSlice] = []
    compressors = []
    for name, dim in entry_dims.items():
        size = 2 * dim if indexed else dim  # Where groups overlap, a token feeds two entries.
        down += [loader.whole(f"{name}.wkv", size), loader.whole(f"{name}.wgate", size)]
        bias = loader.ops.pack_floats(loader.host_tensor(f"{name}.ape", ratio, size))
        compressors.append(Compressor(bias, loader.norm(f"{name}.norm", dim), rope))
    if indexed:
        q_size = config.index_n_heads * config.index_head_dim
        down.append(loader.whole(f"{prefix}.indexer.weights_proj", config.index_n_heads))
        up.append(loader.whole(f"{prefix}.indexer.wq_b", q_size, in_features=config.q_lora_rank))
    weights = _projections(loader, prefix, rope, down, up)
    return CompressedAttention(loader.ops, weights, shape, index, compressors, config.index_topk)


def _projections(
    loader: Loader[DeepseekV4Config],
    prefix: str,
    rope: RoPE,
    extra_down: list[WeightSlice],
    extra_up: list[WeightSlice],
) -> Projections:
    """Read the attention's projections, and fuse the compressors' and the indexer's into them."""
    config = loader.config
    q_rank, heads, dim = config.q_lora_rank, config.num_attention_heads, config.head_dim
    groups, o_rank = config.o_groups, config.o_lora_rank
    q_down, kv = loader.whole(f"{prefix}.wq_a", q_rank), loader.whole(f"{prefix}.wkv", dim)
    shard = loader.shard_units(groups)  # A rank has whole groups of heads.
    o_down = loader.whole(f"{prefix}.wo_a", groups * o_rank, in_features=heads * dim // groups)
    q_up = loader.whole(f"{prefix}.wq_b", heads * dim, in_features=q_rank).shard(shard)
    return Projections(
        down=loader.fuse([q_down, kv, *extra_down]),
        up=loader.fuse([q_up, *extra_up]),
        latent_norm=loader.norm(f"{prefix}.q_norm", q_rank),
        query_norm=Norm(loader.ops.pack_floats(torch.ones(dim)), config.rms_norm_eps),
        entry_norm=loader.norm(f"{prefix}.kv_norm", dim),
        rope=rope,
        sinks=loader.vector(f"{prefix}.attn_sink", heads, shard),
        grouped=loader.batched(o_down.shard(shard).weight.split([o_rank] * len(shard.own)), shard),
        out=loader.out_projection(f"{prefix}.wo_b", groups * o_rank, shard),
    )


def _moe(loader: Loader[DeepseekV4Config], prefix: str, hashed: bool) -> MoE:
    """Build an MoE layer. If it is `hashed`, a table gives the experts for each token id."""
    config = loader.config
    num_experts, top_k = config.num_experts, config.num_experts_per_tok
    routing = Routing(top_k, scale=config.routed_scaling_factor, sqrt_softplus=True)
    if hashed:
        name = f"{prefix}.gate.tid2eid"
        ids = loader.checkpoint.read(name, (config.vocab_size, top_k), dtypes=INTEGERS)
        routing = replace(routing, hash_table=loader.ops.pack_routing_table(name, ids, num_experts))
    else:
        routing = replace(routing, bias=loader.vector(f"{prefix}.gate.bias", num_experts))
    size, swiglu = config.moe_intermediate_size, Activation(limit=config.swiglu_limit or math.inf)
    shared = loader.mlp(f"{prefix}.shared_experts", size, activation=swiglu)
    return loader.moe(prefix, routing, num_experts, size, shared, activation=swiglu)


FAMILY = Family(DeepseekV4Config, build, load_mtp, ALIASES, fp4_experts=True)
