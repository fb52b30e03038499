"""The indexer of sparse attention, which selects the cache entries that a row attends to."""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton import attention_checks as checks
from lockstep.model.kernels.gpu.triton.alarm import RECOMPUTED, raise_alarm
from lockstep.model.kernels.gpu.triton.dot import dot
from lockstep.model.kernels.gpu.triton.kv_cache import last_checked, read_terms, salt
from lockstep.model.kernels.gpu.triton.mla_cache import entry_indexes

TILE_ENTRIES = tl.constexpr(64)
TILE_SCORES = tl.constexpr(2048)


@triton.jit(do_not_specialize=["first_row", "scores_stride"])
def score_entries(
    out: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    entries: tl.tensor,
    sums: tl.tensor,
    alarms: tl.tensor,
    words: tl.tensor,
    positions: tl.tensor,
    block_table_offsets: tl.tensor,
    block_tables: tl.tensor,
    first_row: int,
    scores_stride: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """Score a row's entries, and write the scores as int32 values that sort in the same order.

    Grid: (rows, splits of the entries). A row with at most TOP_K entries needs no scores. If
    the products of its heads are doubtful, a program compares its scores with a second turn's.
    """
    row = first_row + tl.program_id(0).to(tl.int64)
    num_entries = (tl.load(positions + row) + 1) // RATIO
    if num_entries <= TOP_K:
        return
    head, d = tl.arange(0, HEADS_PADDED)[:, None], tl.arange(0, DIM_PADDED)[None, :]
    query = tl.load(q + (row * HEADS + head) * DIM + d, (head < HEADS) & (d < DIM), 0.0)
    weight = tl.load(weights + row * WEIGHTS_STRIDE + head, head < HEADS, 0.0)
    block_table = block_tables + tl.load(block_table_offsets + row)
    before = (last_checked(row, positions, block_table_offsets) + 1) // RATIO
    first_checked = tl.where(before > TOP_K, before, 0)  # Or the row before has read none.
    errors, turn = tl.zeros((TILE_ENTRIES,), tl.int32), tl.zeros((), tl.int32)
    of_keys, scores = checks.key_factors(query), out + tl.program_id(0) * scores_stride
    while turn < 2:
        by_head = tl.zeros((HEADS_PADDED,), tl.float32)
        by_key = tl.zeros((TILE_ENTRIES, checks.COLUMNS), tl.float32)
        for first in range(
            tl.program_id(1) * TILE_ENTRIES, num_entries, tl.num_programs(1) * TILE_ENTRIES
        ):
            entry = first + tl.arange(0, TILE_ENTRIES)
            is_entry = entry < num_entries
            at = entry_indexes(block_table, entry, is_entry, BLOCK_SIZE, RATIO)
            keys = tl.load(entries + at[:, None] * DIM + d, is_entry[:, None] & (d < DIM), 0.0)
            products = tl.zeros((HEADS_PADDED, TILE_ENTRIES), tl.float32)
            products = dot(query, tl.trans(keys), products, INTERPRETED)
            score = tl.sum(tl.where(products < 0, 0.0, products) * weight, 0)
            bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
            sortable = bits ^ ((bits >> 31) & 0x7FFFFFFF)
            if turn == 0:
                tl.store(scores + entry, sortable, is_entry)
            else:
                errors |= tl.where(is_entry, tl.load(scores + entry, is_entry, 0) ^ sortable, 0)
            if words is not None:
                by_head += tl.sum(products * checks.signs(TILE_ENTRIES)[None, :], 1)
                by_key += dot(keys, of_keys, tl.zeros_like(by_key), INTERPRETED)
                if first + TILE_ENTRIES > first_checked:
                    found = tl.sum(read_terms(entries + at * DIM, DIM, 0), 1)
                    expected = tl.load(sums + at, is_entry, 0) - salt(entry)
                    errors |= tl.where(is_entry, found - expected, 0)
        if words is None:
            turn += 2
        else:
            repeats = (turn == 0) & checks.doubts_scores(by_head, by_key, DIM)
            tl.atomic_add(words + RECOMPUTED, 1, repeats, "relaxed")
            turn += tl.where(repeats, 1, 2)
            tl.debug_barrier()  # A second turn reads what this one has stored.
    if words is not None:
        raise_alarm(alarms, words, row, tl.max((errors != 0).to(tl.int32), 0) > 0)


@triton.jit
def _count_at_least(scores: tl.tensor, count: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    total = tl.zeros((), tl.int32)
    for first in range(0, count, TILE_SCORES):
        entry = first + tl.arange(0, TILE_SCORES)
        score = tl.load(scores + entry, entry < count, 0).to(tl.int64)
        total += tl.sum(((entry < count) & (score >= threshold)).to(tl.int32), 0)
    return total


@triton.jit(do_not_specialize=["first_row", "scores_stride"])
def select_entries(
    selected: tl.tensor,
    scores: tl.tensor,
    positions: tl.tensor,
    first_row: int,
    scores_stride: int,
    TOP_K: tl.constexpr,
    TOP_K_PADDED: tl.constexpr,
    RATIO: tl.constexpr,
) -> None:
    """List a row's TOP_K highest-scoring entries, in ascending position.

    Grid: (rows,). A binary search finds the lowest score that is selected. Among the entries with
    exactly that score, the earliest are taken.
    """
    row = first_row + tl.program_id(0).to(tl.int64)
    num_entries = (tl.load(positions + row) + 1) // RATIO
    selected += row * TOP_K
    if num_entries <= TOP_K:
        all_entries = tl.arange(0, TOP_K_PADDED)
        tl.store(selected + all_entries, all_entries, all_entries < TOP_K)
        return
    scores += tl.program_id(0) * scores_stride
    threshold, step = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
    for _ in range(32):
        threshold += tl.where(
            _count_at_least(scores, num_entries, threshold + step) >= TOP_K, step, 0
        )
        step //= 2
    ties_left = TOP_K - _count_at_least(scores, num_entries, threshold + 1)
    num_selected = tl.zeros((), tl.int32)
    for first in range(0, num_entries, TILE_SCORES):
        entry = first + tl.arange(0, TILE_SCORES)
        score = tl.load(scores + entry, entry < num_entries, 0).to(tl.int64)
        tied = ((entry < num_entries) & (score == threshold)).to(tl.int32)
        taken = (entry < num_entries) & (score > threshold) | (tied > 0) & (
            tl.cumsum(tied, 0) <= ties_left
        )
        tl.store(selected + num_selected + tl.cumsum(taken.to(tl.int32), 0) - 1, entry, taken)
        ties_left -= tl.sum(tied, 0)
        num_selected += tl.sum(taken.to(tl.int32), 0)
