"""Operations that look at one row, or one sequence, at a time."""

import triton
import triton.language as tl

from model.kernels.reference import ops

INT31 = tl.constexpr(ops.INT31)
INFINITY_BITS = tl.constexpr(ops.INFINITY_BITS)
FINGERPRINT_FACTOR = tl.constexpr(ops.FINGERPRINT_FACTOR)
LOGIT_LANES = tl.constexpr(4096)
PICK_LANES = tl.constexpr(32)  # More than a sequence's rows can be scored.


@triton.jit
def add_norm(
    out: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    scale: float,
    eps: float,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    columns = tl.arange(0, LANES)
    at, there = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(residual + at, there, 0.0)
    if delta is not None:
        x += scale * tl.load(delta + at, there, 0.0).to(tl.float32)
        tl.store(residual + at, x, there)
    factor = tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps)
    tl.store(out + at, x * factor * tl.load(weight + columns, there), there)


@triton.jit
def gate(
    x: tl.tensor, gates: tl.tensor, WIDTH: tl.constexpr, GATES: tl.constexpr, LANES: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    at, there = x + row * WIDTH + columns, columns < WIDTH
    factors = tl.sigmoid(tl.load(gates + row * GATES + columns % GATES, there, 0.0))
    tl.store(at, tl.load(at, there, 0.0).to(tl.float32) * factors, there)


@triton.jit
def gated_norm(
    out: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    GATE_FIRST: tl.constexpr,
) -> None:
    """Grid: (rows, groups)."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    columns, there = tl.program_id(1) * SIZE + lanes, lanes < SIZE
    values = tl.load(x + row * WIDTH + columns, there, 0.0)
    z = tl.load(rows + (row + 1) * STRIDE - WIDTH + columns, there, 0.0)
    gated = values * (z * tl.sigmoid(z))
    if GATE_FIRST:
        values = gated
    factor = tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps)
    tl.store(out + row * WIDTH + columns, gated * factor * tl.load(weight + columns, there), there)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    # ln(1 + y) = 2 atanh(y / (2 + y)), which keeps its precision where y is tiny.
    y = tl.exp(-tl.abs(x))
    s = y / (y + 2.0)
    series = tl.zeros_like(s)
    for term in tl.static_range(8):
        series = series * (s * s) + 2.0 / (15 - 2 * term)
    return series * s + tl.where(x > 0, x, 0.0)


@triton.jit
def _first_largest(values: tl.tensor, free: tl.tensor, names: tl.tensor) -> tl.tensor:
    """The lowest name among the free places that hold the largest value."""
    top = tl.max(tl.where(free, values, float("-inf")))
    return tl.min(tl.where(free & (values == top), names, INT31))


@triton.jit
def _in_best_groups(
    choice: tl.tensor, there: tl.tensor, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """Which rows of `choice` are among the KEPT whose two best add up to most."""
    groups, members = tl.arange(0, choice.shape[0]), tl.arange(0, choice.shape[1])[None, :]
    choice = tl.where(there, choice, float("-inf"))
    best, where = tl.max(choice, 1, return_indices=True)
    strength = best + tl.max(tl.where(members == where[:, None], float("-inf"), choice), 1)
    free = groups < GROUPS
    for _ in range(KEPT):
        free &= groups != _first_largest(strength, free, groups)
    return ((groups < GROUPS) & ~free)[:, None]


@triton.jit
def route(
    ids: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    load: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    scale: float,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KEPT: tl.constexpr,
    ROOTED: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    SIZE_LANES: tl.constexpr,
    SLOT_LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    group, member = tl.arange(0, GROUP_LANES)[:, None], tl.arange(0, SIZE_LANES)[None, :]
    expert, free = group * SIZE + member, (group < GROUPS) & (member < SIZE)
    score = tl.load(logits + row * (GROUPS * SIZE) + expert, free, 0.0)
    choice = score
    if ROOTED:
        score = tl.sqrt(softplus(score))
    elif bias is not None or table is not None:
        score = tl.sigmoid(score)
    if bias is not None:
        choice = score + tl.load(bias + expert, free, 0.0)
    # A NaN is chosen, so that it reaches the output and fails the row.
    choice = tl.where(choice == choice, choice, float("inf"))
    if KEPT < GROUPS:
        free &= _in_best_groups(choice, free, GROUPS, KEPT)

    slots = tl.arange(0, SLOT_LANES)
    chosen, share = tl.zeros((SLOT_LANES,), tl.int32), tl.zeros((SLOT_LANES,), tl.float32)
    for slot in range(TOP_K):
        if table is None:
            winner = _first_largest(choice, free, expert)
        else:
            winner = tl.load(table + tl.load(tokens + row) * TOP_K + slot)
        its_score = tl.sum(tl.where(free & (expert == winner), score, 0.0))
        chosen = tl.where(slots == slot, winner, chosen)
        share = tl.where(slots == slot, its_score, share)
        free &= expert != winner
    if bias is None and table is None:
        share = tl.where(slots < TOP_K, share, float("-inf"))
        top = tl.max(share, 0)
        share = tl.exp(share - top)
        if not NORMALIZE:
            share /= tl.sum(share, 0) + tl.sum(tl.where(free, tl.exp(score - top), 0.0))
    if NORMALIZE:
        share /= tl.sum(share, 0) + 1e-20
    live = tl.load(positions + row) >= 0
    if load is not None:
        ones = tl.full((SLOT_LANES,), 1, tl.int64) * live.to(tl.int64)
        tl.atomic_add(load + chosen, ones, slots < TOP_K, sem="relaxed")
    if places is not None:
        chosen = tl.load(places + chosen, slots < TOP_K, 0)
    tl.store(ids + row * TOP_K + slots, tl.where(live, chosen, -1), slots < TOP_K)
    tl.store(shares + row * TOP_K + slots, tl.where(live, share * scale, 0.0), slots < TOP_K)


@triton.jit(do_not_specialize=["first_id"])
def best(out: tl.tensor, logits: tl.tensor, first_id: int, WIDTH: tl.constexpr) -> None:
    """Grid: (rows, blocks of logits). Writes each block's largest key."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.minimum(tl.program_id(1) * LOGIT_LANES + tl.arange(0, LOGIT_LANES), WIDTH - 1)
    bits = tl.load(logits + row * WIDTH + columns).to(tl.int32, bitcast=True)
    size = bits & INT31
    bits = tl.where(size >= INFINITY_BITS, INFINITY_BITS, tl.where(size == 0, 0, bits))
    order = (bits ^ ((bits >> 31) & INT31)).to(tl.int64)
    keys = (order << 32) + (INT31 - first_id - columns)
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), tl.max(keys, 0))


