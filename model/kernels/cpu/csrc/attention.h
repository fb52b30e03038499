// Grouped-query attention over the paged KV cache.
//
// Batch invariance. Each score is one chain of multiply-adds in dimension order, and each output is
// one chain in position order, whichever other queries share the tile.
//
// Checks. Both products get one more row, which is the sum of the tile's others, and multiply it by
// the sum of their vectors of keys or of values. So a tile's results must add up to one vector.
#pragma once

#include <utility>

#include "paged_cache.h"

constexpr int TILE_KEYS = 16;
constexpr int TILE_QUERIES = LANES / 2;

// Workspace tags, which all instances of a template share.
struct Queries;
struct Scores;
struct WeightedSums;

// Up to TILE_QUERIES queries of one sequence and KV head.
template <class T>
struct QueryTile {
    int count = 0;
    const float *queries[TILE_QUERIES], *sinks[TILE_QUERIES];
    T* outs[TILE_QUERIES];
    i64 rows[TILE_QUERIES], heads[TILE_QUERIES];
    i64 first_visible[TILE_QUERIES], num_visible[TILE_QUERIES];
};

// What the checks of one tile have found.
struct TileEvidence {
    uint32_t cache_sum = 0;
    bool is_doubtful = false;
};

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
            UNROLL for (int r = 0; r < R; ++r) {
                float* to = scores + r * stride + first + offset;
                UNROLL for (int v = 0; v < V; ++v) store(to + v * LANES, sums[r][v]);
                if constexpr (!CHECKS) continue;
                alarm.strike(to, 2 * tile.heads[r], tile.rows[r], first + offset, TILE_KEYS);
                UNROLL for (int v = 0; v < V; ++v) residue.add(widen(to + v * LANES));
            }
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
    std::fill_n(scores, first_visible, -INFINITE);
    std::fill(scores + num_visible, scores + padded, -INFINITE);
    float factor;
    int turns_left = alarm ? 2 : 1;
    twice(alarm, row, &factor, 1, [&](float* to) {
        Floats maxima = splat(-INFINITE), sums = {};
        for (i64 i = 0; i < padded; i += LANES) {
            Floats next = widen(scores + i);
            maxima = next > maxima ? next : maxima;
        }
        float max_score = maxima[0];
        for (int lane = 1; lane < LANES; ++lane) max_score = std::max(max_score, maxima[lane]);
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
        const float sink_weight = sink ? exponential(splat(*sink - max_score * scale))[0] : 0;
        *to = 1.0f / (lane_sum(sums) + sink_weight);
    });
    return factor;
}

// Computes the outputs of R queries: the values summed with `weights`, times `factors`.
template <bool CHECKS, int R, class C, class T>
void weighted_sum(const QueryTile<T>& tile, float* weights, i64 stride, const float* factors,
                  const Pages<C>& values, const Alarm alarm, TileEvidence& evidence) {
    constexpr int V = 2 * R <= TILE_QUERIES ? 4 : 2;
    const i64 size = values.shape.block_size, head_dim = values.shape.head_dim;
    for (i64 t = 0; CHECKS && t < values.length; t += LANES) {
        Floats sum = {};
        UNROLL for (int r = 0; r < R; ++r) sum += widen(weights + r * stride + t);
        store(weights + R * stride + t, sum);
    }
    const i64 width = ceil_div(head_dim, V * LANES) * V * LANES;
    float* totals = workspace<float, WeightedSums>(R * width);
    Residue residue;
    for (i64 d = 0; d < head_dim; d += V * LANES) {
        Floats sums[R][V] = {}, expected = {};
        auto multiply = [&](auto masked) ALWAYS_INLINE {
            for (i64 index = 0, first = 0; first < values.length; ++index, first += size) {
                const C *page = values.at(index) + d, *ahead = values.prefetch_target(index) + d;
                for (i64 t = 0; t < std::min(size, values.length - first); ++t) {
                    UNROLL for (int v = 0; v < V; ++v)
                        if (v * LANES * sizeof(C) % 64 == 0)
                            __builtin_prefetch(ahead + t * head_dim + v * LANES);
                    add_outer_product<CHECKS, decltype(masked)::value>(
                        sums, expected, page + t * head_dim, head_dim - d,
                        [&](int r) ALWAYS_INLINE { return weights[r * stride + first + t]; });
                }
                if (CHECKS && d + V * LANES >= head_dim)
                    evidence.cache_sum += values.add_up(index, false);
            }
        };
        if (CHECKS && head_dim - d < V * LANES) multiply(std::bool_constant<CHECKS>{});
        else multiply(std::false_type{});
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)
            store(totals + r * width + d + v * LANES, sums[r][v]);
        for (int r = 0; CHECKS && r < R; ++r) {
            float* results = totals + r * width + d;
            alarm.strike(results, 2 * tile.heads[r] + 1, tile.rows[r], d, V * LANES);
            UNROLL for (int v = 0; v < V; ++v) residue.add(widen(results + v * LANES));
        }
        residue.expect(expected);
    }
    for (int r = 0; r < R; ++r)
        write_scaled(tile.outs[r], totals + r * width, head_dim, factors[r],
                     CHECKS ? alarm : Alarm{}, tile.rows[r]);
    evidence.is_doubtful |= CHECKS && residue.is_doubtful(values.length);
}

