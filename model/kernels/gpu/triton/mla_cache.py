"""What latent attention does before it attends: norm and RoPE, ring buffers, and compression.

`sequences` and `state_writes` have four columns each, which `RecurrentMetadata` describes.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.alarm import raise_alarm
from lockstep.model.kernels.gpu.triton.kv_cache import salt, store_cached, terms_of
from lockstep.model.kernels.gpu.triton.twice import twice
from lockstep.model.kernels.mla_types import POOLED_ROWS

TILE_POOLED_ROWS = tl.constexpr(POOLED_ROWS)


@triton.jit
def _partner(
    d: tl.tensor, DIM: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """Return the index that RoPE pairs with each of `d`, or `d` itself where it is not rotated."""
    at = d - (DIM - 2 * HALF)
    other = (at ^ 1) if INTERLEAVED else tl.where(at < HALF, at + HALF, at - HALF)
    return tl.where((at >= 0) & (d < DIM), other + (DIM - 2 * HALF), d)


@triton.jit
def _norm_and_rotate(
    x: tl.tensor,
    partner_values: tl.tensor,
    d: tl.tensor,
    position: tl.tensor,
    weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: float,
    frequencies: tl.tensor,
    magnitude: float,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Normalise each head of `x` if there is a weight, and rotate its last 2 * HALF values."""
    partner = _partner(d, DIM, HALF, INTERLEAVED)
    if norm_bias is not None:
        mean = tl.sum(x, 1, keep_dims=True) / DIM
        x, partner_values = tl.where(d < DIM, x - mean, 0.0), partner_values - mean
    if weight is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x = x * factor * tl.load(weight + d, d < DIM, 0.0)
        partner_values = partner_values * factor * tl.load(weight + partner, d < DIM, 0.0)
    if norm_bias is not None:
        x += tl.load(norm_bias + d, d < DIM, 0.0)
        partner_values += tl.load(norm_bias + partner, d < DIM, 0.0)
    if HALF:
        at, is_rotated = tl.minimum(d, partner) - (DIM - 2 * HALF), partner != d
        frequency = tl.load(frequencies + (at // 2 if INTERLEAVED else at), is_rotated, 0.0)
        angle = (position.to(tl.float32) * frequency).to(tl.float64)
        cos, sin = tl.cos(angle).to(tl.float32), tl.sin(angle).to(tl.float32)
        rotated = x * (cos * magnitude) + partner_values * (
            tl.where(d < partner, -sin, sin) * magnitude
        )
        x = tl.where(is_rotated, rotated, x)
    return x


@triton.jit
def norm_and_rope(
    alarms: tl.tensor,
    words: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    positions: tl.tensor,
    weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: float,
    frequencies: tl.tensor,
    magnitude: float,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    SIGN: tl.constexpr,
    HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    OUT_ROW_STRIDE: tl.constexpr,
    OUT_HEAD_STRIDE: tl.constexpr,
    X_ROW_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
) -> None:
    """Normalise and rotate a row's heads. Grid: (rows, tiles of heads)."""
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, DIM_PADDED)[None, :]
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    mask, source = (head < HEADS) & (d < DIM), x + row * X_ROW_STRIDE + head * X_HEAD_STRIDE
    values = tl.load(source + d, mask, 0.0).to(tl.float32)
    partner_values = tl.load(source + _partner(d, DIM, HALF, INTERLEAVED), mask, 0.0).to(tl.float32)
    position = tl.load(positions + row) * SIGN
    y = twice(alarms, words, row, values, _norm_and_rotate, (
        values, partner_values, d, position, weight, norm_bias, eps, frequencies, magnitude, DIM,
        HALF, INTERLEAVED,
    ))  # fmt: skip
    tl.debug_barrier()  # `out` may be `x`, so all loads must finish before any store.
    tl.store(out + row * OUT_ROW_STRIDE + head * OUT_HEAD_STRIDE + d, y, mask)


@triton.jit
def _load_rotated(
    alarms: tl.tensor,
    words: tl.tensor,
    row: tl.tensor,
    x: tl.tensor,
    mask: tl.tensor,
    d: tl.tensor,
    position: tl.tensor,
    frequencies: tl.tensor,
    magnitude: float,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    values = tl.load(x + d, mask, 0.0)
    partner_values = tl.load(x + _partner(d, 2 * HALF, HALF, INTERLEAVED), mask, 0.0)
    return twice(alarms, words, row, values, _norm_and_rotate, (
        values, partner_values, d, position, None, None, 0.0, frequencies, magnitude, 2 * HALF,
        HALF, INTERLEAVED,
    ))  # fmt: skip


@triton.jit
def _load_normed(
    alarms: tl.tensor,
    words: tl.tensor,
    row: tl.tensor,
    x: tl.tensor,
    d: tl.tensor,
    weight: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
) -> tl.tensor:
    values = tl.load(x + d, d < DIM, 0.0)
    return twice(alarms, words, row, values, _norm_and_rotate, (
        values, values, d, 0, weight, None, eps, None, 1.0, DIM, 0, False
    ))  # fmt: skip


@triton.jit
def store_entries(
    entries: tl.tensor,
    sums: tl.tensor,
    x: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """See `MLAKernels.store_entries`. Grid: (rows,)."""
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, DIM_PADDED)[None, :]
    position = tl.load(positions + row)
    if position >= 0:
        slot = tl.load(slot_mapping + row).to(tl.int64)
        values = tl.load(x + row * STRIDE + d, d < DIM, 0.0).to(tl.float32)
        total = store_cached(entries + slot * DIM + d, values, d, d < DIM)
        _store_sum(sums, slot, total, position)


@triton.jit
def _store_sum(sums: tl.tensor, index: tl.tensor, total: tl.tensor, entry: tl.tensor) -> None:
    """Store the sum of a sequence's `entry`-th entry, whose values add up to `total`."""
    if sums is not None:
        tl.store(sums + index, tl.sum(total, 0) + salt(entry))


@triton.jit
def cache_latents(
    alarms: tl.tensor,
    words: tl.tensor,
    entries: tl.tensor,
    sums: tl.tensor,
    query_latent: tl.tensor,
    x: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    kv_weight: tl.tensor,
    kv_eps: float,
    q_weight: tl.tensor,
    q_eps: float,
    frequencies: tl.tensor,
    magnitude: float,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROPE_PADDED: tl.constexpr,
    RANK: tl.constexpr,
    RANK_PADDED: tl.constexpr,
    Q_SIZE: tl.constexpr,
    Q_PADDED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """See `MLAKernels.cache_latents`. Grid: (rows, 1 or with a query latent 2)."""
    row = tl.program_id(0).to(tl.int64)
    x += row * (Q_SIZE + RANK + 2 * HALF)
    position = tl.load(positions + row)
    if tl.program_id(1) == 1:
        if query_latent is not None:
            columns = tl.arange(0, Q_PADDED)[None, :]
            normed = _load_normed(alarms, words, row, x, columns, q_weight, q_eps, Q_SIZE)
            tl.store(query_latent + row * Q_SIZE + columns, normed, columns < Q_SIZE)
    elif position >= 0:
        slot = tl.load(slot_mapping + row).to(tl.int64)
        entry = entries + slot * (RANK + 2 * HALF)
        d, r = tl.arange(0, RANK_PADDED)[None, :], tl.arange(0, ROPE_PADDED)[None, :]
        latent = _load_normed(alarms, words, row, x + Q_SIZE, d, kv_weight, kv_eps, RANK)
        total = store_cached(entry + d, latent.to(DTYPE).to(tl.float32), d, d < RANK)
        if HALF:
            key = _load_rotated(
                alarms, words, row, x + Q_SIZE + RANK, r < 2 * HALF, r, position, frequencies,
                magnitude, HALF, INTERLEAVED,
            )  # fmt: skip
            rounded = key.to(DTYPE).to(tl.float32)
            total += store_cached(entry + RANK + r, rounded, r + RANK, r < 2 * HALF)
        _store_sum(sums, slot, total, position)


@triton.jit
def split_queries(
    alarms: tl.tensor,
    words: tl.tensor,
    plain: tl.tensor,
    rotated: tl.tensor,
    q: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    magnitude: float,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROPE_PADDED: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    ROTATED_STRIDE: tl.constexpr,
) -> None:
    """See `MLAKernels.split_queries`. Grid: (rows, tiles of heads)."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    d, r = tl.arange(0, DIM_PADDED)[None, :], tl.arange(0, ROPE_PADDED)[None, :]
    q += row * Q_STRIDE
    mask = (head < HEADS) & (d < DIM)
    tl.store(plain + (row * HEADS + head) * DIM + d, tl.load(q + head * DIM + d, mask, 0.0), mask)
    if HALF:
        source, mask = q + HEADS * DIM + head * (2 * HALF), (head < HEADS) & (r < 2 * HALF)
        position = tl.load(positions + row)
        y = _load_rotated(
            alarms, words, row, source, mask, r, position, frequencies, magnitude, HALF, INTERLEAVED
        )
        tl.store(rotated + (row * HEADS + head) * ROTATED_STRIDE + r, y, mask)


@triton.jit
def _sums_of_ring(rows: tl.tensor, d: tl.tensor) -> tl.tensor:
    """A sum has to be odd, so it is first folded into 31 bits."""
    total = tl.sum(terms_of(rows, d), 1, keep_dims=True)
    return (total ^ (total >> 31 & 1)) << 1 | 1


@triton.jit
def update_ring(
    rings: tl.tensor,
    sums: tl.tensor,
    alarm_rows: tl.tensor,
    alarms: tl.tensor,
    words: tl.tensor,
    x: tl.tensor,
    sequences: tl.tensor,
    initial_states: tl.tensor,
    num_writes: tl.tensor,
    state_writes: tl.tensor,
    RING_SIZE: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    ROW_PADDED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Save a sequence's ring buffer at each of its state writes.

    Grid: (sequences, tiles of a ring's rows). A ring holds position p at index p mod RING_SIZE.
    """
    sequence = tl.program_id(0)
    count = tl.load(num_writes + sequence)
    if count == 0:
        return
    ring_index = (tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    d = tl.arange(0, ROW_PADDED)[None, :]
    mask = (ring_index < RING_SIZE) & (d < ROW_SIZE)
    first_row = tl.load(sequences + 4 * sequence)
    first_position = tl.load(sequences + 4 * sequence + 3)
    state_writes += 4 * tl.load(sequences + 4 * sequence + 2)
    initial_state = tl.load(initial_states + sequence).to(tl.int64)
    initial_rows = rings + (initial_state * RING_SIZE + ring_index) * ROW_SIZE + d
    in_ring = ring_index < RING_SIZE
    if sums is not None:
        initial_sums = sums + initial_state * RING_SIZE + ring_index
        known = tl.load(initial_sums, in_ring, 1)
        if words is not None:
            found = _sums_of_ring(tl.load(initial_rows, mask, 0.0), d)
            tl.atomic_or(initial_sums, found, known == 0, sem="relaxed")
            known = tl.where(known == 0, found, known)
            is_wrong = tl.max((known != found).to(tl.int32)) > 0
            raise_alarm(alarms, words, tl.load(alarm_rows + sequence), is_wrong)
        tl.debug_barrier()  # Every thread must have read the old rows and sums.
    for index in range(count):
        before_row = tl.load(state_writes + 4 * index)
        state = tl.load(state_writes + 4 * index + 1).to(tl.int64)
        row = (
            before_row
            - 1
            - (first_position + before_row - 1 - first_row + RING_SIZE - ring_index) % RING_SIZE
        )
        is_new = mask & (row >= first_row)
        new_rows = tl.load(x + row.to(tl.int64) * STRIDE + d, is_new, 0.0)
        if sums is not None:
            own_sums = tl.where(row >= first_row, _sums_of_ring(new_rows, d), known)
            if state >= 0:
                is_written = tl.where(state == initial_state, row >= first_row, True) & in_ring
                tl.store(sums + state * RING_SIZE + ring_index, own_sums, is_written)
        # A write in place touches only new rows, which no later write takes from the ring.
        if state == initial_state:
            tl.store(initial_rows, new_rows, is_new)
        elif state >= 0:
            ring_rows = tl.where(is_new, new_rows, tl.load(initial_rows, mask & (row < first_row)))
            tl.store(rings + (state * RING_SIZE + ring_index) * ROW_SIZE + d, ring_rows, mask)


@triton.jit
def recent_row_pointers(
    step_rows: tl.tensor,
    rings: tl.tensor,
    row: tl.tensor,
    key_positions: tl.tensor,
    sequence_ids: tl.tensor,
    sequences: tl.tensor,
    initial_states: tl.tensor,
    RING_SIZE: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Point at some positions of this row's sequence: in this step's rows, or else in its ring."""
    sequence = tl.load(sequence_ids + row)
    first_row = tl.load(sequences + 4 * sequence).to(tl.int64)
    first_position = tl.load(sequences + 4 * sequence + 3)
    ring = (
        rings
        + (
            tl.load(initial_states + sequence).to(tl.int64) * RING_SIZE
            + (key_positions + RING_SIZE) % RING_SIZE
        )
        * ROW_SIZE
    )
    return tl.where(
        key_positions >= first_position,
        step_rows + (first_row + key_positions - first_position) * STRIDE,
        ring,
    )


@triton.jit
def entry_index(
    block: tl.tensor, last: tl.tensor, BLOCK_SIZE: tl.constexpr, RATIO: tl.constexpr
) -> tl.tensor:
    """Return the cache index of the entry whose group of tokens ends at position `last`."""
    return block.to(tl.int64) * ((BLOCK_SIZE + RATIO - 1) // RATIO) + last % BLOCK_SIZE // RATIO


@triton.jit
def entry_indexes(
    block_table: tl.tensor,
    entry: tl.tensor,
    mask: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
) -> tl.tensor:
    """Return where some of a sequence's entries are in the cache, through its block table."""
    last = (entry * RATIO + RATIO - 1).to(tl.uint32)  # Its division takes fewer instructions.
    return entry_index(tl.load(block_table + last // BLOCK_SIZE, mask, 0), last, BLOCK_SIZE, RATIO)


@triton.jit
def _pool(
    x: tl.tensor,
    rings: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    d: tl.tensor,
    sequence_ids: tl.tensor,
    sequences: tl.tensor,
    initial_states: tl.tensor,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    RATIO: tl.constexpr,
    RING_SIZE: tl.constexpr,
) -> tl.tensor:
    """Pool the last RING_SIZE rows with an online softmax. See `Compressor`."""
    values_size: tl.constexpr = RING_SIZE // RATIO * DIM
    running_max = tl.full(d.shape, -1e30, tl.float32)
    running_sum, acc = tl.zeros_like(running_max), tl.zeros_like(running_max)
    for first in range(0, RING_SIZE, TILE_POOLED_ROWS):
        j = (first + tl.arange(0, TILE_POOLED_ROWS))[:, None]
        row_positions, column = position + 1 - RING_SIZE + j, j // RATIO * DIM + d
        row_pointers = recent_row_pointers(
            x,
            rings,
            row,
            row_positions,
            sequence_ids,
            sequences,
            initial_states,
            RING_SIZE,
            2 * values_size,
            STRIDE,
        )
        scores = tl.load(row_pointers + values_size + column, d < DIM, 0.0)
        scores += tl.load(bias + j % RATIO * values_size + column, d < DIM, 0.0)
        new_max = tl.maximum(running_max, tl.max(scores, 0, keep_dims=True))
        rescale, weights = tl.exp(running_max - new_max), tl.exp(scores - new_max)
        values = tl.load(row_pointers + column, d < DIM, 0.0)
        running_max = new_max
        running_sum = running_sum * rescale + tl.sum(weights, 0, keep_dims=True)
        acc = acc * rescale + tl.sum(weights * values, 0, keep_dims=True)
    return acc / running_sum


@triton.jit
def compress(
    alarms: tl.tensor,
    words: tl.tensor,
    entries: tl.tensor,
    sums: tl.tensor,
    x: tl.tensor,
    rings: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    sequence_ids: tl.tensor,
    sequences: tl.tensor,
    initial_states: tl.tensor,
    weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: float,
    frequencies: tl.tensor,
    magnitude: float,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    RATIO: tl.constexpr,
    RING_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write a cache entry, if this row ends a group of RATIO tokens. Grid: (rows,)."""
    row = tl.program_id(0)
    position = tl.load(positions + row)
    if (position < 0) | ((position + 1) % RATIO != 0):
        return
    d = tl.arange(0, DIM_PADDED)[None, :]
    pooled = twice(alarms, words, row, d.to(tl.float32), _pool, (
        x, rings, bias, row, position, d, sequence_ids, sequences, initial_states, DIM, STRIDE,
        RATIO, RING_SIZE,
    ))  # fmt: skip
    partner_values = tl.gather(pooled, _partner(d, DIM, HALF, INTERLEAVED), 1)
    y = twice(alarms, words, row, pooled, _norm_and_rotate, (
        pooled, partner_values, d, position + 1 - RATIO, weight, norm_bias, eps, frequencies,
        magnitude, DIM, HALF, INTERLEAVED,
    ))  # fmt: skip
    entry = entry_index(tl.load(slot_mapping + row) // BLOCK_SIZE, position, BLOCK_SIZE, RATIO)
    total = store_cached(entries + entry * DIM + d, y, d, d < DIM)
    _store_sum(sums, entry, total, position // RATIO)
