// Grouped-query attention over the paged KV cache.
//
// Layout. A page is one KV head's part of one block. Keys are stored [head_dim, block_size] and
// values [block_size, head_dim], so neither QK^T nor PV needs a sum across vector lanes. Loads may
// run past the end of a short block or head, into lanes that are discarded. The cache ends with
// slack for that.
//
// Batch invariance. Each score is one chain of multiply-adds in dimension order, and each output is
// one chain in position order, whichever other queries share the tile.
#pragma once

#include "fp8_cache.h"
#include "rowwise.h"

constexpr int TILE_KEYS = 16;
constexpr int TILE_QUERIES = LANES / 2;
constexpr float MAX_CACHED_VALUE = 3.3e38f;  // As in reference/ops.py.

struct AttentionShape {
    i64 num_heads, num_kv_heads, head_dim, block_size;

    i64 qkv_size() const { return (num_heads + 2 * num_kv_heads) * head_dim; }
    i64 page(i64 block, i64 head) const {
        return (block * num_kv_heads + head) * head_dim * block_size;
    }
};

// Applies the optional RMS norm to one head, and then RoPE to its first 2 * `half` values.
inline void norm_and_rope(float* __restrict x, const float* __restrict norm,
                          const float* __restrict cos_sin, i64 head_dim, i64 half, float eps) {
    if (norm) {
        const float factor = inverse_rms(x, head_dim, eps);
        for (i64 i = 0; i < head_dim; ++i) x[i] = x[i] * factor * norm[i];
    }
    for (i64 i = 0; i < half; ++i) {
        const float a = x[i], b = x[half + i], cos = cos_sin[i], sin = cos_sin[half + i];
        x[i] = a * cos - b * sin;
        x[half + i] = b * cos + a * sin;
    }
}

// Normalises and rotates queries and keys in place, and writes keys and values to their cache
// slots. See `Kernels.store_kv`.
template <class T>
void store_kv(float* qkv, void* keys, void* values, bool is_fp8, float key_scale, float value_scale,
              const float* rotary, const float* q_norm, const float* k_norm,
              const int32_t* positions, const int32_t* slot_mapping, i64 rows, i64 num_heads,
              i64 num_kv_heads, i64 head_dim, i64 block_size, i64 rotary_dim, float eps) {
    const AttentionShape shape{num_heads, num_kv_heads, head_dim, block_size};
    for_rows(rows, [=](i64 row) {
        if (positions[row] < 0) return;
        float* x = qkv + row * shape.qkv_size();
        const float* cos_sin = rotary + positions[row] * rotary_dim;
        for (i64 head = 0; head < num_heads + num_kv_heads; ++head)
            norm_and_rope(x + head * head_dim, head < num_heads ? q_norm : k_norm, cos_sin,
                          head_dim, rotary_dim / 2, eps);
        const i64 block = slot_mapping[row] / block_size, offset = slot_mapping[row] % block_size;
        for (i64 head = 0; head < num_kv_heads; ++head) {
            const float* key = x + (num_heads + head) * head_dim;
            const float* value = key + num_kv_heads * head_dim;
            const i64 page = shape.page(block, head);
            auto is_finite = [=](i64 d) { return std::fabs(value[d]) < MAX_CACHED_VALUE; };
            with_cache_type<T>(is_fp8, [&](auto type) {
                using C = decltype(type);
                for (i64 d = 0; d < head_dim; ++d)
                    static_cast<C*>(keys)[page + d * block_size + offset] =
                        narrow<C>(is_finite(d) ? key[d] / key_scale : NAN);
                for (i64 d = 0; d < head_dim; ++d)
                    static_cast<C*>(values)[page + offset * head_dim + d] =
                        narrow<C>(is_finite(d) ? value[d] / value_scale : 0);
            });
        }
    });
}

// One sequence's pages of keys or of values, for one KV head.
template <class T>
struct Pages {
    const T* cache;
    const int32_t* block_table;
    AttentionShape shape;
    i64 head, length;

    const T* at(i64 index) const { return cache + shape.page(block_table[index], head); }
    const T* prefetch_target(i64 index) const {
        return at(std::min(index + 2, (length - 1) / shape.block_size));
    }
};

