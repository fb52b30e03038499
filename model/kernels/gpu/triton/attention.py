"""Paged attention. One kernel serves prefill and decode, so a row gets the same bits in both.

Keys are taken in segments at fixed positions. Each segment's softmax starts afresh, and segments
are merged in order. A large batch does that within one program. A small one, which could not fill
the card, gives segments to different programs and merges afterwards, with the same arithmetic.
"""

import triton
import triton.language as tl

from model.kernels.gpu.triton.gemm import dot

HEAD_LANES = tl.constexpr(16)
QUERIES = tl.constexpr(64)
SEGMENT = tl.constexpr(256)
# Finite, so that a query which sees none of a tile gets weights of 0 and not NaN.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def rotate_and_store(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    rotary: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:
    """Grid: (rows, blocks of heads), over the query, key and value heads end to end."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if position < 0:
        return
    head = (tl.program_id(1) * HEAD_LANES + tl.arange(0, HEAD_LANES))[:, None]
    d = tl.arange(0, LANES)[None, :]
    there = (head < HEADS + 2 * KV) & (d < DIM)
    turns = d < ROTARY
    partner = tl.where(d < ROTARY // 2, d + ROTARY // 2, tl.where(turns, d - ROTARY // 2, d))
    source = qkv + (row * (HEADS + 2 * KV) + head) * DIM
    raw = tl.load(source + d, there, 0.0)
    x, other = raw, tl.load(source + partner, there, 0.0)
    if q_norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        is_query = head < HEADS
        mine = tl.where(is_query, tl.load(q_norm + d, d < DIM), tl.load(k_norm + d, d < DIM))
        theirs = tl.where(
            is_query, tl.load(q_norm + partner, d < DIM), tl.load(k_norm + partner, d < DIM)
        )
        x, other = x * factor * mine, other * factor * theirs
    if ROTARY:
        angles = rotary + position.to(tl.int64) * ROTARY + d % (ROTARY // 2)
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + ROTARY // 2, turns, 0.0)
        x = x * cos + other * tl.where(d < ROTARY // 2, -sin, sin)

    tl.store(q + (row * HEADS + head) * DIM + d, x, there & (head < HEADS))
    slot = tl.load(slots + row).to(tl.int64)
    cached = (
        (slot // BLOCK * KV + (head - HEADS + KV * HEADS) % KV) * BLOCK + slot % BLOCK
    ) * DIM + d
    tl.store(keys + cached, x, there & (head >= HEADS) & (head < HEADS + KV))
    tl.store(values + cached, raw, there & (head >= HEADS + KV))


@triton.jit
def merge(
    top: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    its_top: tl.tensor,
    its_weight: tl.tensor,
    its_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a segment. One that the query did not see changes no bit."""
    new_top = tl.maximum(top, its_top)
    old, new = tl.exp2(top - new_top), tl.exp2(its_top - new_top)
    return new_top, weight * old + its_weight * new, total * old[:, None] + its_total * new[:, None]


@triton.jit
def normalised(weight: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A masked row has no weight, and gets zeros."""
    return total * (1.0 / tl.where(weight == 0, 1.0, weight))[:, None]


@triton.jit(do_not_specialize=["splits", "segments"])
def attend(
    out: tl.tensor,
    parts: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    spans: tl.tensor,
    scale: float,
    splits: int,
    segments: int,
    HEADS: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """Grid: (spans, KV heads, tiles of a span's queries * splits). `scale` is in base 2.

    With several splits, segments go to `parts`, [rows, heads, segments, LANES + 4], unmerged.
    """
    first_row, count = (
        tl.load(spans + 2 * tl.program_id(0)),
        tl.load(spans + 2 * tl.program_id(0) + 1),
    )
    kv_head, first_query = tl.program_id(1), tl.program_id(2) // splits * QUERIES
    group: tl.constexpr = HEADS // KV
    if first_query >= count * group:
        return
    queries = first_query + tl.arange(0, QUERIES)
    live = queries < count * group
    row = first_row + queries // group
    place = row.to(tl.int64) * HEADS + kv_head * group + queries % group
    position = tl.load(positions + row, live, -1)
    length = tl.max(position, 0) + 1
    d = tl.arange(0, LANES)
    query = tl.load(
        q + place[:, None] * DIM + d[None, :], (position >= 0)[:, None] & (d < DIM)[None, :], 0.0
    )
    table = blocks + tl.load(tables + first_row)

    top, weight = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, LANES), tl.float32)
    for start in range(tl.program_id(2) % splits * SEGMENT, length, splits * SEGMENT):
        its_top, its_weight = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros_like(weight)
        its_total = tl.zeros_like(total)
        for first in range(start, tl.minimum(start + SEGMENT, length), KEYS):
            at = first + tl.arange(0, KEYS)
            block = tl.load(table + at // BLOCK, at < length, 0).to(tl.int64)
            cached = (((block * KV + kv_head) * BLOCK + at % BLOCK) * DIM)[:, None] + d[None, :]
            there = (at < length)[:, None] & (d < DIM)[None, :]
            key = tl.trans(tl.load(keys + cached, there, 0.0))
            scores = dot(query, key, tl.zeros((QUERIES, KEYS), tl.float32), WIDEN) * scale
            scores = tl.where(at[None, :] <= position[:, None], scores, float("-inf"))
            new_top = tl.maximum(its_top, tl.max(scores, 1))
            shrink, weights = tl.exp2(its_top - new_top), tl.exp2(scores - new_top[:, None])
            its_top, its_weight = new_top, its_weight * shrink + tl.sum(weights, 1)
            value = tl.load(values + cached, there, 0.0)
            its_total = dot(weights.to(value.dtype), value, its_total * shrink[:, None], WIDEN)
        if splits > 1:
            part = parts + (place * segments + start // SEGMENT) * (LANES + 4)
            tl.store(part[:, None] + d[None, :], its_total, live[:, None])
            tl.store(part + LANES, its_top, live)
            tl.store(part + LANES + 1, its_weight, live)
        else:
            top, weight, total = merge(top, weight, total, its_top, its_weight, its_total)
    if splits == 1:
        to = out + place[:, None] * DIM + d[None, :]
        tl.store(to, normalised(weight, total), live[:, None] & (d < DIM)[None, :])


@triton.jit(do_not_specialize=["segments"])
def merge_segments(
    out: tl.tensor,
    parts: tl.tensor,
    positions: tl.tensor,
    segments: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Grid: (rows, heads)."""
    place = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1) + tl.arange(0, 1)
    d = tl.arange(0, LANES)[None, :]
    top, weight = tl.full((1,), LOWEST, tl.float32), tl.zeros((1,), tl.float32)
    total = tl.zeros((1, LANES), tl.float32)
    seen = tl.cdiv(tl.load(positions + tl.program_id(0)) + 1, SEGMENT)
    for segment in tl.range(0, seen, loop_unroll_factor=8):
        part = parts + (place * segments + segment) * (LANES + 4)
        its_top, its_weight = tl.load(part + LANES), tl.load(part + LANES + 1)
        its_total = tl.load(part[:, None] + d)
        top, weight, total = merge(top, weight, total, its_top, its_weight, its_total)
    tl.store(out + place[:, None] * DIM + d, normalised(weight, total), d < DIM)
