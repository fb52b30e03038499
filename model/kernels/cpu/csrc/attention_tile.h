// What attention's two kinds of arithmetic share: a tile of queries, and the checks of its results.
#pragma once

#include "paged_cache.h"

constexpr int TILE_KEYS = 16;
constexpr int TILE_QUERIES = LANES == 8 ? 6 : LANES / 2;  // As many as the registers hold.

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

// Stores one vector of results for each of R queries, in rows `stride` apart, and adds them to the
// residue. They are the scores if `matrix` is 0, and the weighted sums if 1, from `column` on.
template <bool CHECKS, int R, int V, class T>
INLINE void keep_results(float* rows, i64 stride, i64 column, const Floats (&sums)[R][V], int v,
                         const QueryTile<T>& tile, int matrix, const Alarm alarm,
                         Residue& residue) {
    UNROLL for (int r = 0; r < R; ++r) store(rows + r * stride + column, sums[r][v]);
    if constexpr (!CHECKS) return;
    if (__builtin_expect(alarm.words->glitch_bits, 0))
        for (int r = 0; r < R; ++r)
            alarm.strike(rows + r * stride + column, 2 * tile.heads[r] + matrix, tile.rows[r],
                         column, LANES);
    UNROLL for (int r = 0; r < R; ++r) residue.add(widen(rows + r * stride + column));
}

// Scales the weighted sums, whose rows are `width` apart, and ends their check.
template <bool CHECKS, class C, class T>
INLINE void write_outputs(const QueryTile<T>& tile, const float* totals, i64 width,
                          const float* factors, const Pages<C>& values, const Alarm alarm,
                          const Residue& residue, TileEvidence& evidence) {
    for (int r = 0; r < tile.count; ++r)
        write_scaled(tile.outs[r], totals + r * width, values.shape.head_dim, factors[r],
                     CHECKS ? alarm : Alarm{}, tile.rows[r]);
    evidence.is_doubtful |= CHECKS && residue.is_doubtful(values.length);
}

// Hides the scores before `first_visible`, and those from `num_visible` up to `padded`.
INLINE void mask_scores(float* scores, i64 first_visible, i64 num_visible, i64 padded) {
    std::fill_n(scores, first_visible, -INFINITE);
    std::fill(scores + num_visible, scores + padded, -INFINITE);
}

INLINE float largest_score(const float* scores, i64 padded) {
    auto larger = [](Floats a, Floats b) ALWAYS_INLINE { return a > b ? a : b; };
    Floats even = splat(-INFINITE), odd = even;
    i64 i = 0;
    for (; i + 2 * LANES <= padded; i += 2 * LANES)
        even = larger(widen(scores + i), even), odd = larger(widen(scores + i + LANES), odd);
    if (i < padded) even = larger(widen(scores + i), even);
    even = larger(even, odd);
    float largest = even[0];
    for (int lane = 1; lane < LANES; ++lane) largest = std::max(largest, even[lane]);
    return largest;
}

// Returns the factor that normalises weights with that sum, beside any sink.
INLINE float normalizer(float sum, const float* sink, float largest_scaled) {
    return 1.0f / (sum + (sink ? exponential(splat(*sink - largest_scaled))[0] : 0));
}
