// Attention's products and softmax in float32, for any processor and any type of cache.
#pragma once

#include "attention_tile.h"

constexpr i64 SPAN_KEYS = 64;

// Adds to `sums` the products of R factors with V vectors. If it CHECKS, it adds the product of one
// more factor with their sum to `expected`. If MASKED, only the first `width` values count.
template <bool CHECKS, bool MASKED, int R, int V, class C, class Factor>
INLINE void add_outer_product(Floats (&sums)[R][V], Floats& expected, const C* from, i64 width,
                              const Factor& factor) {
    Floats values[V];
    UNROLL for (int v = 0; v < V; ++v) {
        values[v] = widen(from + v * LANES);
        if constexpr (MASKED) values[v] = first_lanes(values[v], width - v * LANES);
    }
    UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)
        sums[r][v] = madd(values[v], splat(factor(r)), sums[r][v]);
    if constexpr (CHECKS) {
        UNROLL for (int v = 1; v < V; ++v) values[0] += values[v];
        expected = madd(values[0], splat(factor(R)), expected);
    }
}

// Computes the dot products of R queries with all keys. Rows of `scores` are `stride` apart.
template <bool CHECKS, int R, class C, class T>
void query_key_scores(float* scores, i64 stride, const QueryTile<T>& tile, const Pages<C>& keys,
                      const Alarm alarm, TileEvidence& evidence) {
    constexpr int V = TILE_KEYS / LANES;
    const i64 size = keys.shape.block_size, head_dim = keys.shape.head_dim;
    // Side by side, one address reaches them all.
    auto* queries =
        reinterpret_cast<float(*)[R + 1]>(workspace<float, Queries>(head_dim * (R + 1)));
    for (i64 d = 0; d < head_dim; ++d) {
        float sum = 0;
        UNROLL for (int r = 0; r < R; ++r) sum += queries[d][r] = tile.queries[r][d];
        queries[d][R] = sum;
    }
    Residue residue;
    for (i64 index = 0, first = 0; first < keys.length; ++index, first += size) {
        const C *page = keys.at(index), *ahead = keys.prefetch_target(index);
        const i64 count = std::min(size, keys.length - first);
        for (i64 offset = 0; offset < count; offset += TILE_KEYS) {
            Floats sums[R][V] = {}, expected = {};
            auto multiply = [&](auto masked) ALWAYS_INLINE {
                for (i64 d = 0; d < head_dim; ++d) {
                    __builtin_prefetch(ahead + d * size + offset);
                    add_outer_product<CHECKS, decltype(masked)::value>(
                        sums, expected, page + d * size + offset, count - offset,
                        [&](int r) ALWAYS_INLINE { return queries[d][r]; });
                }
            };
            if (CHECKS && count - offset < TILE_KEYS) multiply(std::bool_constant<CHECKS>{});
            else multiply(std::false_type{});
            UNROLL for (int v = 0; v < V; ++v)
                keep_results<CHECKS>(scores, stride, first + offset + v * LANES, sums, v, tile, 0,
                                     alarm, residue);
            residue.expect(expected);
        }
        if constexpr (CHECKS) evidence.cache_sum += keys.add_up(index, true);
    }
    evidence.is_doubtful |= CHECKS && residue.is_doubtful(head_dim);
}

