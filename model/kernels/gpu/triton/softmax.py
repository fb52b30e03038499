"""Attention's online softmax. Each segment of keys has its own, and those are merged in order."""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.twice import disguised

# The initial maximum is finite, so a query that sees none of a tile gets weights of 0, not NaN.
INITIAL_MAX = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)
# A query's partial result is its accumulator, and then its maximum and its sum in this many values.
PARTIAL_EXTRA = tl.constexpr(4)


@triton.jit
def weigh(
    largest: tl.tensor, total: tl.tensor, scores: tl.tensor, again: tl.tensor, zero: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the maximum and the sum after a tile, its weights, and the factor for those before.

    With an `unknown_zero`, the sum has exponentials of its own, from the same scores `again`.
    """
    new_max = tl.maximum(largest, tl.max(scores, 1))
    rescale, weights = tl.exp2(largest - new_max), tl.exp2(scores - new_max[:, None])
    if zero is None:
        total = total * rescale + tl.sum(weights, 1)
    else:
        own = disguised(new_max, zero)
        total = total * tl.exp2(largest - own) + tl.sum(tl.exp2(again - own[:, None]), 1)
    return new_max, total, weights, rescale


@triton.jit
def has_wrong_maximum(largest: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The largest score has a weight of 1."""
    return (largest > INITIAL_MAX) & (total < 0.5)


@triton.jit
def merge_segment(
    running_max: tl.tensor,
    running_sum: tl.tensor,
    acc: tl.tensor,
    segment_max: tl.tensor,
    segment_sum: tl.tensor,
    segment_acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merge a segment into the running softmax. One that the query cannot see changes no bit."""
    new_max = tl.maximum(running_max, segment_max)
    old_scale, segment_scale = tl.exp2(running_max - new_max), tl.exp2(segment_max - new_max)
    return (
        new_max,
        running_sum * old_scale + segment_sum * segment_scale,
        acc * old_scale[:, None] + segment_acc * segment_scale[:, None],
    )


@triton.jit
def start_softmax(sinks: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the running maximum and sum before any key. They hold the heads' sinks, if any."""
    if sinks is not None:
        running_max = tl.load(sinks + head) * LOG2_E
        running_sum = tl.full(head.shape, 1, tl.float32)
    else:
        running_max = tl.full(head.shape, INITIAL_MAX, tl.float32)
        running_sum = tl.zeros(head.shape, tl.float32)
    return running_max, running_sum


@triton.jit
def normalize_output(running_sum: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Divide by the softmax's denominator. A masked row has none, and gets zeros."""
    return acc * (1.0 / tl.where(running_sum == 0, 1.0, running_sum))[:, None]


@triton.jit
def store_partials(
    places: tl.tensor, mask: tl.tensor, largest: tl.tensor, total: tl.tensor, acc: tl.tensor
) -> None:
    """Store each query's result for one segment."""
    tl.store(places[:, None] + tl.arange(0, acc.shape[1])[None, :], acc, mask[:, None])
    tl.store(places + acc.shape[1], largest, mask)
    tl.store(places + acc.shape[1] + 1, total, mask)


@triton.jit
def merge_partials(
    places: tl.tensor,
    mask: tl.tensor,
    stride: tl.tensor,
    num_segments: tl.tensor,
    sinks: tl.tensor,
    head: tl.tensor,
    DIM_PADDED: tl.constexpr,
) -> tl.tensor:
    """Return the outputs of queries whose results for each segment lie `stride` values apart."""
    d = tl.arange(0, DIM_PADDED)[None, :]
    running_max, running_sum = start_softmax(sinks, head)
    acc = tl.zeros((places.shape[0], DIM_PADDED), tl.float32)
    for segment in tl.range(num_segments, loop_unroll_factor=8):
        own = places + segment * stride
        running_max, running_sum, acc = merge_segment(
            running_max,
            running_sum,
            acc,
            tl.load(own + DIM_PADDED, mask, 0.0, cache_modifier=".cg"),
            tl.load(own + DIM_PADDED + 1, mask, 0.0, cache_modifier=".cg"),
            tl.load(own[:, None] + d, mask[:, None], 0.0, cache_modifier=".cg"),
        )
    return normalize_output(running_sum, acc)
