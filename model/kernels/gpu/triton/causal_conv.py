"""What comes before a recurrent layer's scan: a causal convolution, and the decays and rates.

`sequences` and `state_writes` have four columns each, which `RecurrentMetadata` describes.
"""

import triton
import triton.language as tl

from lockstep.model.kernels.gpu.triton.alarm import raise_alarm
from lockstep.model.kernels.gpu.triton.kv_cache import terms_of, total_of
from lockstep.model.kernels.gpu.triton.rowwise import softplus
from lockstep.model.kernels.gpu.triton.twice import twice

TILE_ROWS = tl.constexpr(16)


@triton.jit
def _decay_and_rate(
    steps: tl.tensor,
    rates: tl.tensor,
    log_decay: tl.tensor,
    step_bias: tl.tensor,
    head: tl.tensor,
    mask: tl.tensor,
    HEADS: tl.constexpr,
    MIN_LOG_DECAY: tl.constexpr,
    DELTA_RULE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return HEADS of each row's decays, and each head's update rate. See `RecurrentWeights`."""
    step = tl.load(steps + head, mask, 0.0) + tl.load(step_bias + head, head < HEADS, 0.0)
    unit, rate = tl.load(log_decay + head, head < HEADS, 0.0), softplus(step)
    decay = tl.exp(MIN_LOG_DECAY * tl.sigmoid(-unit * step) if MIN_LOG_DECAY < 0 else rate * unit)
    if DELTA_RULE:
        rate = tl.sigmoid(tl.load(rates + head, mask, 0.0))
    return decay, rate


@triton.jit
def _convolve(
    x: tl.tensor,
    state_end: tl.tensor,
    conv_weight: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    row_mask: tl.tensor,
    tile: tl.tensor,
    STRIDE: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DELTA_RULE: tl.constexpr,
) -> tl.tensor:
    """Return a tile's outputs. The inputs before row `first` lie just before `state_end`."""
    total = tl.zeros(row_mask.shape, tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, mask, 0.0)
    for tap in tl.static_range(KERNEL_SIZE):
        past = row - (KERNEL_SIZE - 1 - tap)
        saved = state_end + (past - first) * CHANNELS + channel
        value = tl.where(
            past < first,
            tl.load(saved, row_mask & (past < first), 0.0),
            tl.load(x + past * STRIDE + channel, row_mask & (past >= first), 0.0),
        )
        total += value * tl.load(conv_weight + tap * CHANNELS + channel, mask, 0.0)
    total *= tl.sigmoid(total)
    if DELTA_RULE:
        factor = tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + 1e-6)
        factor *= tl.where(tile < KEY_HEADS, KEY_DIM**-0.5, 1.0)
        total *= tl.where(tile < 2 * KEY_HEADS, factor, 1.0)
    return total


