"""Latent attention and its indexer. A row's keys are a list, taken in segments as in attention."""

import triton
import triton.language as tl

from model.kernels.gpu.triton.attention import LOWEST, SEGMENT, merge, normalised
from model.kernels.gpu.triton.gemm import dot
from model.kernels.gpu.triton.mla_cache import page_row, recent

HEAD_LANES = tl.constexpr(16)
ENTRIES = tl.constexpr(64)
RANKED = tl.constexpr(2048)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _paged(
    pages: tl.tensor,
    table: tl.tensor,
    entry: tl.tensor,
    there: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    RATIO: tl.constexpr,
) -> tl.tensor:
    last = entry * RATIO + RATIO - 1
    return pages + page_row(tl.load(table + last // BLOCK, there, 0), last, BLOCK, RATIO) * DIM


@triton.jit(do_not_specialize=["splits", "segments"])
def attend_latent(
    out: tl.tensor,
    parts: tl.tensor,
    lasts: tl.tensor,
    q: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    pages: tl.tensor,
    chosen: tl.tensor,
    fresh: tl.tensor,
    rings: tl.tensor,
    owners: tl.tensor,
    walks: tl.tensor,
    sources: tl.tensor,
    scale: float,
    splits: int,
    segments: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUES: tl.constexpr,
    LANES: tl.constexpr,
    REST_LANES: tl.constexpr,
    WINDOW: tl.constexpr,
    MOST: tl.constexpr,
    BLOCK: tl.constexpr,
    RATIO: tl.constexpr,
    KEYS: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """Grid: (rows, blocks of heads, splits). `lasts` gets the index of each row's last key."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_LANES + tl.arange(0, HEAD_LANES)
    place, live = row * HEADS + head, head < HEADS
    position = tl.load(positions + row)
    near, complete = tl.minimum(position + 1, WINDOW), (position + 1) // RATIO
    length = near + tl.minimum(complete, MOST)
    tl.store(lasts + row, length - 1)
    d, e = tl.arange(0, LANES)[None, :], VALUES + tl.arange(0, REST_LANES)[None, :]
    query = tl.load(q + place[:, None] * DIM + d, live[:, None] & (d < VALUES), 0.0)
    if DIM > VALUES:
        rest = tl.load(q + place[:, None] * DIM + e, live[:, None] & (e < DIM), 0.0)

    top, weight = tl.full((HEAD_LANES,), LOWEST, tl.float32), tl.zeros((HEAD_LANES,), tl.float32)
    total = tl.zeros((HEAD_LANES, LANES), tl.float32)
    for start in range(tl.program_id(2) * SEGMENT, length, splits * SEGMENT):
        its_top, its_weight = tl.full((HEAD_LANES,), LOWEST, tl.float32), tl.zeros_like(weight)
        its_total = tl.zeros_like(total)
        if sinks is not None:  # noqa: SIM102 (only the outer test is made when compiling)
            if start == 0:
                its_top, its_weight = tl.load(sinks + head, live, 0.0) * LOG2_E, its_weight + 1.0
        for first in range(start, tl.minimum(start + SEGMENT, length), KEYS):
            index = first + tl.arange(0, KEYS)
            far = (index >= near) & (index < length)
            if rings is not None:
                at = position + 1 - near + tl.minimum(index, near - 1)
                lines = recent(fresh, rings, row, at, owners, walks, sources, WINDOW, DIM, DIM)
            if pages is not None:
                entry = complete - length + index
                if chosen is not None:
                    entry = tl.load(chosen + row * MOST + index - near, far, 0)
                table = blocks + tl.load(tables + row)
                paged = _paged(pages, table, entry, far, DIM, BLOCK, RATIO)
                lines = paged if rings is None else tl.where(far, paged, lines)
            there = (index < length)[:, None]
            keys = tl.load(lines[:, None] + d, there & (d < VALUES), 0.0)
            scores = dot(query, tl.trans(keys), tl.zeros((HEAD_LANES, KEYS), tl.float32), WIDEN)
            if DIM > VALUES:
                more = tl.load(lines[:, None] + e, there & (e < DIM), 0.0)
                scores = dot(rest, tl.trans(more), scores, WIDEN)
            scores = tl.where((index < length)[None, :], scores * (scale * LOG2_E), float("-inf"))
            new_top = tl.maximum(its_top, tl.max(scores, 1))
            shrink, weights = tl.exp2(its_top - new_top), tl.exp2(scores - new_top[:, None])
            its_top, its_weight = new_top, its_weight * shrink + tl.sum(weights, 1)
            its_total = dot(weights.to(keys.dtype), keys, its_total * shrink[:, None], WIDEN)
        if splits > 1:
            part = parts + (place * segments + start // SEGMENT) * (LANES + 4)
            tl.store(part[:, None] + d, its_total, live[:, None])
            tl.store(part + LANES, its_top, live)
            tl.store(part + LANES + 1, its_weight, live)
        else:
            top, weight, total = merge(top, weight, total, its_top, its_weight, its_total)
    if splits == 1:
        to = out + place[:, None] * VALUES + d
        tl.store(to, normalised(weight, total), live[:, None] & (d < VALUES))


@triton.jit(do_not_specialize=["first_row", "entries"])
def index_scores(
    out: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    first_row: int,
    entries: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    LANES: tl.constexpr,
    STRIDE: tl.constexpr,
    MOST: tl.constexpr,
    BLOCK: tl.constexpr,
    RATIO: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """Grid: (rows, shares of the entries). Writes integers that are in the scores' order."""
    row = first_row + tl.program_id(0).to(tl.int64)
    complete = (tl.load(positions + row) + 1) // RATIO
    if complete <= MOST:
        return
    head, d = tl.arange(0, HEAD_LANES)[:, None], tl.arange(0, LANES)[None, :]
    query = tl.load(q + (row * HEADS + head) * DIM + d, (head < HEADS) & (d < DIM), 0.0)
    weight = tl.load(weights + row * STRIDE + head, head < HEADS, 0.0)
    table = blocks + tl.load(tables + row)
    for first in range(tl.program_id(1) * ENTRIES, complete, tl.num_programs(1) * ENTRIES):
        entry = first + tl.arange(0, ENTRIES)
        lines = _paged(pages, table, entry, entry < complete, DIM, BLOCK, RATIO)
        keys = tl.load(lines[:, None] + d, (entry < complete)[:, None] & (d < DIM), 0.0)
        scores = dot(query, tl.trans(keys), tl.zeros((HEAD_LANES, ENTRIES), tl.float32), WIDEN)
        score = tl.sum(tl.where(scores < 0, 0.0, scores) * weight, 0)
        bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
        order = bits ^ ((bits >> 31) & 0x7FFFFFFF)
        tl.store(out + tl.program_id(0) * entries + entry, order, entry < complete)


@triton.jit
def _at_least(scores: tl.tensor, count: tl.tensor, bound: tl.tensor) -> tl.tensor:
    total = tl.zeros((), tl.int32)
    for first in range(0, count, RANKED):
        entry = first + tl.arange(0, RANKED)
        score = tl.load(scores + entry, entry < count, 0).to(tl.int64)
        total += tl.sum(((entry < count) & (score >= bound)).to(tl.int32), 0)
    return total


@triton.jit(do_not_specialize=["first_row", "entries"])
def best_entries(
    chosen: tl.tensor,
    scores: tl.tensor,
    positions: tl.tensor,
    first_row: int,
    entries: int,
    MOST: tl.constexpr,
    MAX_LANES: tl.constexpr,
    RATIO: tl.constexpr,
) -> None:
    """Grid: (rows,). Finds the last score that is taken, bit by bit, and then lists the entries."""
    row = first_row + tl.program_id(0).to(tl.int64)
    complete = (tl.load(positions + row) + 1) // RATIO
    chosen += row * MOST
    if complete <= MOST:
        every = tl.arange(0, MAX_LANES)
        tl.store(chosen + every, every, every < MOST)
        return
    scores += tl.program_id(0) * entries
    bound, step = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
    for _ in range(32):
        bound += tl.where(_at_least(scores, complete, bound + step) >= MOST, step, 0)
        step //= 2
    ties, listed = MOST - _at_least(scores, complete, bound + 1), tl.zeros((), tl.int32)
    for first in range(0, complete, RANKED):
        entry = first + tl.arange(0, RANKED)
        score = tl.load(scores + entry, entry < complete, 0).to(tl.int64)
        tied = ((entry < complete) & (score == bound)).to(tl.int32)
        taken = (entry < complete) & (score > bound) | (tied > 0) & (tl.cumsum(tied, 0) <= ties)
        tl.store(chosen + listed + tl.cumsum(taken.to(tl.int32), 0) - 1, entry, taken)
        ties -= tl.sum(tied, 0)
        listed += tl.sum(taken.to(tl.int32), 0)
