// The recurrent layers: see `Kernels.recur`.
//
// Prefill and decode walk the rows one at a time through the same arithmetic, so a row's bits do
// not depend on where a chunk ends. A head's columns are independent, and its state is stored in
// tiles of [key_dim, COLUMNS], each of which stays in the first-level cache for a whole walk.
#pragma once

#include "half.h"
#include "rowwise.h"
#include "recurrent_metadata.h"

constexpr int VECTORS = 2;
constexpr int COLUMNS = VECTORS * LANES;
constexpr int MOST_TAPS = 16;

struct Shape {
    i64 key_heads, key_dim, heads, value_dim;

    i64 keys() const { return key_heads * key_dim; }
    i64 channels() const { return 2 * keys() + heads * value_dim; }
    // A mixed row is queries, keys, values, then each head's decay and each head's rate.
    i64 mixed() const { return channels() + 2 * heads; }
};

inline void gates(float* out, const float* in, const float* log_decay, const float* step_bias,
                  i64 heads, bool delta) {
    for (i64 h = 0; h < heads; h += LANES) {
        const i64 left = heads - h;
        const Floats step = softplus(load_some(in + h, left) + load_some(step_bias + h, left));
        store_some(out + h, exponential(step * load_some(log_decay + h, left)), left);
        store_some(out + heads + h, delta ? sigmoid(load_some(in + heads + h, left)) : step, left);
    }
}

// Mixes each row with the inputs before it, and keeps the last inputs at each stop.
inline void convolve(float* mixed, const float* projected, float* windows, const float* taps,
                     const float* bias, const float* log_decay, const float* step_bias,
                     const Walk* walks, const int32_t* sources, const int32_t* counts,
                     const Stop* stops, i64 sequences, i64 stride, i64 width, i64 key_heads,
                     i64 key_dim, i64 heads, i64 value_dim, bool delta) {
    const Shape shape{key_heads, key_dim, heads, value_dim};
    const i64 channels = shape.channels(), tiles = ceil_div(channels, key_dim);
    pool().run(sequences * (tiles + 1), [&](i64 task) {
        const i64 sequence = task / (tiles + 1), tile = task % (tiles + 1);
        if (!counts[sequence]) return;
        const Stop *stop = stops + walks[sequence].first_stop, *last = stop + counts[sequence] - 1;
        i64 first = walks[sequence].first_row;
        if (tile == tiles) {
            for (i64 row = first; row < last->end; ++row)
                gates(mixed + row * shape.mixed() + channels, projected + row * stride + channels,
                      log_decay, step_bias, heads, delta);
            return;
        }
        const i64 at = tile * key_dim, size = std::min(key_dim, channels - at);
        const float* window = windows + sources[sequence] * width * channels + at;
        auto input = [&](i64 row) {
            return row < first ? window + (width + row - first) * channels
                               : projected + row * stride + at;
        };
        for (i64 row = first; row < last->end; ++row) {
            const float* inputs[MOST_TAPS];
            for (i64 j = 0; j < width; ++j) inputs[j] = input(row - width + 1 + j);
            float* out = mixed + row * shape.mixed() + at;
            Floats squares = {};
            for (i64 c = 0; c < size; c += LANES) {
                __builtin_prefetch(inputs[width - 1] + 4 * stride + c);
                __builtin_prefetch(out + 4 * shape.mixed() + c, 1);
                Floats sum = bias ? load_some(bias + at + c, size - c) : Floats{};
                for (i64 j = 0; j < width; ++j)
                    sum = madd(load_some(taps + j * channels + at + c, size - c),
                               load_some(inputs[j] + c, size - c), sum);
                sum *= sigmoid(sum);
                squares = madd(sum, sum, squares);
                store_some(out + c, sum, size - c);
            }
            if (!delta || tile >= 2 * key_heads) continue;
            float factor = 1.0f / std::sqrt(lane_sum(squares) + 1e-6f);
            if (tile < key_heads) factor /= std::sqrt(float(key_dim));
            for (i64 c = 0; c < size; ++c) out[c] *= factor;
        }
        // Each window follows from the one kept before it, since a stop may overwrite the source.
        for (; stop <= last; ++stop) {
            if (stop->state < 0) continue;
            float* kept = windows + stop->state * width * channels + at;
            for (i64 j = 0; j < width; ++j)
                std::memmove(kept + j * channels, input(stop->end - width + j), size * 4);
            window = kept;
            first = stop->end;
        }
    });
}

// Some columns of one head's state, in float32.
struct Tile {
    Floats (*lines)[VECTORS];
    i64 key_dim, columns;

    template <class H>
    void read(const H* from) const {
        for (i64 i = 0; i < key_dim; ++i, from += columns) {
            __builtin_prefetch(from + 32 * COLUMNS);
            __builtin_prefetch(from + 32 * COLUMNS + LANES);
            UNROLL for (int v = 0; v < VECTORS; ++v)
                lines[i][v] = load_some(from + v * LANES, columns - v * LANES);
        }
    }

