"""DeepSeek-V4: compressed attention, several residual streams, and routing by token id."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from model.decoder import Decoder
from model.drafters.mtp import MTP, SummedMTP
from model.kernels.mla_types import Compressor, HyperConnection, RoPE
from model.kernels.types import Norm, Routing
from model.layers.compressed_attention import CompressedAttention, PagedWindow, Projections
from model.layers.compressed_cache import INDEXED, CacheShape, plan_cache
from model.layers.moe import MoE
from model.layers.stack import HyperConnectedStack, Layer
from model.loading.checkpoint import INTEGERS
from model.loading.loader import Loader, WeightSlice


def check_ratios(stored: dict[str, Any]) -> None:
    """Transformers would cut the hub's list to size. It may go on, with zeros, for MTP heads."""
    if "compress_ratios" in stored and "layer_types" not in stored:
        ratios, layers = stored["compress_ratios"], stored["num_hidden_layers"]
        if stored.get("num_nextn_predict_layers", 1) and not any(ratios[layers:]):
            ratios = ratios[:layers]
        CacheShape(layers, tuple(ratios), 0, 0, 0)


def cache_shape(config: Any, dtype: torch.dtype) -> CacheShape:
    ratios = tuple(config.compress_rates.get(kind, 0) for kind in config.layer_types)
    sizes = (config.head_dim, config.index_head_dim, config.max_position_embeddings)
    return CacheShape(config.num_hidden_layers, ratios, *sizes, config.sliding_window, dtype)


def build(loader: Loader) -> Decoder:
    shape = cache_shape(loader.config, loader.ops.dtype)
    plan_cache(shape, shape.model_limit)
    layers = (_layer(loader, shape, number) for number in loader.layer_numbers())
    embedding = replace(loader.embedding(), num_residuals=loader.config.hc_mult)
    return Decoder(embedding, _stack(loader, "model", layers), loader.lm_head())


def find_mtp(loader: Loader) -> Callable[[Decoder], MTP] | None:
    """Some checkpoints keep another kind of drafter under the same prefix."""
    return partial(_mtp, loader, "mtp.0") if "mtp.0.e_proj.weight" in loader.checkpoint else None


def _mtp(loader: Loader, prefix: str, decoder: Decoder) -> MTP:
    mixer = PagedWindow(
        loader.ops, _projections(loader, f"{prefix}.attn", _turn(loader, 0), [], [])
    )
    layer = loader.layer(prefix, mixer, _moe(loader, f"{prefix}.ffn", hashed=False))
    return SummedMTP(
        loader.ops,
        replace(decoder.embedding, num_residuals=1),
        embedding_norm=loader.norm(f"{prefix}.enorm"),
        hidden_norm=loader.norm(f"{prefix}.hnorm"),
        stack=_stack(loader, prefix, [(prefix, layer)]),
        head=decoder.lm_head,
        from_embedding=loader.matrix(f"{prefix}.e_proj", loader.hidden_size, loader.hidden_size),
        from_stream=loader.matrix(f"{prefix}.h_proj", loader.hidden_size, loader.hidden_size),
    )


def _stack(loader: Loader, prefix: str, named: Iterable[tuple[str, Layer]]) -> HyperConnectedStack:
    config, n, layers = loader.config, loader.config.hc_mult, dict(named)

    def connection(name: str, outputs: int, scales: int) -> HyperConnection:
        projection = loader.ops.pack_floats(
            loader.values(f"{name}_fn", outputs, n * loader.hidden_size)
        )
        vectors = loader.vector(f"{name}_base", outputs), loader.vector(f"{name}_scale", scales)
        return HyperConnection(n, projection, *vectors, config.hc_sinkhorn_iters, config.hc_eps)

    names = (f"{name}.hc_{part}" for name in layers for part in ("attn", "ffn"))
    connections = [connection(name, n * (n + 2), 3) for name in names]
    connections.append(connection(f"{prefix}.hc_head", n, 1))
    norm = loader.norm(f"{prefix}.norm")
    return HyperConnectedStack(loader.ops, list(layers.values()), norm, connections=connections)


