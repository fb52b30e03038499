// Grouped-query attention over the paged KV cache.
//
// Batch invariance. Each score is one chain of multiply-adds in dimension order, and each output is
// one chain in position order, whichever other queries share the tile.
//
// Checks. Both products get one more row, which is the sum of the tile's others, and multiply it by
// the sum of their vectors of keys or of values. So a tile's results must add up to one vector.
#pragma once

#include <utility>

#include "amx.h"
#include "attention_floats.h"
#include "attention_pairs.h"

template <bool CHECKS, class C, class T>
NO_INLINE TileEvidence attend_tile(const QueryTile<T>& tile, Pages<C> pages, const C* values,
                                   float scale, float value_scale, const Alarm alarm) {
    // Rows of scores are an odd number of cache lines apart, so they fall in different cache sets.
    const i64 stride = ((ceil_div(pages.length, TILE_KEYS) + 1) | 1) * TILE_KEYS;
    float* scores = workspace<float, Scores>((TILE_QUERIES + 1) * stride);
    TileEvidence evidence;
    auto run = [&](auto find_scores, auto find_weights, auto add_values) {
        find_scores(scores, stride, tile, pages, alarm, evidence);
        float factors[TILE_QUERIES];
        for (int r = 0; r < tile.count; ++r)
            factors[r] = value_scale * find_weights(scores + r * stride, tile.first_visible[r],
                                                    tile.num_visible[r], pages.length, scale,
                                                    tile.sinks[r], CHECKS ? alarm : Alarm{},
                                                    tile.rows[r]);
        pages.cache = values;
        add_values(tile, scores, stride, factors, pages, alarm, evidence);
    };
    with_constant<TILE_QUERIES>(tile.count, [&](auto constant) {
        constexpr int R = decltype(constant)::value;
#if defined(__AVX512BF16__)
        // The processors that have AMX multiply pairs no faster than floats.
        if constexpr (std::is_same_v<C, bf16>)
            if (!use_amx() && pages.shape.head_dim % 2 == 0)
                return run(paired_scores<CHECKS, R>, paired_softmax,
                           paired_weighted_sum<CHECKS, R>);
#endif
        run(query_key_scores<CHECKS, R, C, T>, softmax, weighted_sum<CHECKS, R, C, T>);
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
            const i64 skipped_blocks = least / (block_size * 2 * LANES) * 2 * LANES;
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
