// Grouped-query attention over paged keys and values.
//
// For one block and head, keys are stored [head_dim, block_size] and values [block_size, head_dim],
// so both products run along vectors without a sum across lanes. Each score is a chain in
// dimension order and each output a chain in position order, whatever shares the tile.
// Loads may run past a short block or head, into lanes that are thrown away; the cache ends with
// slack for that.
#pragma once

#include "rowwise.h"

constexpr int KEYS = 16;
constexpr int QUERIES = LANES / 2;

struct Heads {
    i64 queries, kv, dim, block_size;

    i64 row_width() const { return (queries + 2 * kv) * dim; }
    i64 page(i64 block, i64 head) const { return (block * kv + head) * dim * block_size; }
};

inline void norm_and_rotate(float* __restrict x, const float* __restrict norm,
                            const float* __restrict angles, i64 dim, i64 half, float eps) {
    if (norm) {
        const float factor = inverse_rms(x, dim, eps);
        for (i64 i = 0; i < dim; ++i) x[i] = x[i] * factor * norm[i];
    }
    for (i64 i = 0; i < half; ++i) {
        const float a = x[i], b = x[half + i], cos = angles[i], sin = angles[half + i];
        x[i] = a * cos - b * sin;
        x[half + i] = b * cos + a * sin;
    }
}

// Rotates queries and keys in place, and writes keys and values to their slots.
template <class T>
void rotate_and_store(float* qkv, T* keys, T* values, const float* rotary, const float* q_norm,
                      const float* k_norm, const int32_t* positions, const int32_t* slots, i64 rows,
                      i64 query_heads, i64 kv_heads, i64 dim, i64 block_size, i64 rotary_dim,
                      float eps) {
    const Heads heads{query_heads, kv_heads, dim, block_size};
    for_rows(rows, [=](i64 row) {
        if (positions[row] < 0) return;
        float* x = qkv + row * heads.row_width();
        const float* angles = rotary + positions[row] * rotary_dim;
        for (i64 head = 0; head < query_heads + kv_heads; ++head)
            norm_and_rotate(x + head * dim, head < query_heads ? q_norm : k_norm, angles, dim,
                            rotary_dim / 2, eps);
        const i64 block = slots[row] / block_size, offset = slots[row] % block_size;
        for (i64 head = 0; head < kv_heads; ++head) {
            const float* key = x + (query_heads + head) * dim;
            const float* value = key + kv_heads * dim;
            const i64 page = heads.page(block, head);
            for (i64 d = 0; d < dim; ++d) keys[page + d * block_size + offset] = narrow<T>(key[d]);
            for (i64 d = 0; d < dim; ++d) values[page + offset * dim + d] = narrow<T>(value[d]);
        }
    });
}

// One head's pages of one sequence.
template <class T>
struct Pages {
    const T* cache;
    const int32_t* blocks;
    Heads heads;
    i64 head, length;

    const T* at(i64 index) const { return cache + heads.page(blocks[index], head); }
    const T* after(i64 index) const {
        return at(std::min(index + 2, (length - 1) / heads.block_size));
    }
};

template <class T, int R>
void score(float* scores, i64 stride, const float* const* queries, const Pages<T>& keys) {
    constexpr int V = KEYS / LANES;
    const i64 size = keys.heads.block_size, dim = keys.heads.dim;
    for (i64 index = 0, first = 0; first < keys.length; ++index, first += size) {
        const T *page = keys.at(index), *ahead = keys.after(index);
        for (i64 offset = 0; offset < size && first + offset < keys.length; offset += KEYS) {
            Floats sums[R][V] = {};
            for (i64 d = 0; d < dim; ++d) {
                __builtin_prefetch(ahead + d * size + offset);
                Floats key[V];
                UNROLL for (int v = 0; v < V; ++v)
                    key[v] = widen(page + d * size + offset + v * LANES);
                UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)
                    sums[r][v] = madd(key[v], splat(queries[r][d]), sums[r][v]);
            }
            UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)
                store(scores + r * stride + first + offset + v * LANES, sums[r][v]);
        }
    }
}

