// The indexer of sparse attention, which selects the cache entries that a row attends to.
#pragma once

#include "mla_attention.h"

// Workspace tags.
struct IndexerQueries;
struct SortKeys;

// Whether a chunk's scores are doubtful, and come out otherwise a second time.
inline bool differ_again(const KeyChunk& chunk, const HeadTile* scores, const HeadTile* queries,
                         i64 count, const Alarm alarm) {
    if (!chunk.doubts(scores, queries, chunk.dim, count)) return false;
    HeadTile again[CHUNK_KEYS];
    chunk.score(again, queries, chunk.dim, count);
    alarm.count_recomputed(1);
    return !are_same(reinterpret_cast<const float*>(scores), reinterpret_cast<float*>(again),
                     count * HEAD_TILE);
}

// Writes each row's `top_k` highest-scoring entries, in ascending position. Ties go to the earlier
// entry. See `MLAKernels.select_entries`.
template <class T>
void select_entries(Guards* guards, int32_t* selected, const T* q, const float* weights,
                    const T* entries, const uint32_t* entry_sums, const int32_t* positions,
                    const int32_t* block_table_offsets, const int32_t* block_tables, i64 rows,
                    i64 heads, i64 dim, i64 weights_stride, i64 ratio, i64 block_size, i64 top_k,
                    i64* alarms, AlarmWords* words) {
    const Alarm alarm{alarms, words};
    const i64 tiles = ceil_div(heads, HEAD_TILE);
    Guard& guard = guards->begin({selected, rows, top_k});
    for (i64 row = 0; row < rows; guard.wrote(row++), selected += top_k) {
        const i64 num_entries = (positions[row] + 1) / ratio;
        if (num_entries <= top_k) {
            std::iota(selected, selected + num_entries, 0);
            continue;
        }
        const PagedEntries<T> paged{entries, entry_sums, block_tables + block_table_offsets[row],
                                    dim, ratio, block_size};
        const i64 before = (last_checked(row, positions, block_table_offsets) + 1) / ratio;
        const i64 checked = before > top_k ? before : 0;  // Or the row before has read none.
        HeadTile* queries = workspace<HeadTile, IndexerQueries>(tiles * dim);
        for (i64 head = 0; head < heads; head += HEAD_TILE)
            transpose(queries + head / HEAD_TILE * dim, q + (row * heads + head) * dim,
                      heads - head, dim);
        i64* sort_keys = workspace<i64, SortKeys>(num_entries);
        pool().run(ceil_div(num_entries, CHUNK_KEYS), [&](i64 task) {
            const i64 first = task * CHUNK_KEYS,
                      count = std::min<i64>(CHUNK_KEYS, num_entries - first);
            const KeyChunk chunk(dim);
            chunk.read(count, [&](i64 k, float* key) {
                if (paged.read(key, first + k, alarm && first + k >= checked)) alarm.raise(row);
            });
            HeadTile scores[CHUNK_KEYS];
            Floats sums[CHUNK_KEYS] = {};
            for (i64 head = 0; head < heads; head += LANES) {
                const int h = head / LANES % 2;
                const HeadTile* own = queries + head / HEAD_TILE * dim;
                if (!h) chunk.score(scores, own, dim, count);
                if (!h && alarm) {
                    const i64 tile_heads = std::min<i64>(HEAD_TILE, heads - head);
                    strike(alarm, scores, row, head, tile_heads, 0, first, count);
                    if (differ_again(chunk, scores, own, count, alarm)) alarm.raise(row);
                }
                twice(alarm, row, sums, count, [&](Floats* to) {
                    const Floats weight =
                        load_masked(weights + row * weights_stride + head, heads - head);
                    for (i64 k = 0; k < count; ++k) {
                        const Floats score = scores[k].half[h];
                        to[k] = madd(score < 0 ? Floats{} : score, weight, sums[k]);
                    }
                });
            }
            float totals[CHUNK_KEYS];
            twice(alarm, row, totals, count, [&](float* to) {
                for (i64 k = 0; k < count; ++k) to[k] = lane_sum(sums[k]) + 0.0f;
            });
            for (i64 k = 0; k < count; ++k) {
                const int32_t bits = load<int32_t>(totals + k);
                // Keys sort by descending score, and then by ascending position.
                sort_keys[first + k] =
                    ~i64(bits ^ ((bits >> 31) & 0x7fffffff)) * (i64(1) << 32) + first + k;
            }
        });
        std::nth_element(sort_keys, sort_keys + top_k, sort_keys + num_entries);
        for (i64 k = 0; k < top_k; ++k) selected[k] = int32_t(sort_keys[k] & 0x7fffffff);
        std::sort(selected, selected + top_k);
    }
}
