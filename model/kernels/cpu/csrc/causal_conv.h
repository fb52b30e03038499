// What comes before a recurrent layer's scan: a causal convolution, and the decays and rates.
#pragma once

#include "cache_sums.h"
#include "recurrent_rows.h"
#include "rowwise.h"

constexpr int MAX_CONV_KERNEL = 16;

// Computes `count` decays from their time steps. See `RecurrentWeights`.
inline void compute_decays(float* out, const float* steps, const float* log_decay,
                           const float* step_bias, float min_log_decay, i64 count) {
    for (i64 i = 0; i < count; i += LANES) {
        const i64 left = count - i;
        const Floats step = load_masked(steps + i, left) + load_masked(step_bias + i, left),
                     unit = load_masked(log_decay + i, left);
        const Floats logarithm =
            min_log_decay ? min_log_decay * sigmoid(-unit * step) : softplus(step) * unit;
        store_masked(out + i, exponential(logarithm), left);
    }
}

// Computes each head's update rate. Mamba-2's is its time step, which has a bias.
inline void compute_rates(float* out, const float* in, const float* step_bias, i64 heads) {
    for (i64 h = 0; h < heads; h += LANES) {
        const i64 left = heads - h;
        const Floats x = load_masked(in + h, left);
        store_masked(out + h,
                     step_bias ? softplus(x + load_masked(step_bias + h, left)) : sigmoid(x), left);
    }
}

// Runs the depthwise causal convolution and its SiLU, and saves the last inputs at each state
// write. For the delta rule it also L2-normalises queries and keys. A sequence has one task for
// each `key_dim` channels, and one more for the decays and rates, or one for each head's decays.
inline void causal_conv(float* conv_out, const float* projected, const float* own_steps,
                        float* conv_states, uint32_t* sums, const float* conv_weight,
                        const float* bias, const float* log_decay, const float* step_bias,
                        const SequenceInfo* sequences, const int32_t* initial_states,
                        const int32_t* num_writes, const StateWrite* state_writes,
                        i64 num_sequences, i64 stride, i64 kernel_size, i64 key_heads, i64 key_dim,
                        i64 heads, i64 value_dim, i64 decays, float min_log_decay, bool delta_rule,
                        const int32_t* alarm_rows, i64* alarms, AlarmWords* words) {
    const Alarm alarm{alarms, words};
    const RecurrentShape shape{key_heads, key_dim, heads, value_dim, decays};
    const i64 channels = shape.channels(), tiles = ceil_div(channels, key_dim);
    const i64 gate_tasks = decays / heads > 1 ? heads : 1, tasks = tiles + gate_tasks;
    pool().run(num_sequences * tasks, [&](i64 task) {
        const i64 sequence = task / tasks, tile = task % tasks;
        if (!num_writes[sequence]) return;
        const StateWrite *state_write = state_writes + sequences[sequence].first_write,
                         *last = state_write + num_writes[sequence] - 1;
        i64 first = sequences[sequence].first_row;
        if (tile >= tiles) {
            const i64 count = decays / gate_tasks, at = (tile - tiles) * count;
            for (i64 row = first; row < last->before_row; ++row) {
                const float* gates = projected + row * stride + channels;
                const float* steps = own_steps ? own_steps + row * decays : gates;
                float* out = conv_out + row * shape.conv_out_size() + channels;
                twice(alarm, alarm_rows[sequence], out + at, count, [&](float* to) {
                    compute_decays(to, steps + at, log_decay + at, step_bias + at, min_log_decay,
                                   count);
                });
                if (at) continue;
                twice(alarm, alarm_rows[sequence], out + decays, heads, [&](float* to) {
                    if (delta_rule) compute_rates(to, gates + !own_steps * decays, nullptr, heads);
                    else compute_rates(to, steps, step_bias, heads);
                });
            }
            return;
        }
        const i64 at = tile * key_dim, size = std::min(key_dim, channels - at);
        const float* conv_state =
            conv_states + initial_states[sequence] * kernel_size * channels + at;
        auto sum_of_state = [&] {
            uint32_t sum = 0;
            for (i64 j = 0; j < kernel_size; ++j)
                sum = sum * salt(0) + sum_of(conv_state + j * channels, size);
            return sum;
        };
        if (alarm && sum_of_state() != sums[initial_states[sequence] * tiles + tile])
            alarm.raise(alarm_rows[sequence]);
        auto input = [&](i64 row) {
            return row < first ? conv_state + (kernel_size + row - first) * channels
                               : projected + row * stride + at;
        };
        for (i64 row = first; row < last->before_row; ++row) {
            const float* inputs[MAX_CONV_KERNEL];
            for (i64 j = 0; j < kernel_size; ++j) inputs[j] = input(row - kernel_size + 1 + j);
            float* out = conv_out + row * shape.conv_out_size() + at;
            twice(alarm, alarm_rows[sequence], out, size, [&](float* to) {
                Floats squares = {};
                for (i64 c = 0; c < size; c += LANES) {
                    __builtin_prefetch(inputs[kernel_size - 1] + 4 * stride + c);
                    __builtin_prefetch(out + 4 * shape.conv_out_size() + c, 1);
                    Floats sum = bias ? load_masked(bias + at + c, size - c) : Floats{};
                    for (i64 j = 0; j < kernel_size; ++j)
                        sum = madd(load_masked(conv_weight + j * channels + at + c, size - c),
                                   load_masked(inputs[j] + c, size - c), sum);
                    sum *= sigmoid(sum);
                    squares = madd(sum, sum, squares);
                    store_masked(to + c, sum, size - c);
                }
                if (!delta_rule || tile >= 2 * key_heads) return;
                float factor = 1.0f / std::sqrt(lane_sum(squares) + 1e-6f);
                if (tile < key_heads) factor /= std::sqrt(float(key_dim));
                for (i64 c = 0; c < size; ++c) to[c] *= factor;
            });
        }
        // Each saved state is built from the one saved before it, because a state write may
        // overwrite the initial state.
        for (; state_write <= last; ++state_write) {
            if (state_write->state < 0) continue;
            float* saved = conv_states + state_write->state * kernel_size * channels + at;
            for (i64 j = 0; j < kernel_size; ++j)
                std::memmove(saved + j * channels, input(state_write->before_row - kernel_size + j),
                             size * 4);
            conv_state = saved;
            if (sums) sums[state_write->state * tiles + tile] = sum_of_state();
            first = state_write->before_row;
        }
    });
}