// Turns the first `seen` scores into unnormalised weights, and the rest, up to `length`, into
// zeros. Returns the factor that normalises them.
inline float soften(float* scores, i64 seen, i64 length, float scale) {
    const i64 padded = ceil_div(length, LANES) * LANES;
    std::fill(scores + seen, scores + padded, -INFINITE);
    Floats tops = splat(-INFINITE), sums = {};
    for (i64 i = 0; i < padded; i += LANES) {
        Floats next = widen(scores + i);
        tops = next > tops ? next : tops;
    }
    float top = tops[0];
    for (int lane = 1; lane < LANES; ++lane) top = std::max(top, tops[lane]);
    for (i64 i = 0; i < padded; i += LANES) {
        Floats weights = exponential((widen(scores + i) - top) * scale);
        store(scores + i, weights);
        sums += weights;
    }
    return 1.0f / lane_sum(sums);
}

template <class T, int R>
void mix(T* const* outs, const float* weights, i64 stride, const float* factors,
         const Pages<T>& values) {
    constexpr int V = 2 * R <= QUERIES ? 4 : 2;
    const i64 size = values.heads.block_size, dim = values.heads.dim;
    for (i64 d = 0; d < dim; d += V * LANES) {
        Floats sums[R][V] = {};
        for (i64 index = 0, first = 0; first < values.length; ++index, first += size) {
            const T *page = values.at(index) + d, *ahead = values.after(index) + d;
            for (i64 t = 0; t < std::min(size, values.length - first); ++t) {
                Floats value[V];
                UNROLL for (int v = 0; v < V; ++v) {
                    if (v * LANES * sizeof(T) % 64 == 0)
                        __builtin_prefetch(ahead + t * dim + v * LANES);
                    value[v] = widen(page + t * dim + v * LANES);
                }
                UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)
                    sums[r][v] = madd(value[v], splat(weights[r * stride + first + t]), sums[r][v]);
            }
        }
        float mixed[R][V * LANES];
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)
            store(mixed[r] + v * LANES, sums[r][v] * factors[r]);
        for (int r = 0; r < R; ++r)
            for (i64 i = 0; i < std::min<i64>(V * LANES, dim - d); ++i)
                outs[r][d + i] = narrow<T>(mixed[r][i]);
    }
}

// `spans` holds (first row, count) of consecutive rows of one sequence.
template <class T>
void attend(T* out, const float* qkv, const T* keys, const T* values, const int32_t* positions,
            const int32_t* tables, const int32_t* blocks, const int32_t* spans, i64 span_count,
            i64 query_heads, i64 kv_heads, i64 dim, i64 block_size, float scale) {
    const Heads heads{query_heads, kv_heads, dim, block_size};
    const i64 group = query_heads / kv_heads;
    pool().run(kv_heads * span_count, [&](i64 task) {
        const i64 head = task / span_count;
        const int32_t* span = spans + 2 * (task % span_count);
        const float* queries[QUERIES];
        T* outs[QUERIES];
        i64 seen[QUERIES];
        int count = 0;
        auto flush = [&] {
            const i64 length = *std::max_element(seen, seen + count);
            // An odd number of cache lines apart, so that the rows fall in different cache sets.
            const i64 stride = ((ceil_div(length, KEYS) + 1) | 1) * KEYS;
            float* scores = workspace<float, struct Scores>(QUERIES * stride);
            Pages<T> pages{keys, blocks + tables[span[0]], heads, head, length};
            with_count<QUERIES>(count, [&](auto constant) {
                constexpr int R = decltype(constant)::value;
                score<T, R>(scores, stride, queries, pages);
                float factors[R];
                for (int r = 0; r < R; ++r)
                    factors[r] = soften(scores + r * stride, seen[r], length, scale);
                pages.cache = values;
                mix<T, R>(outs, scores, stride, factors, pages);
            });
            count = 0;
        };
        for (i64 row = span[0]; row < span[0] + span[1]; ++row)
            for (i64 query = head * group; query < (head + 1) * group; ++query) {
                T* to = out + (row * query_heads + query) * dim;
                if (positions[row] < 0) {
                    std::fill_n(to, dim, T{});
                    continue;
                }
                queries[count] = qkv + row * heads.row_width() + query * dim;
                outs[count] = to;
                seen[count] = positions[row] + 1;
                if (++count == QUERIES) flush();
            }
        if (count) flush();
    });
}