def _turn(loader: Loader, ratio: int) -> RoPE:
    return loader.rope(loader.config.head_dim, "compress" if ratio else "main")


def _layer(loader: Loader, shape: CacheShape, number: int) -> tuple[str, Layer]:
    config, prefix, ratio = loader.config, f"model.layers.{number}", shape.ratios[number]
    name, turn = f"{prefix}.attn", _turn(loader, ratio)
    dims = {f"{name}.compressor": shape.head_dim} if ratio else {}
    down: list[WeightSlice] = []
    up: list[WeightSlice] = []
    compressors = []
    if ratio == INDEXED:
        dims[f"{name}.indexer.compressor"] = shape.index_dim
    for part, dim in dims.items():
        width = dim * (2 if ratio == INDEXED else 1)
        down += loader.slices(f"{part}.wkv", [width]) + loader.slices(f"{part}.wgate", [width])
        bias = loader.ops.pack_floats(loader.values(f"{part}.ape", ratio, width))
        compressors.append(Compressor(bias, loader.norm(f"{part}.norm", dim), turn))
    if ratio == INDEXED:
        heads, rank = config.index_n_heads, config.q_lora_rank
        down += loader.slices(f"{name}.indexer.weights_proj", [heads])
        up += loader.slices(f"{name}.indexer.wq_b", [heads * shape.index_dim], inputs=rank)
    weights = _projections(loader, name, turn, down, up)
    mixer = CompressedAttention(loader.ops, weights, shape, number, compressors, config.index_topk)
    moe = _moe(loader, f"{prefix}.ffn", config.mlp_layer_types[number] == "hash_moe")
    return prefix, loader.layer(prefix, mixer, moe)


def _projections(
    loader: Loader, prefix: str, rope: RoPE, down: list[WeightSlice], up: list[WeightSlice]
) -> Projections:
    config = loader.config
    rank, heads, dim = config.q_lora_rank, config.num_attention_heads, config.head_dim
    groups, each = config.o_groups, config.o_lora_rank
    own = loader.slices(f"{prefix}.wq_a", [rank]) + loader.slices(f"{prefix}.wkv", [dim])
    grouped = loader.weight(f"{prefix}.wo_a", groups * each, heads * dim // groups)
    return Projections(
        down=loader.joined(own + down),
        up=loader.joined(loader.slices(f"{prefix}.wq_b", [heads * dim], inputs=rank) + up),
        latent_norm=loader.norm(f"{prefix}.q_norm", rank),
        query_norm=Norm(loader.ops.pack_floats(torch.ones(dim)), config.rms_norm_eps),
        entry_norm=loader.norm(f"{prefix}.kv_norm", dim),
        turn=rope,
        sinks=loader.vector(f"{prefix}.attn_sink", heads),
        grouped=loader.ops.pack_batched(grouped.split([each] * groups)),
        out=loader.matrix(f"{prefix}.wo_b", loader.hidden_size, groups * each),
    )


def _moe(loader: Loader, prefix: str, hashed: bool) -> MoE:
    config = loader.config
    count, inner, top_k = (
        config.n_routed_experts,
        config.moe_intermediate_size,
        config.num_experts_per_tok,
    )
    routing = Routing(top_k, scale=config.routed_scaling_factor, sqrt_softplus=True)
    if hashed:
        name = f"{prefix}.gate.tid2eid"
        table = loader.checkpoint.read(name, (config.vocab_size, top_k), kinds=INTEGERS)
        routing = replace(routing, hash_table=loader.ops.pack_routing_table(name, table, count))
    else:
        routing = replace(routing, bias=loader.vector(f"{prefix}.gate.bias", count))
    limit = config.swiglu_limit or math.inf
    shared = loader.mlp(f"{prefix}.shared_experts", inner, limit=limit)
    return loader.moe(prefix, routing, count, inner, shared, limit)