@triton.jit
def fingerprint(
    out: tl.tensor, residual: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, LANES).to(tl.int64)
    x = tl.load(residual + row * WIDTH + columns, columns < WIDTH, 0.0)
    words = x.to(tl.uint32, bitcast=True).to(tl.int64)
    hashed = tl.sum(words * ((2 * columns + 1) * FINGERPRINT_FACTOR & INT31), 0) & (2**63 - 1)
    tl.store(out + row, tl.where(tl.max(words & INT31, 0) >= INFINITY_BITS, -1, hashed))


@triton.jit
def judge(
    accepted: tl.tensor,
    next_token: tl.tensor,
    position: tl.tensor,
    picks: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    last_known: tl.tensor,
    first_pick: tl.tensor,
    following: tl.tensor,
    drafts: tl.tensor,
) -> None:
    sequence, ahead = tl.program_id(0), tl.arange(0, PICK_LANES)
    row, first = tl.load(last_known + sequence), tl.load(first_pick + sequence)
    drafted = ahead < tl.load(drafts + sequence)
    right = tl.load(picks + first + ahead, drafted, 0) == tl.load(
        tokens + row + 1 + ahead, drafted, 1
    )
    count = tl.min(tl.where(right, PICK_LANES, ahead), 0)
    known = tl.load(following + sequence)
    tl.store(accepted + sequence, count)
    tl.store(next_token + sequence, tl.load(picks + first + count, first >= 0, known))
    tl.store(position + sequence, tl.load(positions + row) + 1 + count)