// Turns the scores from `first_visible` up to `num_visible` into unnormalised softmax weights, and
// the rest, up to `length`, into zeros. Returns the factor that normalises them. With an alarm it
// comes out of every weight twice.
inline NO_INLINE float softmax(float* scores, i64 first_visible, i64 num_visible, i64 length,
                               float scale, const float* sink, const Alarm alarm, i64 row) {
    const i64 padded = ceil_div(length, LANES) * LANES;
    mask_scores(scores, first_visible, num_visible, padded);
    float factor;
    int turns_left = alarm ? 2 : 1;
    twice(alarm, row, &factor, 1, [&](float* to) {
        const float max_score = largest_score(scores, padded);
        Floats sums = {};
        const bool is_last = !--turns_left;
        auto weigh = [&](i64 first, auto vectors) ALWAYS_INLINE {
            constexpr int N = decltype(vectors)::value;
            Floats weights[N];
            UNROLL for (int i = 0; i < N; ++i)
                weights[i] = (widen(scores + first + i * LANES) - max_score) * scale;
            exponentiate(weights);
            UNROLL for (int i = 0; i < N; ++i) {
                if (is_last) store(scores + first + i * LANES, weights[i]);
                sums += weights[i];
            }
        };
        i64 i = 0;
        for (; i + 4 * LANES <= padded; i += 4 * LANES) weigh(i, std::integral_constant<int, 4>{});
        for (; i < padded; i += LANES) weigh(i, std::integral_constant<int, 1>{});
        *to = normalizer(lane_sum(sums), sink, max_score * scale);
    });
    return factor;
}

// Computes the outputs of R queries: the values summed with `weights`, times `factors`.
template <bool CHECKS, int R, class C, class T>
void weighted_sum(const QueryTile<T>& tile, float* weights, i64 stride, const float* factors,
                  const Pages<C>& values, const Alarm alarm, TileEvidence& evidence) {
    constexpr int V = 4 * R <= LANES ? 4 : 2;
    const i64 size = values.shape.block_size, head_dim = values.shape.head_dim;
    for (i64 t = 0; CHECKS && t < values.length; t += LANES) {
        Floats sum = {};
        UNROLL for (int r = 0; r < R; ++r) sum += widen(weights + r * stride + t);
        store(weights + R * stride + t, sum);
    }
    const i64 width = ceil_div(head_dim, V * LANES) * V * LANES;
    float* totals = workspace<float, WeightedSums>((R + 1) * width);
    std::fill_n(totals, (R + 1) * width, 0.0f);
    // A head takes several passes, so all go over a few pages while those are in the first cache.
    const i64 pages = ceil_div(values.length, size), span = ceil_div(SPAN_KEYS, size);
    Residue residue;
    for (i64 begin = 0; begin < pages; begin += span) {
        const i64 end = std::min(begin + span, pages);
        for (i64 d = 0; d < head_dim; d += V * LANES) {
            Floats sums[R][V], expected = widen(totals + R * width + d);
            UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)
                sums[r][v] = widen(totals + r * width + d + v * LANES);
            auto multiply = [&](auto masked) ALWAYS_INLINE {
                for (i64 index = begin; index < end; ++index) {
                    const C* page = values.at(index) + d;
                    const C* ahead = values.prefetch_target(index, span) + d;
                    const float* own = weights + index * size;
                    for (i64 t = 0; t < std::min(size, values.length - index * size); ++t) {
                        UNROLL for (int v = 0; v < V; ++v)
                            if (v * LANES * sizeof(C) % 64 == 0)
                                __builtin_prefetch(ahead + t * head_dim + v * LANES);
                        add_outer_product<CHECKS, decltype(masked)::value>(
                            sums, expected, page + t * head_dim, head_dim - d,
                            [&](int r) ALWAYS_INLINE { return own[r * stride + t]; });
                    }
                }
            };
            if (CHECKS && head_dim - d < V * LANES) multiply(std::bool_constant<CHECKS>{});
            else multiply(std::false_type{});
            if (end < pages) {
                store(totals + R * width + d, expected);
                UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)
                    store(totals + r * width + d + v * LANES, sums[r][v]);
                continue;
            }
            UNROLL for (int v = 0; v < V; ++v)
                keep_results<CHECKS>(totals, width, d + v * LANES, sums, v, tile, 1, alarm,
                                     residue);
            residue.expect(expected);
        }
        for (i64 index = begin; CHECKS && index < end; ++index)
            evidence.cache_sum += values.add_up(index, false);
    }
    write_outputs<CHECKS>(tile, totals, width, factors, values, alarm, residue, evidence);
}