@triton.jit
def causal_conv(
    conv_out: tl.tensor,
    x: tl.tensor,
    own_steps: tl.tensor,
    conv_states: tl.tensor,
    sums: tl.tensor,
    alarm_rows: tl.tensor,
    alarms: tl.tensor,
    words: tl.tensor,
    conv_weight: tl.tensor,
    bias: tl.tensor,
    log_decay: tl.tensor,
    step_bias: tl.tensor,
    sequences: tl.tensor,
    initial_states: tl.tensor,
    num_writes: tl.tensor,
    state_writes: tl.tensor,
    STRIDE: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DECAYS: tl.constexpr,
    KEY_DIM_PADDED: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    MIN_LOG_DECAY: tl.constexpr,
    DELTA_RULE: tl.constexpr,
) -> None:
    """Run the depthwise convolution and its SiLU, and save its last inputs at each state write.

    Grid: (sequences, tiles of KEY_DIM channels and then of HEADS decays). The first of those also
    has the rates. For the delta rule it also L2-normalises queries and keys.
    """
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    out_size: tl.constexpr = channels + DECAYS + HEADS
    num_tiles: tl.constexpr = (channels + KEY_DIM - 1) // KEY_DIM
    sequence, tile = tl.program_id(0), tl.program_id(1)
    count = tl.load(num_writes + sequence)
    if count == 0:
        return
    first = tl.load(sequences + 4 * sequence).to(tl.int64)
    state_writes += 4 * tl.load(sequences + 4 * sequence + 2)
    end = tl.load(state_writes + 4 * (count - 1))
    alarm_row = tl.load(alarm_rows + sequence)
    if tile >= num_tiles:
        head, at = tl.arange(0, HEADS_PADDED)[None, :], (tile - num_tiles) * HEADS
        for begin in range(first, end, TILE_ROWS):
            row = (begin + tl.arange(0, TILE_ROWS).to(tl.int64))[:, None]
            is_real = (row < end) & (head < HEADS)
            like = tl.zeros(is_real.shape, tl.float32)
            rates = x + row * STRIDE + channels
            if own_steps is None:
                steps, rates = rates + at, rates + DECAYS
            else:
                steps = own_steps + row * DECAYS + at
            decay, rate = twice(alarms, words, alarm_row, (like, like), _decay_and_rate, (
                steps, rates, log_decay + at, step_bias + at, head, is_real, HEADS, MIN_LOG_DECAY,
                DELTA_RULE,
            ))  # fmt: skip
            decays = conv_out + row * out_size + channels + head
            tl.store(decays + at, decay, is_real)
            if at == 0:
                tl.store(decays + DECAYS, rate, is_real)
        return

    lanes = tl.arange(0, KEY_DIM_PADDED)[None, :]
    channel = tile * KEY_DIM + lanes
    mask = (lanes < KEY_DIM) & (channel < channels)
    source_state = tl.load(initial_states + sequence).to(tl.int64)
    if words is not None:
        found = tl.zeros(lanes.shape, tl.int32)
        for tap in tl.static_range(KERNEL_SIZE):
            own = conv_states + (source_state * KERNEL_SIZE + tap) * channels + channel
            found += terms_of(tl.load(own, mask, 0.0), tap * KEY_DIM + lanes)
        is_wrong = total_of(found) != tl.load(sums + source_state * num_tiles + tile)
        raise_alarm(alarms, words, alarm_row, is_wrong)
    for begin in range(first, end, TILE_ROWS):
        row = (begin + tl.arange(0, TILE_ROWS).to(tl.int64))[:, None]
        row_mask = mask & (row < end)
        total = tl.zeros((TILE_ROWS, KEY_DIM_PADDED), tl.float32)
        total = twice(alarms, words, alarm_row, total, _convolve, (
            x, conv_states + (source_state + 1) * KERNEL_SIZE * channels, conv_weight, bias, row,
            first, channel, mask, row_mask, tile, STRIDE, KERNEL_SIZE, channels, KEY_HEADS, KEY_DIM,
            DELTA_RULE,
        ))  # fmt: skip
        tl.store(conv_out + row * out_size + channel, total, row_mask)

    # Each saved state is built from the one saved before it, because a state write may overwrite
    # the initial state.
    for index in range(count):
        before_row = tl.load(state_writes + 4 * index).to(tl.int64)
        state = tl.load(state_writes + 4 * index + 1).to(tl.int64)
        if state >= 0:
            terms = tl.zeros(lanes.shape, tl.int32)
            for tap in tl.static_range(KERNEL_SIZE):
                input_row = before_row - KERNEL_SIZE + tap + tl.zeros((1, 1), tl.int64)
                previous = (
                    conv_states
                    + ((source_state + 1) * KERNEL_SIZE + input_row - first) * channels
                    + channel
                )
                tl.debug_barrier()
                input_value = tl.where(
                    input_row < first,
                    tl.load(previous, mask & (input_row < first), 0.0),
                    tl.load(x + input_row * STRIDE + channel, mask & (input_row >= first), 0.0),
                )
                tl.store(
                    conv_states + (state * KERNEL_SIZE + tap) * channels + channel,
                    input_value,
                    mask,
                )
                terms += terms_of(input_value, tap * KEY_DIM + lanes)
            if sums is not None:
                tl.store(sums + state * num_tiles + tile, total_of(terms))
            source_state, first = state, before_row
