"""Grouped-query attention over the paged KV cache, which is [blocks, KV heads, block size, dim].

One kernel serves prefill and decode, so a row gets the same bits in both. Keys are divided into
segments at fixed positions. Each segment has an online softmax of its own, and segments are merged
in order. For a large batch one program does all of that. A small batch could not fill the GPU that
way, so its segments are split between programs and merged by a second kernel, as in flash decoding.
The arithmetic is the same either way.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.gemm import dot
from lockstep.model.kernels.gpu.triton.kv_cache import load_cached, store_cached
from lockstep.model.kernels.reference import ops

TILE_HEADS = tl.constexpr(16)
TILE_QUERIES = tl.constexpr(64)
SEGMENT_KEYS = tl.constexpr(256)
MAX_CACHED_VALUE = tl.constexpr(ops.MAX_CACHED_VALUE)
# The initial maximum is finite, so a query that sees none of a tile gets weights of 0, not NaN.
INITIAL_MAX = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def store_kv(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    rotary: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    eps: float,
    key_scale: float,
    value_scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
) -> None:
    """Normalise and rotate queries and keys. Write queries to `q`, and the rest to the cache.

    Grid: (rows, tiles of heads), over the query, key and value heads end to end.
    """
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if position < 0:
        return
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    d = tl.arange(0, DIM_PADDED)[None, :]
    mask = (head < HEADS + 2 * KV_HEADS) & (d < HEAD_DIM)
    is_rotated = d < ROTARY_DIM
    partner = tl.where(
        d < ROTARY_DIM // 2, d + ROTARY_DIM // 2, tl.where(is_rotated, d - ROTARY_DIM // 2, d)
    )
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    raw = tl.load(source + d, mask, 0.0)
    x, x_partner = raw, tl.load(source + partner, mask, 0.0)
    if q_norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
        is_query = head < HEADS
        norm_weight = tl.where(
            is_query, tl.load(q_norm + d, d < HEAD_DIM), tl.load(k_norm + d, d < HEAD_DIM)
        )
        partner_weight = tl.where(
            is_query,
            tl.load(q_norm + partner, d < HEAD_DIM),
            tl.load(k_norm + partner, d < HEAD_DIM),
        )
        x, x_partner = x * factor * norm_weight, x_partner * factor * partner_weight
    if ROTARY_DIM:
        cos_sin = rotary + position.to(tl.int64) * ROTARY_DIM + d % (ROTARY_DIM // 2)
        cos = tl.load(cos_sin, is_rotated, 1.0)
        sin = tl.load(cos_sin + ROTARY_DIM // 2, is_rotated, 0.0)
        x = x * cos + x_partner * tl.where(d < ROTARY_DIM // 2, -sin, sin)

    tl.store(q + (row * HEADS + head) * HEAD_DIM + d, x, mask & (head < HEADS))
    slot = tl.load(slot_mapping + row).to(tl.int64)
    cache_offsets = (
        (slot // BLOCK_SIZE * KV_HEADS + (head - HEADS + KV_HEADS * HEADS) % KV_HEADS) * BLOCK_SIZE
        + slot % BLOCK_SIZE
    ) * HEAD_DIM + d
    is_key = mask & (head >= HEADS) & (head < HEADS + KV_HEADS)
    value_of_key = tl.load(source + KV_HEADS * HEAD_DIM + d, is_key, 0.0)
    key = tl.where(tl.abs(value_of_key) < MAX_CACHED_VALUE, x, float("nan"))
    store_cached(keys + cache_offsets, tl.div_rn(key, key_scale), is_key)
    value = tl.where(tl.abs(raw) < MAX_CACHED_VALUE, tl.div_rn(raw, value_scale), 0.0)
    store_cached(values + cache_offsets, value, mask & (head >= HEADS + KV_HEADS))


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
def first_segment(last_pos: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Return the first segment that holds a key in the window of this position."""
    return tl.maximum(last_pos - WINDOW + 1, 0) // SEGMENT_KEYS if WINDOW else 0


