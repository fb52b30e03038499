"""The chunked scan of recurrent layers (Mamba-2 and the gated delta rule).

`Kernels.recurrent_scan` has its formulas. A tile always holds one whole chunk, with each row at its
position in the chunk and later rows masked. A step computes the open chunk's earlier rows again
from their inputs, which costs a tile nothing. So a row has the same bits wherever a step begins.

`sequences` and `state_writes` have four columns each, which `RecurrentMetadata` describes.
"""

import triton
import triton.language as tl

from lockstep.model.kernels import types
from lockstep.model.kernels.gpu.triton.alarm import raise_alarm
from lockstep.model.kernels.gpu.triton.kv_cache import terms_of, total_of
from lockstep.model.kernels.gpu.triton.twice import twice

CHUNK = tl.constexpr(types.SCAN_CHUNK)
SUMMED_COLUMNS = tl.constexpr(types.SUMMED_COLUMNS)
TILE_COLUMNS = tl.constexpr(32)
WARPS = 8


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiply on the tensor cores, in three TF32 products that keep about float32's precision."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _sliced_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return the sum of the products of each slice of `a` with that of `b`."""
    return tl.sum(_dot(a, b), 0)


@triton.jit
def _causal_dot(weights: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Return `weights @ rows` for lower triangular weights.

    A value that is not finite gives NaN from its own row on. In a plain product, a weight of 0
    would carry it to earlier rows too.
    """
    t = tl.arange(0, CHUNK)[:, None]
    is_finite = tl.abs(rows) < float("inf")
    first_spoiled = tl.min(tl.where(is_finite, CHUNK, t), 0, keep_dims=True)
    return tl.where(t < first_spoiled, _dot(weights, tl.where(is_finite, rows, 0.0)), float("nan"))


@triton.jit
def _unit_inverse(lower: tl.tensor) -> tl.tensor:
    """Invert the identity plus the part of `lower` below its diagonal, in blocks that double.

    Entries that are not finite count as 0. The rows that they came from are not finite either.
    """
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    lower = tl.where((t > j) & (tl.abs(lower) < float("inf")), lower, 0.0)
    inverse = tl.where(t == j, 1.0, tl.where((t ^ j) == 1, -lower, 0.0))
    size = 2
    while size < CHUNK:
        inverse -= _dot(_dot(inverse, tl.where((t ^ j) // size == 1, lower, 0.0)), inverse)
        size *= 2
    return inverse


@triton.jit
def _row(x: tl.tensor, t: tl.tensor) -> tl.tensor:
    """Return one row of each slice."""
    return tl.sum(tl.where(tl.arange(0, CHUNK)[None, :, None] == t, x, 0.0), 1, keep_dims=True)


@triton.jit
def _decayed_products(
    queries: tl.tensor, keys: tl.tensor, decay: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Multiply each row t's query, and its key, by each key j <= t as that has decayed by row t.

    The last result is the keys as they have decayed by the chunk's end. No quotient of decays is
    taken, since it could overflow.
    """
    row, decayed = tl.arange(0, CHUNK)[None, :, None], keys
    by_query = tl.zeros((keys.shape[0], CHUNK, CHUNK), tl.float32)
    by_key = tl.zeros_like(by_query)
    for t in range(CHUNK):
        decayed = tl.where(row < t, decayed * _row(decay, t), decayed)
        by_query = tl.where(row == t, tl.sum(_row(queries, t) * decayed, 2)[:, None, :], by_query)
        by_key = tl.where(row == t, tl.sum(_row(keys, t) * decayed, 2)[:, None, :], by_key)
    return tl.sum(by_query, 0), tl.sum(by_key, 0), decayed


@triton.jit
def _advance(
    h: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decay: tl.tensor,
    rate: tl.tensor,
    ends_chunk: tl.tensor,
    skip: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return h after a chunk's rows, and their outputs.

    `h` is [slices, slice size, columns], `queries` and `keys` are [slices, CHUNK, slice size],
    `values` is [CHUNK, columns], and `rate` is [CHUNK]. `decay` is like `rate`, or like `keys`.
    """
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    if len(decay.shape) == 1:
        of_state = tl.cumprod(decay, 0)[:, None]
        between = tl.cumprod(tl.where(t > j, decay[:, None], 1.0), 0)
        key_columns = tl.trans(keys, 0, 2, 1)
        by_query = between * _sliced_dot(queries, key_columns)
        if skip is None:
            by_key = between * _sliced_dot(keys, key_columns)
    else:
        by_query, by_key, decayed_keys = _decayed_products(queries, keys, decay)
        from_start = tl.cumprod(decay, 1)
        queries, keys, of_state = queries * from_start, keys * from_start, 1.0
    if skip is None:
        inverse = _unit_inverse(rate[:, None] * by_key)
        updates = _causal_dot(inverse, rate[:, None] * (values - of_state * _sliced_dot(keys, h)))
    else:
        updates = rate[:, None] * values
    out = of_state * _sliced_dot(queries, h) + _causal_dot(tl.where(t >= j, by_query, 0.0), updates)
    if skip is not None:
        out += values * skip
    if ends_chunk:
        if len(decay.shape) == 1:
            updates *= tl.sum(tl.where(t == CHUNK - 1, between, 0.0), 0)[:, None]
            h *= tl.sum(tl.where(t == CHUNK - 1, of_state, 0.0))
        else:
            key_columns = tl.trans(decayed_keys, 0, 2, 1)
            h *= tl.trans(_row(from_start, CHUNK - 1), 0, 2, 1)
        by_slice = tl.broadcast_to(updates[None, :, :], (h.shape[0], CHUNK, TILE_COLUMNS))
        h += _dot(key_columns, by_slice)
    return h, out


@triton.jit
def _sum_of(stored: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return total_of(tl.where(mask, terms_of(stored, offsets), 0))


@triton.jit
def recurrent_scan(
    out: tl.tensor,
    conv_out: tl.tensor,
    states: tl.tensor,
    fp32_buffers: tl.tensor,
    open_chunks: tl.tensor,
    state_sums: tl.tensor,
    buffer_sums: tl.tensor,
    alarm_rows: tl.tensor,
    alarms: tl.tensor,
    words: tl.tensor,
    skip: tl.tensor,
    sequences: tl.tensor,
    initial_states: tl.tensor,
    num_writes: tl.tensor,
    state_writes: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    SLICES: tl.constexpr,
    SLICE_SIZE: tl.constexpr,
) -> None:
    """Advance some columns of one head's h through a sequence's rows, and save it at each write.

    Grid: (sequences, heads, tiles of a head's columns). `skip` is None for the delta rule. Programs
    share an open chunk's keys, so they only read it, and a later launch updates it.

    Each warp takes one slice of the key dimension. A whole chunk of keys would overfill its
    registers.
    """
    keys_size: tl.constexpr = KEY_HEADS * KEY_DIM
    values_size: tl.constexpr = HEADS * VALUE_DIM
    chunk_row_size: tl.constexpr = keys_size + values_size + DECAYS + HEADS
    state_size: tl.constexpr = KEY_DIM * values_size
    sequence, head = tl.program_id(0), tl.program_id(1)
    count = tl.load(num_writes + sequence)
    if count == 0:
        return
    alarm_row, t = tl.load(alarm_rows + sequence), tl.arange(0, CHUNK)
    d = tl.arange(0, SLICES)[:, None] * SLICE_SIZE + tl.arange(0, SLICE_SIZE)[None, :]
    column = (tl.program_id(2) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    offsets = (head * KEY_DIM + d[:, :, None]) * VALUE_DIM + column[None, :, :]
    mask = (d[:, :, None] < KEY_DIM) & (column[None, :, :] < VALUE_DIM)
    initial_state = tl.load(initial_states + sequence).to(tl.int64)
    head_sums: tl.constexpr = (VALUE_DIM + SUMMED_COLUMNS - 1) // SUMMED_COLUMNS
    sum_at, num_sums = head * head_sums + tl.program_id(2), HEADS * head_sums
    initial = tl.load(states + initial_state * state_size + offsets, mask, 0.0)
    h = initial.to(tl.float32)
    # Whether the initial state still holds h, and whether the stored type can hold it.
    is_unchanged = tl.load(sequences + 4 * sequence + 1) < 0
    is_rounded = is_unchanged
    if fp32_buffers is not None:
        initial_buffer = tl.load(sequences + 4 * sequence + 1)
        if initial_buffer >= 0:
            h = tl.load(fp32_buffers + initial_buffer * state_size + offsets, mask, 0.0)
    if words is not None:
        error = _sum_of(initial, offsets, mask)
        error -= tl.load(state_sums + initial_state * num_sums + sum_at)
        if fp32_buffers is not None:  # noqa: SIM102 (only the outer test is made when compiling)
            if initial_buffer >= 0:
                error = _sum_of(h, offsets, mask)
                error -= tl.load(buffer_sums + initial_buffer * num_sums + sum_at)
        raise_alarm(alarms, words, alarm_row, error != 0)
        tl.debug_barrier()  # Every thread must have read the old sum.

    first_row = tl.load(sequences + 4 * sequence)
    shift = tl.load(sequences + 4 * sequence + 3) - first_row  # From a row to its position.
    state_writes += 4 * tl.load(sequences + 4 * sequence + 2)
    end = tl.load(state_writes + 4 * (count - 1))
    key_at = head // (HEADS // KEY_HEADS) * KEY_DIM + d[:, None, :]
    value_at, in_keys = head * VALUE_DIM + column, d[:, None, :] < KEY_DIM
    open_rows = open_chunks + (initial_state * CHUNK + t) * chunk_row_size
    row = first_row
    for index in range(count):
        before_row = tl.load(state_writes + 4 * index)
        rounds = tl.load(state_writes + 4 * index + 3) != 0
        # Rows wait for later ones of their chunk, unless the step ends or rounding changes h first.
        chunk_start = before_row - (before_row + shift) % CHUNK
        can_wait = before_row < end
        if fp32_buffers is not None:
            can_wait &= ~rounds | (is_rounded & (chunk_start <= row))
        limit = tl.where(can_wait, chunk_start, before_row)
        while row < limit:
            origin = row - (row + shift) % CHUNK
            stop = tl.minimum(origin + CHUNK, limit)
            rows = (origin + t).to(tl.int64)
            step_rows = conv_out + rows * (keys_size + chunk_row_size)
            inputs = tl.where(rows < first_row, open_rows, step_rows + keys_size)
            is_known = rows < stop
            is_new = (is_known & (rows >= row))[:, None]
            values = tl.load(
                inputs[:, None] + keys_size + value_at,
                is_known[:, None] & (column < VALUE_DIM),
                0.0,
            )
            ends_chunk = stop == origin + CHUNK
            decays, known_keys = inputs + keys_size + values_size, is_known[None, :, None] & in_keys
            if DECAYS == HEADS:
                decay = tl.load(decays + head, is_known, 1.0)
            else:
                decay = tl.load(decays[None, :, None] + key_at, known_keys, 1.0)
            h, y = twice(alarms, words, alarm_row, (h, values), _advance, (
                h,
                tl.load(step_rows[None, :, None] + key_at, is_new[None, :, :] & in_keys, 0.0),
                tl.load(inputs[None, :, None] + key_at, known_keys, 0.0),
                values,
                decay,
                tl.load(decays + DECAYS + head, is_known, 0.0),
                ends_chunk,
                None if skip is None else tl.load(skip + head),
            ))  # fmt: skip
            tl.store(out + rows[:, None] * values_size + value_at, y, is_new & (column < VALUE_DIM))
            is_unchanged &= ~ends_chunk
            is_rounded &= ~ends_chunk
            row = stop

        state = tl.load(state_writes + 4 * index + 1).to(tl.int64)
        stored = h.to(states.dtype.element_ty)
        if (state >= 0) & ~(is_unchanged & (state == initial_state)):
            tl.store(states + state * state_size + offsets, stored, mask)
            if state_sums is not None:
                tl.store(state_sums + state * num_sums + sum_at, _sum_of(stored, offsets, mask))
        if fp32_buffers is not None:
            fp32_buffer = tl.load(state_writes + 4 * index + 2)
            if fp32_buffer >= 0:
                tl.store(fp32_buffers + fp32_buffer * state_size + offsets, h, mask)
                if buffer_sums is not None:
                    own = buffer_sums + fp32_buffer * num_sums + sum_at
                    tl.store(own, _sum_of(h, offsets, mask))
            if rounds:
                h = stored.to(tl.float32)
            is_rounded |= rounds
