"""DeepSeek-V4's cache: a plan of each of its buffers, and the pools allocated from that plan.

A sequence's sliding window and its compressors' states are overwritten as it grows, so they are
handled as recurrent state, with snapshots. Its compressed entries and the indexer's entries are
only ever appended, so they are kept in KV blocks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.model.errors import ModelError
from lockstep.model.kernels.mla_types import PagedEntries
from lockstep.model.layers.base import Pools

WINDOW = 128  # Tokens in the sliding window.
RATIOS = (0, 4, 128)  # Tokens for each compressed entry. A layer with 0 has only the window.
INDEXED_RATIO = 4  # At this ratio the groups of tokens overlap, and an indexer selects the entries.
MAX_BYTES = 2**63 - 1


class CacheError(ModelError):
    """The cache cannot be planned or allocated. It names the layer and buffer, where known."""

    def __init__(self, problem: str, layer: int | None = None, buffer: str | None = None) -> None:
        self.layer, self.buffer = layer, buffer
        place = "" if layer is None else f", layer {layer}" + (f", {buffer}" if buffer else "")
        super().__init__(f"DeepSeek-V4's cache{place}: {problem}.")


class EmptyContext(CacheError):
    """The context has no tokens."""


class ContextTooLong(CacheError):
    """The context is longer than the model allows."""


class WrongWindow(CacheError):
    """The sliding window is not the size that the kernels implement."""


class WrongRatioCount(CacheError):
    """There is not exactly one compression ratio for each layer."""


class WrongRatio(CacheError):
    """A compression ratio is not one that the kernels implement."""


class TooLarge(CacheError):
    """A size in bytes overflows a 64-bit integer."""


class AllocationFailed(CacheError):
    """The device has no room for a buffer."""


def check_ratios(ratios: Sequence[int], num_layers: int) -> None:
    if len(ratios) != num_layers:
        raise WrongRatioCount(f"{len(ratios)} ratios are given for {num_layers} layers")
    for layer, ratio in enumerate(ratios):
        if ratio not in RATIOS:
            raise WrongRatio(f"the compression ratio is {ratio}, not 0, 4 or 128", layer)


@dataclass(frozen=True)
class CacheShape:
    """The sizes from which the cache is planned."""

    layers: int
    ratios: tuple[int, ...]
    head_dim: int
    index_dim: int  # The size of an indexer's head.
    model_limit: int  # The model's longest context.
    window: int = WINDOW
    dtype: torch.dtype = torch.bfloat16
    # Of the compressed KV, if it differs. The windows and the indexer's KV always have `dtype`.
    compressed_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if self.window != WINDOW:
            raise WrongWindow(f"sliding_window is {self.window}, but must be {WINDOW}")
        check_ratios(self.ratios, self.layers)


class BufferPlan(NamedTuple):
    """One buffer of one layer, for one sequence."""

    layer: int
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    initial: float | None = None  # The value that it is filled with. None leaves it unwritten.

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def plan_layer(shape: CacheShape, layer: int, context: int) -> dict[str, BufferPlan]:
    """Plan one layer's buffers for a sequence of `context` tokens, leaving out empty ones."""
    ratio = shape.ratios[layer]
    buffers = [BufferPlan(layer, "window KV", (min(context, WINDOW), shape.head_dim), shape.dtype)]
    compressors = []
    if ratio:
        compressed_dtype = shape.compressed_dtype or shape.dtype
        compressors.append(("compressed", "compressor", shape.head_dim, compressed_dtype))
    if ratio == INDEXED_RATIO:
        compressors.append(("indexer", "indexer", shape.index_dim, shape.dtype))
    overlap = 2 if ratio == INDEXED_RATIO else 1
    for entries, state, dim, dtype in compressors:
        ring = (1, overlap * ratio, overlap * dim)
        buffers += (
            BufferPlan(layer, f"{entries} KV", (context // ratio, dim), dtype),
            BufferPlan(layer, f"{state} values", ring, torch.float32, 0.0),
            BufferPlan(layer, f"{state} scores", ring, torch.float32, -math.inf),
        )
    return {each.name: each for each in buffers if all(each.shape)}


def plan_cache(shape: CacheShape, context: int) -> list[BufferPlan]:
    """Plan every buffer of a sequence of `context` tokens."""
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


class CompressorCache(NamedTuple):
    """One compressor's finished entries, and its ring buffers of the tokens for the next."""

    pages: PagedEntries
    rings: Tensor  # [states, tokens, values followed by scores]


class LayerCache(NamedTuple):
    """One layer's cache, for all sequences."""

    windows: Tensor  # [states, WINDOW, dim]
    compressors: list[CompressorCache]  # The attention's compressor, then the indexer's.


def allocate_layer(shape: CacheShape, layer: int, pools: Pools, device: torch.device) -> LayerCache:
    """Allocate one layer's cache.

    Only the compressors' states are initialised. Elsewhere, positions tell which rows are valid.
    """
    plan, ratio = plan_layer(shape, layer, WINDOW), shape.ratios[layer]
    entries = (pools.blocks + 1) * -(-pools.block_size // ratio) if ratio else 0

    def empty(like: BufferPlan, *sizes: int) -> Tensor:
        size = math.prod(sizes) * like.dtype.itemsize
        if size > MAX_BYTES:
            raise TooLarge("its size does not fit in 64 bits", layer, like.name)
        try:
            return torch.empty(sizes, dtype=like.dtype, device=device)
        except RuntimeError:
            raise AllocationFailed(f"{size} bytes cannot be allocated", layer, like.name) from None

    def compressor_cache(rows: Tensor, state: str) -> CompressorCache:
        values, scores = plan[f"{state} values"], plan[f"{state} scores"]
        rings = empty(values, pools.states, values.shape[1], 2 * values.shape[2])
        for half, planned in zip(rings.chunk(2, 2), (values, scores), strict=True):
            assert planned.initial is not None
            half.fill_(planned.initial)
        sums = empty(values._replace(dtype=torch.int32), len(rows))
        pages = PagedEntries(rows, ratio, pools.block_size, pools.positions, sums)
        return CompressorCache(pages, rings)

    # The windows and the compressed entries share one allocation.
    both = plan.get("compressed KV", plan["window KV"])
    sizes = [pools.states * WINDOW * shape.dtype.itemsize // both.dtype.itemsize, entries]
    windows, compressed = empty(both, sum(sizes), shape.head_dim).split(sizes)
    windows = windows.flatten().view(shape.dtype)
    caches = [compressor_cache(compressed, "compressor")] if ratio else []
    if ratio == INDEXED_RATIO:
        index_entries = empty(plan["indexer KV"], entries, shape.index_dim)
        caches.append(compressor_cache(index_entries, "indexer"))
    return LayerCache(windows.view(pools.states, WINDOW, shape.head_dim), caches)
