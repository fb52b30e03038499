"""Latent attention, in which all heads share each cached entry as both key and value.

Each row lists its own keys: first the sliding window, and then the cache entries. The list is
divided into segments, which are merged in order as attention.py describes. So a row's bits depend
neither on the batch nor on the number of splits.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.attention import (
    INITIAL_MAX,
    LOG2_E,
    SEGMENT_KEYS,
    merge_segment,
    normalize_output,
    start_softmax,
)
from lockstep.model.kernels.gpu.triton.gemm import dot
from lockstep.model.kernels.gpu.triton.kv_cache import load_cached
from lockstep.model.kernels.gpu.triton.mla_cache import entry_pointers, recent_row_pointers

TILE_HEADS = tl.constexpr(16)


@triton.jit
def _load_keys(
    recent: tl.tensor,
    in_window: tl.tensor,
    paged: tl.tensor,
    is_entry: tl.tensor,
    d: tl.tensor,
    END: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Load the columns `d` below END of each key, from the window or from the cache."""
    if paged is None:
        keys = tl.load(recent[:, None] + d, in_window[:, None] & (d < END), 0.0)
    else:
        keys = load_cached(paged[:, None] + d, is_entry[:, None] & (d < END), dtype)
        if recent is not None:
            keys = tl.load(recent[:, None] + d, in_window[:, None] & (d < END), keys)
    return keys


@triton.jit(do_not_specialize=["num_splits", "num_segments"])
def mla_attend(
    out: tl.tensor,
    partials: tl.tensor,
    last_keys: tl.tensor,
    q: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    block_table_offsets: tl.tensor,
    block_tables: tl.tensor,
    entries: tl.tensor,
    selected: tl.tensor,
    step_rows: tl.tensor,
    rings: tl.tensor,
    sequence_ids: tl.tensor,
    sequences: tl.tensor,
    initial_states: tl.tensor,
    scale: float,
    num_splits: int,
    num_segments: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    REST_PADDED: tl.constexpr,
    WINDOW_SIZE: tl.constexpr,
    MAX_ENTRIES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Run attention for a tile of one row's heads. See `MLAKernels.attend`.

    Grid: (rows, KV heads * tiles of each one's heads, splits). The first VALUE_DIM numbers of an
    entry are its value, and the last QUERY_DIM its key. `last_keys` receives the index of each
    row's last key, which `merge_segments` needs.
    """
    row = tl.program_id(0).to(tl.int64)
    dtype: tl.constexpr = q.dtype.element_ty
    group: tl.constexpr = HEADS // KV_HEADS
    tiles: tl.constexpr = (group + TILE_HEADS - 1) // TILE_HEADS
    kv_head = tl.program_id(1) // tiles
    member = tl.program_id(1) % tiles * TILE_HEADS + tl.arange(0, TILE_HEADS)
    q_index, head_mask = row * HEADS + kv_head * group + member, member < group
    position = tl.load(positions + row)
    window_keys, num_entries = tl.minimum(position + 1, WINDOW_SIZE), (position + 1) // RATIO
    length = window_keys + tl.minimum(num_entries, MAX_ENTRIES)
    tl.store(last_keys + row, length - 1)
    d, d_rest = tl.arange(0, VALUE_PADDED)[None, :], VALUE_DIM + tl.arange(0, REST_PADDED)[None, :]
    queries = q + q_index[:, None] * QUERY_DIM + QUERY_DIM - DIM
    if QUERY_DIM == DIM:
        query = tl.load(queries + d, head_mask[:, None] & (d < VALUE_DIM), 0.0)
    if DIM > VALUE_DIM:
        query_rest = tl.load(queries + d_rest, head_mask[:, None] & (d_rest < DIM), 0.0)

    running_max, running_sum = start_softmax(sinks, q_index % HEADS)
    acc = tl.zeros((TILE_HEADS, VALUE_PADDED), tl.float32)
    for start in range(tl.program_id(2) * SEGMENT_KEYS, length, num_splits * SEGMENT_KEYS):
        segment_max = tl.full((TILE_HEADS,), INITIAL_MAX, tl.float32)
        segment_sum = tl.zeros_like(running_sum)
        segment_acc = tl.zeros_like(acc)
        for first in range(start, tl.minimum(start + SEGMENT_KEYS, length), TILE_KEYS):
            index = first + tl.arange(0, TILE_KEYS)
            in_window, is_entry = index < window_keys, (index >= window_keys) & (index < length)
            recent, paged = None, None
            if rings is not None:
                key_positions = position + 1 - window_keys + tl.minimum(index, window_keys - 1)
                recent = kv_head * DIM + recent_row_pointers(
                    step_rows,
                    rings,
                    row,
                    key_positions,
                    sequence_ids,
                    sequences,
                    initial_states,
                    WINDOW_SIZE,
                    KV_HEADS * DIM,
                    KV_HEADS * DIM,
                )
            if entries is not None:
                entry = num_entries - length + index
                if selected is not None:
                    entry = tl.load(selected + row * MAX_ENTRIES + index - window_keys, is_entry, 0)
                block_table = block_tables + tl.load(block_table_offsets + row)
                paged = entry_pointers(
                    entries, block_table, entry, is_entry, DIM, BLOCK_SIZE, RATIO
                )
            keys = _load_keys(recent, in_window, paged, is_entry, d, VALUE_DIM, dtype)
            scores = tl.zeros((TILE_HEADS, TILE_KEYS), tl.float32)
            if QUERY_DIM == DIM:
                scores = dot(query, tl.trans(keys), scores, INTERPRETED)
            if DIM > VALUE_DIM:
                keys_rest = _load_keys(recent, in_window, paged, is_entry, d_rest, DIM, dtype)
                scores = dot(query_rest, tl.trans(keys_rest), scores, INTERPRETED)
            scores = tl.where((index < length)[None, :], scores * (scale * LOG2_E), float("-inf"))
            new_max = tl.maximum(segment_max, tl.max(scores, 1))
            rescale, weights = tl.exp2(segment_max - new_max), tl.exp2(scores - new_max[:, None])
            segment_max, segment_sum = new_max, segment_sum * rescale + tl.sum(weights, 1)
            segment_acc = dot(
                weights.to(keys.dtype), keys, segment_acc * rescale[:, None], INTERPRETED
            )
        if num_splits > 1:
            partial = partials + (q_index * num_segments + start // SEGMENT_KEYS) * (
                VALUE_PADDED + 4
            )
            tl.store(partial[:, None] + d, segment_acc, head_mask[:, None])
            tl.store(partial + VALUE_PADDED, segment_max, head_mask)
            tl.store(partial + VALUE_PADDED + 1, segment_sum, head_mask)
        else:
            running_max, running_sum, acc = merge_segment(
                running_max, running_sum, acc, segment_max, segment_sum, segment_acc
            )
    if num_splits == 1:
        out_pointers = out + q_index[:, None] * VALUE_DIM + d
        tl.store(
            out_pointers, normalize_output(running_sum, acc), head_mask[:, None] & (d < VALUE_DIM)
        )
