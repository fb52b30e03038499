"""Latent attention, in which all heads share each cached entry as both key and value.

Each row lists its own keys: first the sliding window, and then the cache entries. The list is
divided into segments, which are merged in order, by one program or after work_list.py has shared
them out. So a row's bits do not depend on the batch.

Hopper has no shared memory left for the sums of attention_checks.py. But where an entry is both key
and value, a query times its result must equal its scores times their weights, which checks both
products. That misses a score which comes out so low that it gets no weight. The rest of a key is
scored twice, and a window with separate keys and values is computed twice.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.alarm import glitch_bits, raise_alarm, strike
from lockstep.model.kernels.gpu.triton.attention_checks import settle_doubts
from lockstep.model.kernels.gpu.triton.dot import dot
from lockstep.model.kernels.gpu.triton.kv_cache import (
    last_checked,
    load_cached,
    read_terms,
    salt,
)
from lockstep.model.kernels.gpu.triton.mla_cache import entry_indexes, recent_row_pointers
from lockstep.model.kernels.gpu.triton.products import is_rounding
from lockstep.model.kernels.gpu.triton.softmax import (
    INITIAL_MAX,
    LOG2_E,
    PARTIAL_EXTRA,
    has_wrong_maximum,
    merge_partials,
    merge_segment,
    normalize_output,
    start_softmax,
    store_partials,
    weigh,
)
from lockstep.model.kernels.gpu.triton.twice import disguised, unknown_zero
from lockstep.model.kernels.gpu.triton.work_list import LISTED_UNITS, find_work, make_work_list

MERGED_HEADS = tl.constexpr(2)
SUM_FACTOR = tl.constexpr(4.0)  # With it, one sum also checks the softmax's denominator.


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


@triton.jit
def _count_keys(
    position: tl.tensor,
    WINDOW_SIZE: tl.constexpr,
    MAX_ENTRIES: tl.constexpr,
    POOL_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
) -> tl.tensor:
    entries = (position + 1) // RATIO
    in_pools = tl.minimum(entries // POOL_SIZE, MAX_ENTRIES) * POOL_SIZE
    return tl.minimum(position + 1, WINDOW_SIZE) + in_pools + entries % POOL_SIZE


@triton.jit
def _listed_entries(
    pools: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    num_entries: tl.tensor,
    MAX_POOLS: tl.constexpr,
    POOL_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return a row's `index`-th entries: those of its listed pools, and then of its open one."""
    if POOL_SIZE == 1:
        entry = tl.load(pools + index, mask, 0)
    else:
        nth, num_pools = index // POOL_SIZE, num_entries // POOL_SIZE
        pool = tl.load(pools + nth, mask & (nth < tl.minimum(num_pools, MAX_POOLS)), num_pools)
        entry = pool * POOL_SIZE + index % POOL_SIZE
    return entry


@triton.jit
def _doubts(
    query: tl.tensor,
    factor: tl.tensor,
    weighted: tl.tensor,
    largest: tl.tensor,
    total: tl.tensor,
    acc: tl.tensor,
) -> tl.tensor:
    terms = query.to(tl.float32) * acc
    error = tl.sum(terms, 1) * factor + SUM_FACTOR * total - weighted
    size = tl.sqrt(tl.sum(terms * terms, 1)) * factor + SUM_FACTOR * total + tl.abs(weighted)
    return ~is_rounding(error, size, query.shape[1]) | has_wrong_maximum(largest, total)


