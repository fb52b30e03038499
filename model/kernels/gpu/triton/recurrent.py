"""The recurrent layers: see `Kernels.recur`.

Prefill walks the rows one at a time as decode does, with the state in registers. A chunked form
would use the tensor cores, but its bits would depend on where chunks begin.
"""

import triton
import triton.language as tl

from model.kernels.gpu.triton.rowwise import softplus

ROWS = tl.constexpr(16)
COLUMNS = tl.constexpr(16)


@triton.jit
def _gates(
    out: tl.tensor,
    x: tl.tensor,
    log_decay: tl.tensor,
    step_bias: tl.tensor,
    live: tl.tensor,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    DELTA: tl.constexpr,
) -> None:
    """`out` and `x` point at the first gate of each of some rows."""
    head = tl.arange(0, LANES)[None, :]
    there = live & (head < HEADS)
    raw = tl.load(x + head, there, 0.0) + tl.load(step_bias + head, head < HEADS, 0.0)
    step = softplus(raw)
    tl.store(out + head, tl.exp(step * tl.load(log_decay + head, head < HEADS, 0.0)), there)
    if DELTA:
        step = tl.sigmoid(tl.load(x + HEADS + head, there, 0.0))
    tl.store(out + HEADS + head, step, there)


@triton.jit
def convolve(
    mixed: tl.tensor,
    x: tl.tensor,
    windows: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    log_decay: tl.tensor,
    step_bias: tl.tensor,
    walks: tl.tensor,
    sources: tl.tensor,
    counts: tl.tensor,
    stops: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LANES: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    DELTA: tl.constexpr,
) -> None:
    """Grid: (sequences, tiles of KEY_DIM channels and one more for the gates)."""
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    sequence, tile = tl.program_id(0), tl.program_id(1)
    count = tl.load(counts + sequence)
    if count == 0:
        return
    first = tl.load(walks + 4 * sequence).to(tl.int64)
    stops += 4 * tl.load(walks + 4 * sequence + 2)
    end = tl.load(stops + 4 * (count - 1))
    if tile == tl.num_programs(1) - 1:
        for begin in range(first, end, ROWS):
            row = (begin + tl.arange(0, ROWS).to(tl.int64))[:, None]
            _gates(
                mixed + row * (channels + 2 * HEADS) + channels,
                x + row * STRIDE + channels,
                log_decay,
                step_bias,
                row < end,
                HEADS,
                HEAD_LANES,
                DELTA,
            )
        return

    lanes = tl.arange(0, LANES)[None, :]
    channel = tile * KEY_DIM + lanes
    there = (lanes < KEY_DIM) & (channel < channels)
    source = tl.load(sources + sequence).to(tl.int64)
    for begin in range(first, end, ROWS):
        row = (begin + tl.arange(0, ROWS).to(tl.int64))[:, None]
        live = there & (row < end)
        total = tl.zeros((ROWS, LANES), tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, there, 0.0)
        for tap in tl.static_range(WIDTH):
            past = row - (WIDTH - 1 - tap)
            kept = windows + ((source + 1) * WIDTH + past - first) * channels + channel
            value = tl.where(
                past < first,
                tl.load(kept, live & (past < first), 0.0),
                tl.load(x + past * STRIDE + channel, live & (past >= first), 0.0),
            )
            total += value * tl.load(taps + tap * channels + channel, there, 0.0)
        total *= tl.sigmoid(total)
        if DELTA:
            factor = tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + 1e-6)
            factor *= tl.where(tile < KEY_HEADS, KEY_DIM**-0.5, 1.0)
            total *= tl.where(tile < 2 * KEY_HEADS, factor, 1.0)
        tl.store(mixed + row * (channels + 2 * HEADS) + channel, total, live)

    # Each window follows from the one kept before it, since a stop may overwrite the source.
    for index in range(count):
        until = tl.load(stops + 4 * index).to(tl.int64)
        state = tl.load(stops + 4 * index + 1).to(tl.int64)
        if state >= 0:
            for tap in tl.static_range(WIDTH):
                old = until - WIDTH + tap + tl.zeros((1, 1), tl.int64)
                before = windows + ((source + 1) * WIDTH + old - first) * channels + channel
                tl.debug_barrier()
                line = tl.where(
                    old < first,
                    tl.load(before, there & (old < first), 0.0),
                    tl.load(x + old * STRIDE + channel, there & (old >= first), 0.0),
                )
                tl.store(windows + (state * WIDTH + tap) * channels + channel, line, there)
            source, first = state, until


@triton.jit
def scan(
    out: tl.tensor,
    mixed: tl.tensor,
    states: tl.tensor,
    stages: tl.tensor,
    skip: tl.tensor,
    walks: tl.tensor,
    sources: tl.tensor,
    counts: tl.tensor,
    stops: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Grid: (sequences, heads, tiles of a head's columns). One warp, so no sum leaves registers."""
    keys: tl.constexpr = KEY_HEADS * KEY_DIM
    channels: tl.constexpr = 2 * keys + HEADS * VALUE_DIM
    size: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    sequence, head = tl.program_id(0), tl.program_id(1)
    count = tl.load(counts + sequence)
    if count == 0:
        return
    d = tl.arange(0, LANES)[:, None]
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    at, there = (head * KEY_DIM + d) * VALUE_DIM + column, (d < KEY_DIM) & (column < VALUE_DIM)
    source = tl.load(sources + sequence).to(tl.int64)
    h = tl.load(states + source * size + at, there, 0.0).to(tl.float32)
    if stages is not None:
        staged = tl.load(walks + 4 * sequence + 1)
        if staged >= 0:
            h = tl.load(stages + staged * size + at, there, 0.0)

    first = tl.load(walks + 4 * sequence)
    stops += 4 * tl.load(walks + 4 * sequence + 2)
    query_at, place = head // (HEADS // KEY_HEADS) * KEY_DIM + d, head * VALUE_DIM + column
    for index in range(count):
        end = tl.load(stops + 4 * index)
        for row in range(first, end):
            x = mixed + tl.cast(row, tl.int64) * (channels + 2 * HEADS)
            query = tl.load(x + query_at, d < KEY_DIM, 0.0)
            key = tl.load(x + keys + query_at, d < KEY_DIM, 0.0)
            value = tl.load(x + 2 * keys + place, column < VALUE_DIM, 0.0)
            h *= tl.load(x + channels + head)
            update = value
            if skip is None:
                update -= tl.sum(h * key, 0, keep_dims=True)
            h += key * (update * tl.load(x + channels + HEADS + head))
            y = tl.sum(h * query, 0, keep_dims=True)
            if skip is not None:
                y += value * tl.load(skip + head)
            to = out + tl.cast(row, tl.int64) * (HEADS * VALUE_DIM) + place
            tl.store(to, y, column < VALUE_DIM)
        first = end
        state = tl.load(stops + 4 * index + 1).to(tl.int64)
        stored = h.to(states.dtype.element_ty)
        if state >= 0:
            tl.store(states + state * size + at, stored, there)
        if stages is not None:
            stage = tl.load(stops + 4 * index + 2)
            if stage >= 0:
                tl.store(stages + stage * size + at, h, there)
            if tl.load(stops + 4 * index + 3) != 0:
                h = stored.to(tl.float32)
