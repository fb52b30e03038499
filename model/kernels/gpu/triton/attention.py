"""Grouped-query attention over the paged KV cache, which is [blocks, KV heads, block size, dim].

One kernel serves prefill and decode, so a row gets the same bits in both. Keys are divided into
segments at fixed positions. One program may take all of a tile's segments, or several may share
them, as work_list.py decides. The arithmetic is the same either way.
"""

import triton
import triton.language as tl

from lockstep.model.kernels import types
from lockstep.model.kernels.gpu.triton import attention_checks as checks
from lockstep.model.kernels.gpu.triton.alarm import glitch_bits, raise_alarm, strike
from lockstep.model.kernels.gpu.triton.arrivals import arrives_last
from lockstep.model.kernels.gpu.triton.dot import dot
from lockstep.model.kernels.gpu.triton.kv_cache import (
    FIRST_VALUE,
    last_checked,
    load_cached,
    read_terms,
    salt,
)
from lockstep.model.kernels.gpu.triton.softmax import (
    INITIAL_MAX,
    PARTIAL_EXTRA,
    has_wrong_maximum,
    merge_partials,
    merge_segment,
    normalize_output,
    start_softmax,
    store_partials,
    weigh,
)
from lockstep.model.kernels.gpu.triton.twice import unknown_zero
from lockstep.model.kernels.gpu.triton.work_list import LISTED_UNITS, find_work, make_work_list

MERGED_QUERIES = tl.constexpr(8)
SEGMENT_KEYS = tl.constexpr(types.SEGMENT_KEYS)
NO_POSITION = tl.constexpr(2**30)