template <bool CHECKS, class C, class T>
NO_INLINE TileEvidence attend_tile(const QueryTile<T>& tile, Pages<C> pages, const C* values,
                                   float scale, float value_scale, const Alarm alarm) {
    // Rows of scores are an odd number of cache lines apart, so they fall in different cache sets.
    const i64 stride = ((ceil_div(pages.length, TILE_KEYS) + 1) | 1) * TILE_KEYS;
    float* scores = workspace<float, Scores>((TILE_QUERIES + 1) * stride);
    TileEvidence evidence;
    with_constant<TILE_QUERIES>(tile.count, [&](auto constant) {
        constexpr int R = decltype(constant)::value;
        query_key_scores<CHECKS, R>(scores, stride, tile, pages, alarm, evidence);
        float factors[R];
        for (int r = 0; r < R; ++r)
            factors[r] = value_scale * softmax(scores + r * stride, tile.first_visible[r],
                                               tile.num_visible[r], pages.length, scale,
                                               tile.sinks[r], CHECKS ? alarm : Alarm{},
                                               tile.rows[r]);
        pages.cache = values;
        weighted_sum<CHECKS, R>(tile, scores, stride, factors, pages, alarm, evidence);
    });
    return evidence;
}

// Has attend(tile) compute a doubtful tile again, and raises the alarm for outputs that differ.
template <class T, class Attend>
void recompute_tile(const QueryTile<T>& tile, i64 head_dim, const Alarm alarm,
                    const Attend& attend) {
    QueryTile<T> again = tile;
    T* outs = workspace<T, struct Recomputed>(TILE_QUERIES * head_dim);
    for (int r = 0; r < tile.count; ++r) again.outs[r] = outs + r * head_dim;
    attend(again);
    alarm.count_recomputed(tile.count);
    for (int r = 0; r < tile.count; ++r)
        if (!are_same(tile.outs[r], again.outs[r], head_dim)) alarm.raise(tile.rows[r]);
}

// Runs attention with one task for each KV head and query tile. A query tile is (first row, number
// of rows), all of one sequence. Its queries are gathered and computed TILE_QUERIES at a time.
template <class T>
void attend(Guards* guards, T* out, const float* qkv, const void* keys, const void* values,
            const uint32_t* sums, bool is_fp8, float value_scale, const float* sinks,
            const int32_t* last_visible, const int32_t* block_table_offsets,
            const int32_t* block_tables, const int32_t* query_tiles, i64 num_tiles, i64 rows,
            i64 num_heads, i64 num_kv_heads, i64 head_dim, i64 block_size, i64 window, float scale,
            i64* alarms, AlarmWords* words) {
    const AttentionShape shape{num_heads, num_kv_heads, head_dim, block_size};
    const i64 queries_per_kv = num_heads / num_kv_heads;
    const Alarm alarm{alarms, words};
    Guard& guard = guards->begin({out, rows, num_heads * head_dim, queries_per_kv * head_dim});
    pool().run(num_kv_heads * num_tiles, [&](i64 task) {
        const i64 head = task / num_tiles, first_row = query_tiles[2 * (task % num_tiles)];
        const i64 end_row = first_row + query_tiles[2 * (task % num_tiles) + 1];
        i64 checked = last_checked(first_row, last_visible, block_table_offsets) + 1;
        QueryTile<T> tile;
        auto flush = [&](auto type) {
            using C = decltype(type);
            // Keys that no query sees are skipped, in steps that leave every score in its lane.
            const i64 *firsts = tile.first_visible, *ends = tile.num_visible;
            const i64 least = *std::min_element(firsts, firsts + tile.count);
            const i64 most = *std::max_element(ends, ends + tile.count);
            const i64 skipped_blocks = least / (block_size * LANES) * LANES;
            const i64 skipped = skipped_blocks * block_size;
            for (int r = 0; r < tile.count; ++r) {
                tile.first_visible[r] -= skipped;
                tile.num_visible[r] -= skipped;
            }
            const int32_t* table = block_tables + block_table_offsets[first_row] + skipped_blocks;
            const Pages<C> pages{static_cast<const C*>(keys), table, shape, head, most - skipped,
                                 std::max(std::exchange(checked, most), least) - skipped};
            auto run = [&](const QueryTile<T>& own, auto checks) {
                return attend_tile<decltype(checks)::value>(
                    own, pages, static_cast<const C*>(values), scale, value_scale, alarm);
            };
            auto run_unchecked = [&](const QueryTile<T>& own) { run(own, std::false_type{}); };
            if (!alarm) return run_unchecked(tile);
            const uint32_t expected = pages.expected_sum(sums, skipped);
            const TileEvidence evidence = run(tile, std::true_type{});
            if (evidence.cache_sum != expected) alarm.raise(tile.rows[0]);
            if (evidence.is_doubtful) recompute_tile(tile, head_dim, alarm, run_unchecked);
        };
        for (i64 row = first_row; row < end_row; ++row)
            for (i64 query = head * queries_per_kv; query < (head + 1) * queries_per_kv; ++query) {
                T* to = out + (row * num_heads + query) * head_dim;
                const i64 end = last_visible[row] + 1;
                if (!end) {
                    std::fill_n(to, head_dim, T{});
                    continue;
                }
                const int r = tile.count++;
                tile.queries[r] = qkv + row * shape.qkv_size() + query * head_dim;
                tile.sinks[r] = sinks ? sinks + query : nullptr;
                tile.outs[r] = to;
                tile.rows[r] = row;
                tile.heads[r] = query;
                tile.first_visible[r] = window && end > window ? end - window : 0;
                tile.num_visible[r] = end;
                if (tile.count < TILE_QUERIES) continue;
                with_cache_type<T>(is_fp8, flush);
                tile.count = 0;
            }
        if (tile.count) with_cache_type<T>(is_fp8, flush);
        for (i64 row = first_row; row < end_row; ++row) guard.wrote(row, head);
    });
}