@triton.jit(do_not_specialize=["num_rows", "num_slots"])
def mla_attend(
    out: tl.tensor,
    partials: tl.tensor,
    split_rows: tl.tensor,
    q: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    block_table_offsets: tl.tensor,
    block_tables: tl.tensor,
    entries: tl.tensor,
    sums: tl.tensor,
    alarms: tl.tensor,
    words: tl.tensor,
    selected: tl.tensor,
    step_rows: tl.tensor,
    rings: tl.tensor,
    sequence_ids: tl.tensor,
    sequences: tl.tensor,
    initial_states: tl.tensor,
    scale: float,
    num_rows: int,
    num_slots: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    REST_PADDED: tl.constexpr,
    WINDOW_SIZE: tl.constexpr,
    MAX_ENTRIES: tl.constexpr,
    POOL_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    SEGMENT_KEYS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Run attention for a tile of one row's heads. See `MLAKernels.attend`.

    Grid: ((rows + workers) * KV heads * tiles of each one's heads,). A row's programs are
    neighbours, so that they read its keys at the same time. The first VALUE_DIM numbers of an entry
    are its value, and the last QUERY_DIM its key. `split_rows` receives each row's first slot in
    `partials` and its number of segments, which is 0 unless `merge_segments` must finish the row.
    """
    dtype: tl.constexpr = q.dtype.element_ty
    CHECKS: tl.constexpr = words is not None and entries is not None
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    program, head_tile = (
        tl.program_id(0) // (KV_HEADS * TILES),
        tl.program_id(0) % (KV_HEADS * TILES),
    )
    kv_head, member = head_tile // TILES, head_tile % TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)
    head, head_mask = kv_head * GROUP + member, member < GROUP
    listed, factor = tl.arange(0, LISTED_UNITS), scale * LOG2_E
    num_workers = tl.num_programs(0) // (KV_HEADS * TILES) - num_rows
    all_positions = tl.load(positions + listed, listed < num_rows, -1)
    all_keys = _count_keys(all_positions, WINDOW_SIZE, MAX_ENTRIES, POOL_SIZE, RATIO)
    job_ends, slot_ends, end = make_work_list(
        tl.cdiv(all_keys, SEGMENT_KEYS), 1, program, num_rows, num_workers, num_slots
    )
    d, d_rest = tl.arange(0, VALUE_PADDED)[None, :], VALUE_DIM + tl.arange(0, REST_PADDED)[None, :]
    zero = None if words is None else unknown_zero(words)
    for work in range(program, end, num_workers):
        unit, nth_segment, first_slot = find_work(work, job_ends, slot_ends, num_rows)
        row, is_job = unit.to(tl.int64), work >= num_rows
        position = tl.load(positions + row)
        window_keys, num_entries = tl.minimum(position + 1, WINDOW_SIZE), (position + 1) // RATIO
        length = _count_keys(position, WINDOW_SIZE, MAX_ENTRIES, POOL_SIZE, RATIO)
        if (nth_segment == 0) & (head_tile == 0):
            tl.store(split_rows + 2 * row, first_slot)
            tl.store(split_rows + 2 * row + 1, tl.where(is_job, tl.cdiv(length, SEGMENT_KEYS), 0))
        queries = q + (row * HEADS + head[:, None]) * QUERY_DIM + QUERY_DIM - DIM
        if QUERY_DIM == DIM:
            query = tl.load(queries + d, head_mask[:, None] & (d < VALUE_DIM), 0.0)
        if DIM > VALUE_DIM:
            query_rest = tl.load(queries + d_rest, head_mask[:, None] & (d_rest < DIM), 0.0)

        running_max, running_sum = start_softmax(sinks, head % HEADS)
        acc = tl.zeros((TILE_HEADS, VALUE_PADDED), tl.float32)
        first_key = nth_segment * SEGMENT_KEYS
        errors, first_checked = tl.zeros((TILE_KEYS,), tl.int32), 0
        if CHECKS and selected is None:  # Rows that select entries each check all of their own.
            checked = (last_checked(row, positions, block_table_offsets) + 1) // RATIO
            first_checked = length - num_entries + checked
        for start in range(first_key, tl.where(is_job, first_key + 1, length), SEGMENT_KEYS):
            segment_max, segment_sum = tl.zeros_like(running_max), tl.zeros_like(running_sum)
            segment_acc, digests = tl.zeros_like(acc), tl.zeros((TILE_HEADS,), tl.int64)
            turn = tl.zeros((), tl.int32)
            while turn < 2:
                segment_max = tl.full((TILE_HEADS,), INITIAL_MAX, tl.float32)
                segment_sum = tl.zeros_like(running_sum)
                segment_acc, weighted = tl.zeros_like(acc), tl.zeros_like(running_sum)
                for first in range(start, tl.minimum(start + SEGMENT_KEYS, length), TILE_KEYS):
                    index = first + tl.arange(0, TILE_KEYS)
                    in_window = index < window_keys
                    is_entry = ~in_window & (index < length)
                    recent, paged = None, None
                    if rings is not None:
                        back = window_keys - 1 - tl.minimum(index, window_keys - 1)
                        recent = kv_head * DIM + recent_row_pointers(
                            step_rows, rings, row, position - back, sequence_ids, sequences,
                            initial_states, WINDOW_SIZE, KV_HEADS * DIM, KV_HEADS * DIM,
                        )  # fmt: skip
                    if entries is not None:
                        entry = num_entries - length + index
                        if selected is not None:
                            entry = _listed_entries(
                                selected + row * MAX_ENTRIES, index - window_keys, is_entry,
                                num_entries, MAX_ENTRIES, POOL_SIZE,
                            )  # fmt: skip
                        block_table = block_tables + tl.load(block_table_offsets + row)
                        at = entry_indexes(block_table, entry, is_entry, BLOCK_SIZE, RATIO)
                        paged = entries + at * DIM
                    keys = _load_keys(recent, in_window, paged, is_entry, d, VALUE_DIM, dtype)
                    zeros = tl.zeros((TILE_HEADS, TILE_KEYS), tl.float32)
                    latent = zeros
                    if QUERY_DIM == DIM:
                        latent = dot(query, tl.trans(keys), zeros, INTERPRETED) * factor
                    scores, again = latent, latent
                    if DIM > VALUE_DIM:
                        rest = _load_keys(recent, in_window, paged, is_entry, d_rest, DIM, dtype)
                        scores += dot(query_rest, tl.trans(rest), zeros, INTERPRETED) * factor
                        if words is not None and QUERY_DIM == DIM:
                            own = disguised(zeros, zero)
                            again += dot(query_rest, tl.trans(rest), own, INTERPRETED) * factor
                        else:
                            again = scores
                    # This branch also hides from Triton that one product feeds the next, and so do
                    # the sums from zero. Both warp groups would otherwise compute all scores.
                    if first + TILE_KEYS > length:
                        scores = tl.where((index < length)[None, :], scores, float("-inf"))
                        again = tl.where((index < length)[None, :], again, float("-inf"))
                    segment_max, segment_sum, weights, rescale = weigh(
                        segment_max, segment_sum, scores, again, zero
                    )
                    rounded = weights.to(dtype)
                    if words is not None:
                        terms = rounded.to(tl.float32) * latent + SUM_FACTOR * weights
                        weighted = weighted * rescale + tl.sum(terms, 1)
                    segment_acc = dot(rounded, keys, segment_acc * rescale[:, None], INTERPRETED)
                    if CHECKS:
                        # A row's programs take turns.
                        is_own = first // TILE_KEYS % (KV_HEADS * TILES) == head_tile
                        if is_own & (first + TILE_KEYS > first_checked):
                            found = tl.sum(read_terms(paged, DIM, 0), 1)
                            expected = tl.load(sums + at, is_entry, 0) - salt(entry)
                            errors |= tl.where(is_entry, found - expected, 0)
                if words is None:
                    turn += 2
                else:
                    rows = tl.where(head_mask, row, -1)
                    segment_acc = strike(
                        segment_acc, words, tl.where(turn == 0, glitch_bits(words), 0),
                        2 * head[:, None] + 1, rows[:, None], d,
                    )  # fmt: skip
                    doubts = head_mask
                    if QUERY_DIM == DIM:
                        doubts &= _doubts(
                            query, factor, weighted, segment_max, segment_sum, segment_acc
                        )
                    turn, digests = settle_doubts(
                        turn, doubts, digests, segment_max, segment_sum, segment_acc, alarms, words,
                        rows, QUERY_DIM == DIM,
                    )  # fmt: skip
            if is_job:
                slot = (first_slot + nth_segment).to(tl.int64)
                places = partials + (slot * HEADS + head) * (VALUE_PADDED + PARTIAL_EXTRA)
                store_partials(places, head_mask, segment_max, segment_sum, segment_acc)
            else:
                running_max, running_sum, acc = merge_segment(
                    running_max, running_sum, acc, segment_max, segment_sum, segment_acc
                )
        if CHECKS:
            raise_alarm(alarms, words, row, tl.max((errors != 0).to(tl.int32), 0) > 0)
        if not is_job:
            outputs = out + (row * HEADS + head[:, None]) * VALUE_DIM + d
            result = normalize_output(running_sum, acc)
            tl.store(outputs, result, head_mask[:, None] & (d < VALUE_DIM))


@triton.jit
def merge_segments(
    out: tl.tensor,
    partials: tl.tensor,
    split_rows: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
) -> None:
    """Finish the rows that were split. Their partial results are too large for one program.

    Grid: (listed rows, tiles of heads).
    """
    PARTIAL: tl.constexpr = VALUE_PADDED + PARTIAL_EXTRA
    row = tl.program_id(0).to(tl.int64)
    num_segments = tl.load(split_rows + 2 * row + 1)
    if num_segments > 0:
        head = tl.program_id(1) * MERGED_HEADS + tl.arange(0, MERGED_HEADS)
        places = partials + (tl.load(split_rows + 2 * row).to(tl.int64) * HEADS + head) * PARTIAL
        merged = merge_partials(
            places, head < HEADS, HEADS * PARTIAL, num_segments, sinks, head % HEADS, VALUE_PADDED
        )
        d = tl.arange(0, VALUE_PADDED)[None, :]
        outputs = out + (row * HEADS + head[:, None]) * VALUE_DIM + d
        tl.store(outputs, merged, (head < HEADS)[:, None] & (d < VALUE_DIM))