@triton.jit
def _segments_of(
    tiles: tl.tensor,
    rows: tl.tensor,
    query_tiles: tl.tensor,
    last_visible: tl.tensor,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first segment that any of each tile's rows sees, and how many they see."""
    first_rows = tl.load(query_tiles + 2 * tiles, rows > 0, 0)
    least, greatest = (
        tl.full(tiles.shape, NO_POSITION, tl.int32),
        tl.full(tiles.shape, -1, tl.int32),
    )
    for row in range(tl.max(rows, 0)):
        last_pos = tl.load(last_visible + first_rows + row, row < rows, -1)
        least = tl.where(last_pos < 0, least, tl.minimum(least, last_pos))
        greatest = tl.maximum(greatest, last_pos)
    first = tl.zeros_like(rows)
    if WINDOW:
        first = tl.maximum(tl.minimum(least, greatest) - WINDOW + 1, 0) // SEGMENT_KEYS
    return first, tl.cdiv(greatest + 1, SEGMENT_KEYS) - first


@triton.jit(do_not_specialize=["num_tiles", "num_slots"])
def attend(
    out: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,
    alarms: tl.tensor,
    words: tl.tensor,
    sinks: tl.tensor,
    last_visible: tl.tensor,
    block_table_offsets: tl.tensor,
    block_tables: tl.tensor,
    query_tiles: tl.tensor,
    scale: float,
    value_scale: float,
    num_tiles: int,
    num_slots: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Run attention for some queries of one KV head. `scale` includes the factor log2(e).

    Grid: (query tiles + workers, KV heads, programs for a tile's queries). `partials` is
    [slots, heads, DIM_PADDED + PARTIAL_EXTRA], with a slot for each segment and row of a split
    tile. Whichever worker finishes a tile's last segment merges them.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PARTIAL: tl.constexpr = DIM_PADDED + PARTIAL_EXTRA
    kv_head, first_query = tl.program_id(1), tl.program_id(2) * TILE_QUERIES
    listed, num_workers = tl.arange(0, LISTED_UNITS), tl.num_programs(0) - num_tiles
    all_rows = tl.load(query_tiles + 2 * listed + 1, listed < num_tiles, 0)
    all_segments = _segments_of(listed, all_rows, query_tiles, last_visible, WINDOW)[1]
    job_ends, slot_ends, end = make_work_list(
        all_segments, all_rows, tl.program_id(0), num_tiles, num_workers, num_slots
    )
    d = tl.arange(0, DIM_PADDED)[None, :]
    for work in range(tl.program_id(0), end, num_workers):
        tile, nth_segment, first_slot = find_work(work, job_ends, slot_ends, num_tiles)
        first_row, num_rows = tl.load(query_tiles + 2 * tile), tl.load(query_tiles + 2 * tile + 1)
        if first_query < num_rows * GROUP:
            only = tile + tl.arange(0, 1)
            firsts, counts = _segments_of(
                only, num_rows + 0 * only, query_tiles, last_visible, WINDOW
            )
            first_segment, num_segments = tl.sum(firsts, 0) + nth_segment, tl.sum(counts, 0)
            queries = first_query + tl.arange(0, TILE_QUERIES)
            query_mask = queries < num_rows * GROUP
            # A query's index among those of all heads in the tile's rows.
            index = queries // GROUP * HEADS + kv_head * GROUP + queries % GROUP
            rows = first_row + queries // GROUP
            last_pos = tl.load(last_visible + rows, query_mask, -1)
            first_checked = 0
            if words is not None:
                first_own = first_row + first_query // GROUP
                first_checked = last_checked(first_own, last_visible, block_table_offsets) + 1
                if WINDOW:
                    oldest = tl.load(last_visible + first_own) - WINDOW + 1
                    first_checked = tl.maximum(first_checked, oldest)
            length, first_value = tl.max(last_pos, 0) + 1, first_row.to(tl.int64) * HEADS * HEAD_DIM
            offsets = first_value + index[:, None] * HEAD_DIM + d
            query = tl.load(q + offsets, (last_pos >= 0)[:, None] & (d < HEAD_DIM), 0.0)
            block_table = block_tables + tl.load(block_table_offsets + first_row)
            slots = partials + first_slot.to(tl.int64) * (HEADS * PARTIAL)
            slot_stride = num_rows.to(tl.int64) * (HEADS * PARTIAL)

            is_job = work >= num_tiles
            running_max, running_sum = start_softmax(sinks, index % HEADS)
            acc = tl.zeros((TILE_QUERIES, DIM_PADDED), tl.float32)
            # Both loops count from 0. From any other start, Triton 3.7 loses sight of the keys'
            # alignment, and loads them value by value.
            for segment in range(tl.where(is_job, 1, num_segments)):
                start = (first_segment + segment) * SEGMENT_KEYS
                segment_max, segment_sum = tl.zeros_like(running_max), tl.zeros_like(running_sum)
                segment_acc, digests = tl.zeros_like(acc), tl.zeros(rows.shape, tl.int64)
                turn = tl.zeros((), tl.int32)
                while turn < 2:
                    results = _attend_to_segment(
                        query, last_pos, keys, values, sums, words, block_table, kv_head, start,
                        length, first_checked, scale, KV_HEADS, HEAD_DIM, BLOCK_SIZE, WINDOW,
                        TILE_KEYS, STAGES, INTERPRETED,
                    )  # fmt: skip
                    segment_max, segment_sum, segment_acc, errors, doubts, expected = results
                    if words is None:
                        turn += 2
                    else:
                        is_wrong = tl.max((errors != 0).to(tl.int32), 0) > 0
                        raise_alarm(alarms, words, first_own, is_wrong)
                        real_rows = tl.where(query_mask, rows, -1)
                        segment_acc = strike(
                            segment_acc, words, tl.where(turn == 0, glitch_bits(words), 0),
                            2 * (index % HEADS)[:, None] + 1, real_rows[:, None], d,
                        )  # fmt: skip
                        doubts |= checks.doubts_values(
                            segment_sum, segment_acc, expected, SEGMENT_KEYS
                        )
                        turn, digests = checks.settle_doubts(
                            turn, doubts & query_mask, digests, segment_max, segment_sum,
                            segment_acc, alarms, words, real_rows,
                        )  # fmt: skip
                segment_acc *= value_scale
                if is_job:
                    places = slots + nth_segment * slot_stride + index * PARTIAL
                    store_partials(places, query_mask, segment_max, segment_sum, segment_acc)
                else:
                    running_max, running_sum, acc = merge_segment(
                        running_max, running_sum, acc, segment_max, segment_sum, segment_acc
                    )
            counter = (tile * KV_HEADS + kv_head) * tl.num_programs(2) + tl.program_id(2)
            if not is_job:
                result = normalize_output(running_sum, acc)
                tl.store(out + offsets, result, query_mask[:, None] & (d < HEAD_DIM))
            elif arrives_last(counters + counter, num_segments):
                end_query = tl.minimum(first_query + TILE_QUERIES, num_rows * GROUP)
                for first in range(first_query, end_query, MERGED_QUERIES):
                    few = first + tl.arange(0, MERGED_QUERIES)
                    own = few // GROUP * HEADS + kv_head * GROUP + few % GROUP
                    merged = merge_partials(
                        slots + own * PARTIAL, few < end_query, slot_stride, num_segments, sinks,
                        own % HEADS, DIM_PADDED,
                    )  # fmt: skip
                    is_real = (few < end_query)[:, None] & (d < HEAD_DIM)
                    tl.store(out + first_value + own[:, None] * HEAD_DIM + d, merged, is_real)


@triton.jit
def _load_operand(
    pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr, IS_SHARED: tl.constexpr
) -> tl.tensor:
    """If two products share FP8 values, keep the compiler from decoding them for each."""
    values = load_cached(pointers, mask, dtype)
    if IS_SHARED and pointers.dtype.element_ty == tl.uint8 and dtype == tl.bfloat16:
        copy: tl.constexpr = "mov.b32 $0, $1;"
        values = tl.inline_asm_elementwise(copy, "=r,r", [values], tl.bfloat16, False, 2)
    return values


@triton.jit
def _attend_to_segment(
    query: tl.tensor,
    last_pos: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,
    words: tl.tensor,
    block_table: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    first_checked: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the maximum, the sum and the accumulator of the segment that begins at `start`.

    With an alarm there follow: all 0 if the tokens from `first_checked` on add up to their `sums`,
    the queries whose scores are doubtful, and what `doubts_values` expects.
    """
    CHECKS: tl.constexpr = words is not None
    zero = unknown_zero(words) if CHECKS else None
    score_sums = tl.zeros(last_pos.shape, tl.float32)
    by_key = tl.zeros((TILE_KEYS, checks.COLUMNS), tl.float32)
    by_query = tl.zeros((query.shape[0], checks.COLUMNS), tl.float32)
    if CHECKS:
        of_keys = checks.key_factors(query)
        of_values = checks.value_factors(query.shape[1], query.dtype)
    errors = tl.zeros((TILE_KEYS,), tl.int32)
    d = tl.arange(0, query.shape[1])[None, :]
    largest = tl.full(last_pos.shape, INITIAL_MAX, tl.float32)
    total, acc = tl.zeros_like(largest), tl.zeros(query.shape, tl.float32)
    for first in tl.range(
        0, tl.minimum(SEGMENT_KEYS, length - start), TILE_KEYS, num_stages=STAGES
    ):
        key_pos = start + first + tl.arange(0, TILE_KEYS)
        unsigned = key_pos.to(tl.uint32)  # Its division takes fewer instructions.
        block = tl.load(block_table + unsigned // BLOCK_SIZE, key_pos < length, 0).to(tl.int64)
        entries = (block * KV_HEADS + kv_head) * BLOCK_SIZE + unsigned % BLOCK_SIZE
        offsets = (entries * HEAD_DIM)[:, None] + d
        mask = (key_pos < length)[:, None] & (d < HEAD_DIM)
        key = _load_operand(keys + offsets, mask, query.dtype, CHECKS and not INTERPRETED)
        scores = tl.zeros((query.shape[0], TILE_KEYS), tl.float32)
        scores = dot(query, tl.trans(key), scores, INTERPRETED) * scale
        if CHECKS:
            score_sums += tl.sum(scores * checks.signs(TILE_KEYS)[None, :], 1)
        visible = key_pos[None, :] <= last_pos[:, None]
        if WINDOW:
            visible &= key_pos[None, :] > last_pos[:, None] - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        largest, total, weights, rescale = weigh(largest, total, scores, scores, zero)
        value = _load_operand(values + offsets, mask, query.dtype, CHECKS and not INTERPRETED)
        weights = weights.to(query.dtype)
        acc = dot(weights, value, acc * rescale[:, None], INTERPRETED)
        if CHECKS:
            by_key = dot(key, of_keys, by_key, INTERPRETED)
            value_sums = dot(value, of_values, tl.zeros_like(by_key), INTERPRETED)
            of_weights = checks.weight_factors(value_sums, query.dtype)
            by_query = dot(weights, of_weights, by_query * rescale[:, None], INTERPRETED)
            if start + first + TILE_KEYS > first_checked:
                is_checked = (key_pos >= first_checked) & (key_pos < length)
                terms = read_terms(keys + entries * HEAD_DIM, HEAD_DIM, 0)
                terms += read_terms(values + entries * HEAD_DIM, HEAD_DIM, FIRST_VALUE)
                expected = tl.load(sums + entries, is_checked, 0) - salt(key_pos)
                errors |= tl.where(is_checked, tl.sum(terms, 1) - expected, 0)
    doubts_all = checks.doubts_scores(score_sums, by_key * scale, HEAD_DIM)
    doubts = tl.where(doubts_all, True, has_wrong_maximum(largest, total))
    return largest, total, acc, errors, doubts, by_query