    template <class H>
    void write(H* to) const {
        for (i64 i = 0; i < key_dim; ++i, to += columns)
            UNROLL for (int v = 0; v < VECTORS; ++v)
                store_some(to + v * LANES, lines[i][v], columns - v * LANES);
    }

    void round() const {
        for (i64 i = 0; i < key_dim; ++i)
            UNROLL for (int v = 0; v < VECTORS; ++v) lines[i][v] = from_half(to_half(lines[i][v]));
    }
};

// Takes a tile through rows [row, end). One pass over the tile updates it, reads the row's output
// from it, and reads what it recalls for the next row's key.
template <bool DELTA>
void walk_rows(float* out, const float* mixed, const Tile tile, const Shape shape, i64 head,
               i64 column, float skip, i64 row, i64 end) {
    if (row == end) return;
    const i64 query_at = head / (shape.heads / shape.key_heads) * shape.key_dim;
    const i64 key_at = shape.keys() + query_at, place = head * shape.value_dim + column;
    const i64 stride = shape.mixed();
    const float* x = mixed + row * stride;
    Floats recalled[VECTORS] = {};
    if constexpr (DELTA)
        for (i64 i = 0; i < tile.key_dim; ++i)
            UNROLL for (int v = 0; v < VECTORS; ++v)
                recalled[v] = madd(tile.lines[i][v], splat(x[key_at + i]), recalled[v]);
    for (; row < end; ++row, x += stride) {
        const float* ahead = x + 3 * stride;
        for (i64 i = 0; i < tile.key_dim; i += 16) {
            __builtin_prefetch(ahead + query_at + i);
            __builtin_prefetch(ahead + key_at + i);
        }
        UNROLL for (int v = 0; v < VECTORS; ++v)
            __builtin_prefetch(ahead + 2 * shape.keys() + place + v * LANES);
        __builtin_prefetch(ahead + shape.channels() + head);
        __builtin_prefetch(ahead + shape.channels() + shape.heads + head);

        const Floats decay = splat(x[shape.channels() + head]);
        const float rate = x[shape.channels() + shape.heads + head];
        const float* next_key = (row + 1 < end ? x + stride : x) + key_at;
        Floats updates[VECTORS], sums[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; ++v) {
            const Floats value =
                load_some(x + 2 * shape.keys() + place + v * LANES, tile.columns - v * LANES);
            updates[v] = (DELTA ? value - decay * recalled[v] : value) * rate;
            sums[v] = DELTA ? Floats{} : value * skip;
            recalled[v] = Floats{};
        }
        for (i64 i = 0; i < tile.key_dim; ++i) {
            const Floats key = splat(x[key_at + i]), query = splat(x[query_at + i]);
            const Floats next = splat(next_key[i]);
            UNROLL for (int v = 0; v < VECTORS; ++v) {
                const Floats line = madd(key, updates[v], tile.lines[i][v] * decay);
                tile.lines[i][v] = line;
                sums[v] = madd(line, query, sums[v]);
                if constexpr (DELTA) recalled[v] = madd(line, next, recalled[v]);
            }
        }
        float* to = out + row * shape.heads * shape.value_dim + place;
        UNROLL for (int v = 0; v < VECTORS; ++v)
            store_some(to + v * LANES, sums[v], tile.columns - v * LANES);
    }
}

// H is how states are stored. `skip` is null for the delta rule.
template <class H>
void scan(float* out, const float* mixed, H* states, float* stages, const float* skip,
          const Walk* walks, const int32_t* sources, const int32_t* counts, const Stop* stops,
          i64 sequences, i64 key_heads, i64 key_dim, i64 heads, i64 value_dim) {
    const Shape shape{key_heads, key_dim, heads, value_dim};
    const i64 tiles = ceil_div(value_dim, COLUMNS), size = heads * key_dim * value_dim;
    pool().run(sequences * heads * tiles, [&](i64 task) {
        const i64 sequence = task / (heads * tiles), head = task / tiles % heads;
        if (!counts[sequence]) return;
        const Walk& walk = walks[sequence];
        const i64 column = task % tiles * COLUMNS, at = (head * value_dim + column) * key_dim;
        const Tile tile{workspace<Floats[VECTORS], Tile>(key_dim), key_dim,
                        std::min<i64>(COLUMNS, value_dim - column)};
        if (walk.stage < 0) tile.read(states + sources[sequence] * size + at);
        else tile.read(stages + walk.stage * size + at);
        i64 row = walk.first_row;
        for (i64 index = 0; index < counts[sequence]; ++index) {
            const Stop& stop = stops[walk.first_stop + index];
            if (skip) walk_rows<false>(out, mixed, tile, shape, head, column, skip[head], row, stop.end);
            else walk_rows<true>(out, mixed, tile, shape, head, column, 0, row, stop.end);
            row = stop.end;
            if (stop.state >= 0) tile.write(states + stop.state * size + at);
            if (stop.stage >= 0) tile.write(stages + stop.stage * size + at);
            if (!std::is_same_v<H, float> && stop.rounds && index + 1 < counts[sequence])
                tile.round();
        }
    });
}
