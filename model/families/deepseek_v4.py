"""DeepSeek-V4: compressed attention, several residual streams, and routing by token id."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from model.decoder import Decoder
from model.drafters.mtp import MTP, SummedMTP
from model.kernels.mla_types import Compressor, Connection, Turn
from model.kernels.types import Norm, Routing
from model.layers.compressed_attention import CompressedAttention, PagedWindow, Projections
from model.layers.compressed_cache import INDEXED, CacheShape, plan_cache
from model.layers.moe import MoE
from model.layers.stack import ConnectedStack, Layer
from model.loading.checkpoint import INTEGERS
from model.loading.loader import Loader, Piece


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


def build(load: Loader) -> Decoder:
    shape = cache_shape(load.config, load.ops.dtype)
    plan_cache(shape, shape.model_limit)
    layers = (_layer(load, shape, number) for number in load.layer_numbers())
    embedding = replace(load.embedding(), streams=load.config.hc_mult)
    return Decoder(embedding, _stack(load, "model", layers), load.head())


def find_mtp(load: Loader) -> Callable[[Decoder], MTP] | None:
    """Some checkpoints keep another kind of drafter under the same prefix."""
    return partial(_mtp, load, "mtp.0") if "mtp.0.e_proj.weight" in load.checkpoint else None


def _mtp(load: Loader, prefix: str, decoder: Decoder) -> MTP:
    mixer = PagedWindow(load.ops, _projections(load, f"{prefix}.attn", _turn(load, 0), [], []))
    layer = load.layer(prefix, mixer, _moe(load, f"{prefix}.ffn", hashed=False))
    return SummedMTP(
        load.ops,
        replace(decoder.embedding, streams=1),
        embedding_norm=load.norm(f"{prefix}.enorm"),
        hidden_norm=load.norm(f"{prefix}.hnorm"),
        stack=_stack(load, prefix, [(prefix, layer)]),
        head=decoder.head,
        from_embedding=load.matrix(f"{prefix}.e_proj", load.width, load.width),
        from_stream=load.matrix(f"{prefix}.h_proj", load.width, load.width),
    )


def _stack(load: Loader, prefix: str, named: Iterable[tuple[str, Layer]]) -> ConnectedStack:
    config, n, layers = load.config, load.config.hc_mult, dict(named)

    def connection(name: str, outputs: int, scales: int) -> Connection:
        projection = load.ops.floats(load.values(f"{name}_fn", outputs, n * load.width))
        vectors = load.vector(f"{name}_base", outputs), load.vector(f"{name}_scale", scales)
        return Connection(n, projection, *vectors, config.hc_sinkhorn_iters, config.hc_eps)

    names = (f"{name}.hc_{part}" for name in layers for part in ("attn", "ffn"))
    connections = [connection(name, n * (n + 2), 3) for name in names]
    connections.append(connection(f"{prefix}.hc_head", n, 1))
    norm = load.norm(f"{prefix}.norm")
    return ConnectedStack(load.ops, list(layers.values()), norm, connections=connections)


def _turn(load: Loader, ratio: int) -> Turn:
    return load.turn(load.config.head_dim, "compress" if ratio else "main")


def _layer(load: Loader, shape: CacheShape, number: int) -> tuple[str, Layer]:
    config, prefix, ratio = load.config, f"model.layers.{number}", shape.ratios[number]
    name, turn = f"{prefix}.attn", _turn(load, ratio)
    dims = {f"{name}.compressor": shape.head_dim} if ratio else {}
    down: list[Piece] = []
    up: list[Piece] = []
    compressors = []
    if ratio == INDEXED:
        dims[f"{name}.indexer.compressor"] = shape.index_dim
    for part, dim in dims.items():
        width = dim * (2 if ratio == INDEXED else 1)
        down += load.pieces(f"{part}.wkv", [width]) + load.pieces(f"{part}.wgate", [width])
        bias = load.ops.floats(load.values(f"{part}.ape", ratio, width))
        compressors.append(Compressor(bias, load.norm(f"{part}.norm", dim), turn))
    if ratio == INDEXED:
        heads, rank = config.index_n_heads, config.q_lora_rank
        down += load.pieces(f"{name}.indexer.weights_proj", [heads])
        up += load.pieces(f"{name}.indexer.wq_b", [heads * shape.index_dim], inputs=rank)
    weights = _projections(load, name, turn, down, up)
    mixer = CompressedAttention(load.ops, weights, shape, number, compressors, config.index_topk)
    moe = _moe(load, f"{prefix}.ffn", config.mlp_layer_types[number] == "hash_moe")
    return prefix, load.layer(prefix, mixer, moe)


def _projections(
    load: Loader, prefix: str, turn: Turn, down: list[Piece], up: list[Piece]
) -> Projections:
    config = load.config
    rank, heads, dim = config.q_lora_rank, config.num_attention_heads, config.head_dim
    groups, each = config.o_groups, config.o_lora_rank
    own = load.pieces(f"{prefix}.wq_a", [rank]) + load.pieces(f"{prefix}.wkv", [dim])
    grouped = load.weight(f"{prefix}.wo_a", groups * each, heads * dim // groups)
    return Projections(
        down=load.joined(own + down),
        up=load.joined(load.pieces(f"{prefix}.wq_b", [heads * dim], inputs=rank) + up),
        latent_norm=load.norm(f"{prefix}.q_norm", rank),
        query_norm=Norm(load.ops.floats(torch.ones(dim)), config.rms_norm_eps),
        entry_norm=load.norm(f"{prefix}.kv_norm", dim),
        turn=turn,
        sinks=load.vector(f"{prefix}.attn_sink", heads),
        grouped=load.ops.pack_diagonal(grouped.split([each] * groups)),
        out=load.matrix(f"{prefix}.wo_b", load.width, groups * each),
    )


def _moe(load: Loader, prefix: str, hashed: bool) -> MoE:
    config = load.config
    count, inner, top_k = (
        config.n_routed_experts,
        config.moe_intermediate_size,
        config.num_experts_per_tok,
    )
    routing = Routing(top_k, scale=config.routed_scaling_factor, rooted=True)
    if hashed:
        name = f"{prefix}.gate.tid2eid"
        table = load.checkpoint.read(name, (config.vocab_size, top_k), kinds=INTEGERS)
        routing = replace(routing, table=load.ops.choices(name, table, count))
    else:
        routing = replace(routing, bias=load.vector(f"{prefix}.gate.bias", count))
    limit = config.swiglu_limit or math.inf
    shared = load.mlp(f"{prefix}.shared_experts", inner, limit=limit)
    return load.moe(prefix, routing, count, inner, shared, limit)
