// Recurrent layers (Mamba-2 and the gated delta rule): a causal convolution, and then a scan. See
// `Kernels.recurrent_scan`.
//
// Prefill and decode both scan the rows one at a time with the same arithmetic, so a row's bits do
// not depend on where a chunk of the prompt ends. The columns of a head's state are independent.
// The state is therefore stored in tiles of [key_dim, TILE_COLUMNS], and a tile stays in the L1
// cache for all of a sequence's rows.
#pragma once

#include "half.h"
#include "recurrent_metadata.h"
#include "rowwise.h"

constexpr int TILE_VECTORS = 2;
constexpr int TILE_COLUMNS = TILE_VECTORS * LANES;
constexpr int MAX_CONV_KERNEL = 16;

struct RecurrentShape {
    i64 key_heads, key_dim, heads, value_dim;

    i64 keys_size() const { return key_heads * key_dim; }
    i64 channels() const { return 2 * keys_size() + heads * value_dim; }
    // A row of the convolution's output is queries, keys, values, each head's decay, and each
    // head's update rate.
    i64 conv_out_size() const { return channels() + 2 * heads; }
};

// Computes each head's decay and update rate for one row.
inline void decay_and_rate(float* out, const float* in, const float* log_decay,
                           const float* step_bias, i64 heads, bool delta_rule) {
    for (i64 h = 0; h < heads; h += LANES) {
        const i64 left = heads - h;
        const Floats step = softplus(load_masked(in + h, left) + load_masked(step_bias + h, left));
        store_masked(out + h, exponential(step * load_masked(log_decay + h, left)), left);
        store_masked(out + heads + h,
                     delta_rule ? sigmoid(load_masked(in + heads + h, left)) : step, left);
    }
}

// Runs the depthwise causal convolution and its SiLU, and saves the last inputs at each state
// write. For the delta rule it also L2-normalises queries and keys. A sequence has one task for
// each `key_dim` channels, and one more for the decays and rates.
inline void causal_conv(float* conv_out, const float* projected, float* conv_states,
                        const float* conv_weight, const float* bias, const float* log_decay,
                        const float* step_bias, const SequenceInfo* sequences,
                        const int32_t* initial_states, const int32_t* num_writes,
                        const StateWrite* state_writes, i64 num_sequences, i64 stride,
                        i64 kernel_size, i64 key_heads, i64 key_dim, i64 heads, i64 value_dim,
                        bool delta_rule) {
    const RecurrentShape shape{key_heads, key_dim, heads, value_dim};
    const i64 channels = shape.channels(), tiles = ceil_div(channels, key_dim);
    pool().run(num_sequences * (tiles + 1), [&](i64 task) {
        const i64 sequence = task / (tiles + 1), tile = task % (tiles + 1);
        if (!num_writes[sequence]) return;
        const StateWrite *state_write = state_writes + sequences[sequence].first_write,
                         *last = state_write + num_writes[sequence] - 1;
        i64 first = sequences[sequence].first_row;
        if (tile == tiles) {
            for (i64 row = first; row < last->before_row; ++row)
                decay_and_rate(conv_out + row * shape.conv_out_size() + channels,
                               projected + row * stride + channels, log_decay, step_bias, heads,
                               delta_rule);
            return;
        }
        const i64 at = tile * key_dim, size = std::min(key_dim, channels - at);
        const float* conv_state =
            conv_states + initial_states[sequence] * kernel_size * channels + at;
        auto input = [&](i64 row) {
            return row < first ? conv_state + (kernel_size + row - first) * channels
                               : projected + row * stride + at;
        };
        for (i64 row = first; row < last->before_row; ++row) {
            const float* inputs[MAX_CONV_KERNEL];
            for (i64 j = 0; j < kernel_size; ++j) inputs[j] = input(row - kernel_size + 1 + j);
            float* out = conv_out + row * shape.conv_out_size() + at;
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
                store_masked(out + c, sum, size - c);
            }
            if (!delta_rule || tile >= 2 * key_heads) continue;
            float factor = 1.0f / std::sqrt(lane_sum(squares) + 1e-6f);
            if (tile < key_heads) factor /= std::sqrt(float(key_dim));
            for (i64 c = 0; c < size; ++c) out[c] *= factor;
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
            first = state_write->before_row;
        }
    });
}

// Some columns of one head's state, in float32.
struct StateTile {
    Floats (*lines)[TILE_VECTORS];
    i64 key_dim, columns;

    template <class State>
    void read(const State* from) const {
        for (i64 i = 0; i < key_dim; ++i, from += columns) {
            __builtin_prefetch(from + 32 * TILE_COLUMNS);
            __builtin_prefetch(from + 32 * TILE_COLUMNS + LANES);
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
                lines[i][v] = load_masked(from + v * LANES, columns - v * LANES);
        }
    }

    template <class State>
    void write(State* to) const {
        for (i64 i = 0; i < key_dim; ++i, to += columns)
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
                store_masked(to + v * LANES, lines[i][v], columns - v * LANES);
    }