@triton.jit
def normalize_output(running_sum: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Divide by the softmax's denominator. A masked row has none, and gets zeros."""
    return acc * (1.0 / tl.where(running_sum == 0, 1.0, running_sum))[:, None]


@triton.jit(do_not_specialize=["num_splits", "num_segments"])
def attend(
    out: tl.tensor,
    partials: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    last_visible: tl.tensor,
    block_table_offsets: tl.tensor,
    block_tables: tl.tensor,
    query_tiles: tl.tensor,
    scale: float,
    value_scale: float,
    num_splits: int,
    num_segments: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Run attention for some queries of one KV head. `scale` includes the factor log2(e).

    Grid: (query tiles, KV heads, programs for a query tile's queries * splits). With several
    splits, each segment's accumulator, maximum and sum go unmerged to `partials`, whose shape is
    [rows, heads, segments, DIM_PADDED + 4].
    """
    first_row = tl.load(query_tiles + 2 * tl.program_id(0))
    num_rows = tl.load(query_tiles + 2 * tl.program_id(0) + 1)
    kv_head, first_query = tl.program_id(1), tl.program_id(2) // num_splits * TILE_QUERIES
    queries_per_kv: tl.constexpr = HEADS // KV_HEADS
    if first_query >= num_rows * queries_per_kv:
        return
    queries = first_query + tl.arange(0, TILE_QUERIES)
    query_mask = queries < num_rows * queries_per_kv
    row = first_row + queries // queries_per_kv
    q_index = row.to(tl.int64) * HEADS + kv_head * queries_per_kv + queries % queries_per_kv
    last_pos = tl.load(last_visible + row, query_mask, -1)
    length = tl.max(last_pos, 0) + 1
    d = tl.arange(0, DIM_PADDED)
    query = tl.load(
        q + q_index[:, None] * HEAD_DIM + d[None, :],
        (last_pos >= 0)[:, None] & (d < HEAD_DIM)[None, :],
        0.0,
    )
    block_table = block_tables + tl.load(block_table_offsets + first_row)

    running_max, running_sum = start_softmax(sinks, q_index % HEADS)
    acc = tl.zeros((TILE_QUERIES, DIM_PADDED), tl.float32)
    own_segment = tl.program_id(2) % num_splits
    own_segment += first_segment(tl.min(tl.where(last_pos < 0, length, last_pos), 0), WINDOW)
    for start in range(own_segment * SEGMENT_KEYS, length, num_splits * SEGMENT_KEYS):
        segment_max = tl.full((TILE_QUERIES,), INITIAL_MAX, tl.float32)
        segment_sum = tl.zeros_like(running_sum)
        segment_acc = tl.zeros_like(acc)
        for first in range(start, tl.minimum(start + SEGMENT_KEYS, length), TILE_KEYS):
            key_pos = first + tl.arange(0, TILE_KEYS)
            block = tl.load(block_table + key_pos // BLOCK_SIZE, key_pos < length, 0).to(tl.int64)
            cache_offsets = (
                ((block * KV_HEADS + kv_head) * BLOCK_SIZE + key_pos % BLOCK_SIZE) * HEAD_DIM
            )[:, None] + d[None, :]
            mask = (key_pos < length)[:, None] & (d < HEAD_DIM)[None, :]
            key = tl.trans(load_cached(keys + cache_offsets, mask, query.dtype))
            scores = (
                dot(query, key, tl.zeros((TILE_QUERIES, TILE_KEYS), tl.float32), INTERPRETED)
                * scale
            )
            visible = key_pos[None, :] <= last_pos[:, None]
            if WINDOW:
                visible &= key_pos[None, :] > last_pos[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
            new_max = tl.maximum(segment_max, tl.max(scores, 1))
            rescale, weights = tl.exp2(segment_max - new_max), tl.exp2(scores - new_max[:, None])
            segment_max, segment_sum = new_max, segment_sum * rescale + tl.sum(weights, 1)
            value = load_cached(values + cache_offsets, mask, query.dtype)
            segment_acc = dot(
                weights.to(value.dtype), value, segment_acc * rescale[:, None], INTERPRETED
            )
        segment_acc *= value_scale
        if num_splits > 1:
            partial = partials + (q_index * num_segments + start // SEGMENT_KEYS) * (DIM_PADDED + 4)
            tl.store(partial[:, None] + d[None, :], segment_acc, query_mask[:, None])
            tl.store(partial + DIM_PADDED, segment_max, query_mask)
            tl.store(partial + DIM_PADDED + 1, segment_sum, query_mask)
        else:
            running_max, running_sum, acc = merge_segment(
                running_max, running_sum, acc, segment_max, segment_sum, segment_acc
            )
    if num_splits == 1:
        out_pointers = out + q_index[:, None] * HEAD_DIM + d[None, :]
        tl.store(
            out_pointers,
            normalize_output(running_sum, acc),
            query_mask[:, None] & (d < HEAD_DIM)[None, :],
        )


@triton.jit(do_not_specialize=["num_segments"])
def merge_segments(
    out: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    last_visible: tl.tensor,
    num_segments: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Merge, in order, the segments that a split attention left in `partials`.

    Grid: (rows, heads).
    """
    q_index = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1) + tl.arange(0, 1)
    d = tl.arange(0, DIM_PADDED)[None, :]
    running_max, running_sum = start_softmax(sinks, q_index % HEADS)
    acc = tl.zeros((1, DIM_PADDED), tl.float32)
    last_pos = tl.load(last_visible + tl.program_id(0))
    end = tl.cdiv(last_pos + 1, SEGMENT_KEYS)
    for segment in tl.range(first_segment(last_pos, WINDOW), end, loop_unroll_factor=8):
        partial = partials + (q_index * num_segments + segment) * (DIM_PADDED + 4)
        segment_max, segment_sum = tl.load(partial + DIM_PADDED), tl.load(partial + DIM_PADDED + 1)
        segment_acc = tl.load(partial[:, None] + d)
        running_max, running_sum, acc = merge_segment(
            running_max, running_sum, acc, segment_max, segment_sum, segment_acc
        )
    tl.store(
        out + q_index[:, None] * HEAD_DIM + d, normalize_output(running_sum, acc), d < HEAD_DIM
    )
