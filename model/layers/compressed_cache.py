"""DeepSeek-V4's cache: a pure plan of each buffer, and the pools that are allocated from it.

A sequence's window and compressor states are its recurrent state, and so its snapshot. Its
compressed and indexer rows only ever grow, and are in KV blocks.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from model.errors import ModelError
from model.kernels.mla_types import PagedEntries
from model.layers.base import Pools

WINDOW = 128
RATIOS = (0, 4, 128)
INDEXED = 4  # The ratio whose groups overlap, and whose entries an indexer chooses from.
MAX_BYTES = 2**63 - 1


class CacheError(ModelError):
    def __init__(self, problem: str, layer: int | None = None, buffer: str | None = None) -> None:
        self.layer, self.buffer = layer, buffer
        place = "" if layer is None else f", layer {layer}" + (f", {buffer}" if buffer else "")
        super().__init__(f"DeepSeek-V4's cache{place}: {problem}.")


class EmptyContext(CacheError):
    pass


class ContextTooLong(CacheError):
    pass


class WrongWindow(CacheError):
    pass


class WrongRatioCount(CacheError):
    pass


class WrongRatio(CacheError):
    pass


class TooLarge(CacheError):
    pass


class AllocationFailed(CacheError):
    pass


@dataclass(frozen=True)
class CacheShape:
    layers: int
    ratios: tuple[int, ...]
    head_dim: int
    index_dim: int
    model_limit: int
    window: int = WINDOW
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        if self.window != WINDOW:
            raise WrongWindow(f"sliding_window is {self.window}, but must be {WINDOW}")
        if len(self.ratios) != self.layers:
            raise WrongRatioCount(f"{len(self.ratios)} ratios are given for {self.layers} layers")
        for layer, ratio in enumerate(self.ratios):
            if ratio not in RATIOS:
                raise WrongRatio(f"the compression ratio is {ratio}, not 0, 4 or 128", layer)


class Planned(NamedTuple):
    layer: int
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    initial: float | None = None  # None leaves it unwritten.

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def plan_layer(shape: CacheShape, layer: int, context: int) -> dict[str, Planned]:
    ratio = shape.ratios[layer]
    found = [Planned(layer, "window KV", (min(context, WINDOW), shape.head_dim), shape.dtype)]
    streams = [
        ("compressed", "compressor", shape.head_dim),
        ("indexer", "indexer", shape.index_dim),
    ]
    spread = 2 if ratio == INDEXED else 1
    for rows, state, dim in streams[: spread * bool(ratio)]:
        ring = (1, spread * ratio, spread * dim)
        found += (
            Planned(layer, f"{rows} KV", (context // ratio, dim), shape.dtype),
            Planned(layer, f"{state} values", ring, torch.float32, 0.0),
            Planned(layer, f"{state} scores", ring, torch.float32, -math.inf),
        )
    return {each.name: each for each in found if all(each.shape)}


def plan_cache(shape: CacheShape, context: int) -> list[Planned]:
    """Every buffer of one sequence of that length."""
    if context < 1:
        raise EmptyContext("the context is empty")
    if context > shape.model_limit:
        raise ContextTooLong(f"a context of {context} is over the model's {shape.model_limit}")
    buffers, total = [], 0
    for layer in range(shape.layers):
        for each in plan_layer(shape, layer, context).values():
            if (total := total + each.bytes) > MAX_BYTES:
                raise TooLarge("its size does not fit in 64 bits", layer, each.name)
            buffers.append(each)
    return buffers


class Compressed(NamedTuple):
    pages: PagedEntries
    rings: Tensor  # [states, span, values and then scores]


class LayerCache(NamedTuple):
    windows: Tensor  # [states, WINDOW, dim]
    streams: list[Compressed]  # The compressor's, then the indexer's.


def allocate_layer(shape: CacheShape, layer: int, pools: Pools, device: torch.device) -> LayerCache:
    """Only the compressors' states are written. Positions tell which other rows are valid."""
    plan, ratio = plan_layer(shape, layer, WINDOW), shape.ratios[layer]
    entries = (pools.blocks + 1) * -(-pools.block_size // ratio) if ratio else 0

    def empty(like: Planned, *sizes: int) -> Tensor:
        size = math.prod(sizes) * like.dtype.itemsize
        if size > MAX_BYTES:
            raise TooLarge("its size does not fit in 64 bits", layer, like.name)
        try:
            return torch.empty(sizes, dtype=like.dtype, device=device)
        except RuntimeError:
            raise AllocationFailed(f"{size} bytes cannot be allocated", layer, like.name) from None

    def stream(rows: Tensor, state: str) -> Compressed:
        values, scores = plan[f"{state} values"], plan[f"{state} scores"]
        rings = empty(values, pools.states, values.shape[1], 2 * values.shape[2])
        for half, planned in zip(rings.chunk(2, 2), (values, scores), strict=True):
            assert planned.initial is not None
            half.fill_(planned.initial)
        return Compressed(PagedEntries(rows, ratio, pools.block_size, pools.positions), rings)

    both = plan.get("compressed KV", plan["window KV"])
    sizes = [pools.states * WINDOW, entries]
    windows, compressed = empty(both, sum(sizes), shape.head_dim).split(sizes)
    streams = [stream(compressed, "compressor")] if ratio else []
    if ratio == INDEXED:
        streams.append(stream(empty(plan["indexer KV"], entries, shape.index_dim), "indexer"))
    return LayerCache(windows.view(pools.states, WINDOW, shape.head_dim), streams)