    void round() const {
        for (i64 i = 0; i < key_dim; ++i)
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
                lines[i][v] = from_half(to_half(lines[i][v]));
    }
};

// Advances a state tile through rows [row, end). For each row, a single pass over the tile updates
// it, computes the row's output, and computes `recalled`: the state times the next row's key.
template <bool DELTA_RULE>
void scan_rows(float* out, const float* conv_out, const StateTile tile, const RecurrentShape shape,
               i64 head, i64 column, float skip, i64 row, i64 end) {
    if (row == end) return;
    const i64 query_at = head / (shape.heads / shape.key_heads) * shape.key_dim;
    const i64 key_at = shape.keys_size() + query_at, value_at = head * shape.value_dim + column;
    const i64 stride = shape.conv_out_size();
    const float* x = conv_out + row * stride;
    Floats recalled[TILE_VECTORS] = {};
    if constexpr (DELTA_RULE)
        for (i64 i = 0; i < tile.key_dim; ++i)
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
                recalled[v] = madd(tile.lines[i][v], splat(x[key_at + i]), recalled[v]);
    for (; row < end; ++row, x += stride) {
        const float* ahead = x + 3 * stride;
        for (i64 i = 0; i < tile.key_dim; i += 16) {
            __builtin_prefetch(ahead + query_at + i);
            __builtin_prefetch(ahead + key_at + i);
        }
        UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
            __builtin_prefetch(ahead + 2 * shape.keys_size() + value_at + v * LANES);
        __builtin_prefetch(ahead + shape.channels() + head);
        __builtin_prefetch(ahead + shape.channels() + shape.heads + head);

        const Floats decay = splat(x[shape.channels() + head]);
        const float rate = x[shape.channels() + shape.heads + head];
        const float* next_key = (row + 1 < end ? x + stride : x) + key_at;
        Floats updates[TILE_VECTORS], sums[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
            const Floats value = load_masked(x + 2 * shape.keys_size() + value_at + v * LANES,
                                             tile.columns - v * LANES);
            updates[v] = (DELTA_RULE ? value - decay * recalled[v] : value) * rate;
            sums[v] = DELTA_RULE ? Floats{} : value * skip;
            recalled[v] = Floats{};
        }
        for (i64 i = 0; i < tile.key_dim; ++i) {
            const Floats key = splat(x[key_at + i]), query = splat(x[query_at + i]);
            const Floats next = splat(next_key[i]);
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
                const Floats line = madd(key, updates[v], tile.lines[i][v] * decay);
                tile.lines[i][v] = line;
                sums[v] = madd(line, query, sums[v]);
                if constexpr (DELTA_RULE) recalled[v] = madd(line, next, recalled[v]);
            }
        }
        float* to = out + row * shape.heads * shape.value_dim + value_at;
        UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
            store_masked(to + v * LANES, sums[v], tile.columns - v * LANES);
    }
}

// Runs the scan with one task for each sequence, head and state tile. `State` is the type in which
// states are stored. `skip` is null for the delta rule.
template <class State>
void recurrent_scan(float* out, const float* conv_out, State* states, float* fp32_buffers,
                    const float* skip, const SequenceInfo* sequences, const int32_t* initial_states,
                    const int32_t* num_writes, const StateWrite* state_writes, i64 num_sequences,
                    i64 key_heads, i64 key_dim, i64 heads, i64 value_dim) {
    const RecurrentShape shape{key_heads, key_dim, heads, value_dim};
    const i64 tiles = ceil_div(value_dim, TILE_COLUMNS), size = heads * key_dim * value_dim;
    pool().run(num_sequences * heads * tiles, [&](i64 task) {
        const i64 sequence = task / (heads * tiles), head = task / tiles % heads;
        if (!num_writes[sequence]) return;
        const SequenceInfo& info = sequences[sequence];
        const i64 column = task % tiles * TILE_COLUMNS, at = (head * value_dim + column) * key_dim;
        const StateTile tile{workspace<Floats[TILE_VECTORS], StateTile>(key_dim), key_dim,
                             std::min<i64>(TILE_COLUMNS, value_dim - column)};
        if (info.fp32_buffer < 0) tile.read(states + initial_states[sequence] * size + at);
        else tile.read(fp32_buffers + info.fp32_buffer * size + at);
        i64 row = info.first_row;
        for (i64 index = 0; index < num_writes[sequence]; ++index) {
            const StateWrite& state_write = state_writes[info.first_write + index];
            if (skip)
                scan_rows<false>(out, conv_out, tile, shape, head, column, skip[head], row,
                                 state_write.before_row);
            else
                scan_rows<true>(out, conv_out, tile, shape, head, column, 0, row,
                                state_write.before_row);
            row = state_write.before_row;
            if (state_write.state >= 0) tile.write(states + state_write.state * size + at);
            if (state_write.fp32_buffer >= 0)
                tile.write(fp32_buffers + state_write.fp32_buffer * size + at);
            if (!std::is_same_v<State, float> && state_write.rounds &&
                index + 1 < num_writes[sequence])
                tile.round();
        }
    });
}