// Computes the dot products of R queries with all keys. Rows of `scores` are `stride` apart.
template <class T, int R>
void query_key_scores(float* scores, i64 stride, const float* const* queries,
                      const Pages<T>& keys) {
    constexpr int V = TILE_KEYS / LANES;
    const i64 size = keys.shape.block_size, head_dim = keys.shape.head_dim;
    for (i64 index = 0, first = 0; first < keys.length; ++index, first += size) {
        const T *page = keys.at(index), *ahead = keys.prefetch_target(index);
        for (i64 offset = 0; offset < size && first + offset < keys.length; offset += TILE_KEYS) {
            Floats sums[R][V] = {};
            for (i64 d = 0; d < head_dim; ++d) {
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

// Turns the scores from `first_visible` up to `num_visible` into unnormalised softmax weights, and
// the rest, up to `length`, into zeros. Returns the factor that normalises them.
inline float softmax(float* scores, i64 first_visible, i64 num_visible, i64 length, float scale,
                     const float* sink) {
    const i64 padded = ceil_div(length, LANES) * LANES;
    std::fill_n(scores, first_visible, -INFINITE);
    std::fill(scores + num_visible, scores + padded, -INFINITE);
    Floats maxima = splat(-INFINITE), sums = {};
    for (i64 i = 0; i < padded; i += LANES) {
        Floats next = widen(scores + i);
        maxima = next > maxima ? next : maxima;
    }
    float max_score = maxima[0];
    for (int lane = 1; lane < LANES; ++lane) max_score = std::max(max_score, maxima[lane]);
    for (i64 i = 0; i < padded; i += LANES) {
        Floats weights = exponential((widen(scores + i) - max_score) * scale);
        store(scores + i, weights);
        sums += weights;
    }
    const float sink_weight = sink ? exponential(splat(*sink - max_score * scale))[0] : 0;
    return 1.0f / (lane_sum(sums) + sink_weight);
}

// Computes the outputs of R queries: the values summed with `weights`, times `factors`.
template <class C, int R, class T>
void weighted_sum(T* const* outs, const float* weights, i64 stride, const float* factors,
                  const Pages<C>& values) {
    constexpr int V = 2 * R <= TILE_QUERIES ? 4 : 2;
    const i64 size = values.shape.block_size, head_dim = values.shape.head_dim;
    for (i64 d = 0; d < head_dim; d += V * LANES) {
        Floats sums[R][V] = {};
        for (i64 index = 0, first = 0; first < values.length; ++index, first += size) {
            const C *page = values.at(index) + d, *ahead = values.prefetch_target(index) + d;
            for (i64 t = 0; t < std::min(size, values.length - first); ++t) {
                Floats value[V];
                UNROLL for (int v = 0; v < V; ++v) {
                    if (v * LANES * sizeof(C) % 64 == 0)
                        __builtin_prefetch(ahead + t * head_dim + v * LANES);
                    value[v] = widen(page + t * head_dim + v * LANES);
                }
                UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)
                    sums[r][v] = madd(value[v], splat(weights[r * stride + first + t]), sums[r][v]);
            }
        }
        float results[R][V * LANES];
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)
            store(results[r] + v * LANES, sums[r][v] * factors[r]);
        for (int r = 0; r < R; ++r)
            for (i64 i = 0; i < std::min<i64>(V * LANES, head_dim - d); ++i)
                outs[r][d + i] = narrow<T>(results[r][i]);
    }
}

// Runs attention with one task for each KV head and query tile. A query tile is (first row, number
// of rows), all of one sequence. Its queries are gathered and computed TILE_QUERIES at a time.
template <class T>
void attend(T* out, const float* qkv, const void* keys, const void* values, bool is_fp8,
            float value_scale, const float* sinks, const int32_t* last_visible,
            const int32_t* block_table_offsets, const int32_t* block_tables,
            const int32_t* query_tiles, i64 num_tiles, i64 num_heads, i64 num_kv_heads,
            i64 head_dim, i64 block_size, i64 window, float scale) {
    const AttentionShape shape{num_heads, num_kv_heads, head_dim, block_size};
    const i64 queries_per_kv = num_heads / num_kv_heads;
    pool().run(num_kv_heads * num_tiles, [&](i64 task) {
        const i64 head = task / num_tiles;
        const int32_t* tile = query_tiles + 2 * (task % num_tiles);
        const float *queries[TILE_QUERIES], *query_sinks[TILE_QUERIES];
        T* outs[TILE_QUERIES];
        i64 num_visible[TILE_QUERIES];
        int count = 0;
        auto flush = [&] {
            auto first_visible = [=](i64 end) { return window && end > window ? end - window : 0; };
            // Keys that no query sees are skipped, in steps that leave every score in its lane.
            const auto [least, most] = std::minmax_element(num_visible, num_visible + count);
            const i64 skipped_blocks = first_visible(*least) / (block_size * LANES) * LANES;
            const i64 skipped = skipped_blocks * block_size, length = *most - skipped;
            // Rows of scores are an odd number of cache lines apart, so they fall in different
            // cache sets.
            const i64 stride = ((ceil_div(length, TILE_KEYS) + 1) | 1) * TILE_KEYS;
            float* scores = workspace<float, struct Scores>(TILE_QUERIES * stride);
            const int32_t* table = block_tables + block_table_offsets[tile[0]] + skipped_blocks;
            with_cache_type<T>(is_fp8, [&](auto type) {
                using C = decltype(type);
                Pages<C> pages{static_cast<const C*>(keys), table, shape, head, length};
                with_constant<TILE_QUERIES>(count, [&](auto constant) {
                    constexpr int R = decltype(constant)::value;
                    query_key_scores<C, R>(scores, stride, queries, pages);
                    float factors[R];
                    for (int r = 0; r < R; ++r)
                        factors[r] =
                            value_scale *
                            softmax(scores + r * stride, first_visible(num_visible[r]) - skipped,
                                    num_visible[r] - skipped, length, scale, query_sinks[r]);
                    pages.cache = static_cast<const C*>(values);
                    weighted_sum<C, R>(outs, scores, stride, factors, pages);
                });
            });
            count = 0;
        };
        for (i64 row = tile[0]; row < tile[0] + tile[1]; ++row)
            for (i64 query = head * queries_per_kv; query < (head + 1) * queries_per_kv; ++query) {
                T* to = out + (row * num_heads + query) * head_dim;
                if (last_visible[row] < 0) {
                    std::fill_n(to, head_dim, T{});
                    continue;
                }
                queries[count] = qkv + row * shape.qkv_size() + query * head_dim;
                query_sinks[count] = sinks ? sinks + query : nullptr;
                outs[count] = to;
                num_visible[count] = last_visible[row] + 1;
                if (++count == TILE_QUERIES) flush();
            }
        if (count) flush();
    });
}
