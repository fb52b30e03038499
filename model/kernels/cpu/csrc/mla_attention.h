// Latent attention, in which all heads share each cached entry as both key and value. See
// `MLAKernels.attend`.
//
// Vector lanes run across heads, so no sum crosses lanes. Each row lists its own keys, first the
// sliding window and then the cache entries, and runs an online softmax over fixed chunks of that
// list. So a row's bits do not depend on the batch.
#pragma once

#include "mla_cache.h"

constexpr int HEAD_TILE = 2 * LANES;
constexpr int REGISTER_ROWS = 6;
constexpr int CHUNK_KEYS = 4 * REGISTER_ROWS;

// One value for each of HEAD_TILE heads.
struct HeadTile {
    Floats half[2];
};

// The micro-kernel of both QK^T and PV. For each r below REGISTER_ROWS, it adds to sums[r] the sum
// over i of a[i] * b[i * stride + r * row_stride].
INLINE void accumulate(HeadTile* sums, const HeadTile* a, i64 count, const float* b, i64 stride,
                       i64 row_stride) {
    Floats low[REGISTER_ROWS], high[REGISTER_ROWS];
    UNROLL for (int r = 0; r < REGISTER_ROWS; ++r)
        low[r] = sums[r].half[0], high[r] = sums[r].half[1];
    for (i64 i = 0; i < count; ++i, b += stride)
        UNROLL for (int r = 0; r < REGISTER_ROWS; ++r) {
            const Floats factor = splat(b[r * row_stride]);
            low[r] = madd(a[i].half[0], factor, low[r]);
            high[r] = madd(a[i].half[1], factor, high[r]);
        }
    UNROLL for (int r = 0; r < REGISTER_ROWS; ++r) sums[r] = {low[r], high[r]};
}

// Transposes `count` heads of `dim` values so that heads run across lanes. Unused lanes are zero.
template <class T>
void transpose(HeadTile* out, const T* heads, i64 count, i64 dim) {
    std::fill_n(out, dim, HeadTile{});
    for (i64 head = 0; head < std::min<i64>(count, HEAD_TILE); ++head)
        for (i64 d = 0; d < dim; ++d)
            reinterpret_cast<float*>(out + d)[head] = to_float(heads[head * dim + d]);
}

// Up to CHUNK_KEYS keys, converted to float32 and padded with zeros.
struct KeyChunk {
    i64 dim, stride;
    float* keys;

    explicit KeyChunk(i64 dim)
        : dim(dim),
          stride(dim + LANES + REGISTER_ROWS),
          keys(workspace<float, KeyChunk>(CHUNK_KEYS * stride)) {}

    // Has copy(k, to) write each of the first `count` keys.
    template <class Copy>
    void read(i64 count, const Copy& copy) const {
        for (i64 k = 0; k < CHUNK_KEYS; ++k) {
            float* to = keys + k * stride;
            if (k < count) copy(k, to);
            std::fill(to + (k < count ? dim : 0), to + stride, 0.0f);
        }
    }

    // The queries meet the last `query_dim` values of each key.
    void score(HeadTile* scores, const HeadTile* queries, i64 query_dim, i64 count) const {
        std::fill_n(scores, CHUNK_KEYS, HeadTile{});
        for (i64 k = 0; k < count; k += REGISTER_ROWS)
            accumulate(scores + k, queries, query_dim, keys + k * stride + dim - query_dim, 1,
                       stride);
    }

    // Whether the `scores` fail to add up to the queries' product with the sum of the keys.
    bool doubts(const HeadTile* scores, const HeadTile* queries, i64 query_dim, i64 count) const {
        Residue residue;
        Floats expected[2] = {};
        for (i64 first = 0; first < query_dim; first += LANES) {
            Floats sum = {}, own[2] = {};
            UNROLL for (i64 k = 0; k < CHUNK_KEYS; ++k)
                sum += widen(keys + k * stride + dim - query_dim + first);
            for (i64 d = first; d < std::min(first + LANES, query_dim); ++d)
                UNROLL for (int h = 0; h < 2; ++h)
                    own[h] = madd(queries[d].half[h], splat(sum[d - first]), own[h]);
            UNROLL for (int h = 0; h < 2; ++h) expected[h] += own[h];
        }
        for (int h = 0; h < 2; ++h) {
            for (i64 k = 0; k < count; ++k) residue.add(scores[k].half[h]);
            residue.expect(expected[h]);
        }
        return residue.is_doubtful(query_dim);
    }

    // Returns the sum of a key's first `count` values.
    float add_up(i64 k, i64 count) const {
        Floats sum = {};
        i64 d = 0;
        for (; d + LANES <= count; d += LANES) sum += widen(keys + k * stride + d);
        return tree_sum(sum + first_lanes(widen(keys + k * stride + d), count - d));
    }
};

// Applies any glitch to `count` results of a tile's heads. A head's first product is its scores.
INLINE void strike(const Alarm alarm, HeadTile* results, i64 row, i64 head, i64 heads, int product,
                   i64 first, i64 count) {
    for (i64 h = 0; alarm.words->glitch_bits && h < heads; ++h)
        alarm.strike(reinterpret_cast<float*>(results) + h, 2 * (head + h) + product, row, first,
                     count, HEAD_TILE);
}

template <class T>
INLINE void copy_key(float* to, const T* from, i64 dim) {
    for (i64 d = 0; d < dim; ++d) to[d] = to_float(from[d]);
}

// This may write past `dim`, into a `KeyChunk`'s padding.
INLINE void copy_key(float* to, const e4m3* from, i64 dim) {
    i64 d = 0;
    for (; d + LANES <= dim; d += LANES) store(to + d, widen(from + d));
    e4m3 rest[LANES] = {};
    std::copy(from + d, from + dim, rest);
    store(to + d, widen(rest));
}

// Looks up one sequence's cache entries through its block table.
template <class T>
struct PagedEntries {
    const T* entries;
    const uint32_t* sums;
    const int32_t* block_table;
    i64 dim, ratio, block_size;

    // Copies an entry. If it `checks`, it returns whether the entry differs from its sum.
    bool read(float* to, i64 entry, bool checks) const {
        const i64 last = (entry + 1) * ratio - 1;
        const i64 at = entry_index(block_table[last / block_size], last, block_size, ratio);
        copy_key(to, entries + at * dim, dim);
        return checks && sums[at] != sum_of(entries + at * dim, dim) + salt(entry);
    }
};

// Some heads of one row.
template <class T>
struct LatentTask {
    const T* queries;
    const float* sinks;
    i64 row, head, heads, query_dim, value_dim, dim, num_keys;
    float scale;
};

// An online softmax, with the weights of its last chunk of keys.
struct RunningSoftmax {
    HeadTile largest, denominator, rescale, weights[CHUNK_KEYS];

    // Writes what it is after `count` more scores to `next`, which may be itself.
    void advance(RunningSoftmax& next, const HeadTile* scores, i64 count, float scale) const {
        for (int h = 0; h < 2; ++h) {
            Floats new_max = largest.half[h];
            for (i64 k = 0; k < count; ++k) {
                const Floats score = scores[k].half[h] * scale;
                new_max = score > new_max ? score : new_max;
            }
            next.rescale.half[h] = exponential(largest.half[h] - new_max);
            Floats sum = denominator.half[h] * next.rescale.half[h];
            for (i64 k = 0; k < count; ++k)
                sum += next.weights[k].half[h] = exponential(scores[k].half[h] * scale - new_max);
            next.largest.half[h] = new_max;
            next.denominator.half[h] = sum;
        }
        std::fill(next.weights + count, next.weights + CHUNK_KEYS, HeadTile{});
    }
};

// Workspace tags.
struct AttentionScratch;
struct RecomputedHeads;

// Attends to the keys that read_key(index, to) gives. Returns whether its products are doubtful.
template <class T, class ReadKey>
bool attend_heads(T* out, const LatentTask<T>& task, const ReadKey& read_key, const Alarm alarm) {
    const i64 value_dim = task.value_dim;
    HeadTile* queries = workspace<HeadTile, AttentionScratch>(task.dim + value_dim + REGISTER_ROWS);
    HeadTile *totals = queries + task.dim, scores[CHUNK_KEYS];
    RunningSoftmax softmax;
    HeadTile expected = {};  // What each head's totals add up to.
    bool is_doubtful = false;
    transpose(queries, task.queries, task.heads, task.query_dim);
    std::fill_n(totals, value_dim + REGISTER_ROWS, HeadTile{});
    for (int h = 0; h < 2; ++h) {
        softmax.largest.half[h] = splat(-INFINITE);
        if (task.sinks)
            softmax.largest.half[h] = load_masked(task.sinks + h * LANES, task.heads - h * LANES);
        softmax.denominator.half[h] = splat(task.sinks ? 1 : 0);
    }
    const KeyChunk chunk(task.dim);
    for (i64 first = 0; first < task.num_keys; first += CHUNK_KEYS) {
        const i64 count = std::min<i64>(CHUNK_KEYS, task.num_keys - first);
        chunk.read(count, [&](i64 k, float* key) { read_key(first + k, key); });
        chunk.score(scores, queries, task.query_dim, count);
        if (alarm) {
            strike(alarm, scores, task.row, task.head, task.heads, 0, first, count);
            is_doubtful |= chunk.doubts(scores, queries, task.query_dim, count);
        }
        twice(alarm, task.row, &softmax, 1,
              [&](RunningSoftmax* to) { softmax.advance(*to, scores, count, task.scale); });
        for (int h = 0; h < 2; ++h) {
            const Floats rescale = softmax.rescale.half[h];
            for (i64 d = 0; d < value_dim; ++d) totals[d].half[h] *= rescale;
            forget_memory();  // The two must not share a register that a fault could change.
            expected.half[h] *= softmax.rescale.half[h];
        }
        for (i64 d = 0; d < value_dim; d += REGISTER_ROWS)
            accumulate(totals + d, softmax.weights, count, chunk.keys + d, chunk.stride, 1);
        for (i64 k = 0; alarm && k < count; ++k) {
            const Floats sum = splat(chunk.add_up(k, value_dim));
            for (int h = 0; h < 2; ++h)
                expected.half[h] = madd(softmax.weights[k].half[h], sum, expected.half[h]);
        }
    }
    if (alarm) {
        strike(alarm, totals, task.row, task.head, task.heads, 1, 0, value_dim);
        Residue residue;
        for (int h = 0; h < 2; ++h) {  // Unused lanes would only widen the tolerance.
            auto used = [&](Floats values) { return first_lanes(values, task.heads - h * LANES); };
            for (i64 d = 0; d < value_dim; ++d) residue.add(used(totals[d].half[h]));
            residue.expect(used(expected.half[h]));
        }
        is_doubtful |= residue.is_doubtful(task.num_keys + value_dim);
    }
    twice(alarm, task.row, out, task.heads * value_dim, [&](T* to) {
        for (i64 d = 0; d < value_dim; ++d) {
            T result[HEAD_TILE];
            for (int h = 0; h < 2; ++h)
                store_narrowed(result + h * LANES, totals[d].half[h] / softmax.denominator.half[h],
                               LANES);
            for (i64 h = 0; h < task.heads; ++h) to[h * value_dim + d] = result[h];
        }
    });
    return is_doubtful;
}

// Runs attention with one task for each row and tile of heads. A row sees the `selected` entries if
// those are given, and otherwise its last `max_entries`. A window has `kv_heads` entries of `dim`
// values for each position, and a tile's heads all belong to one of them.
template <class T>
void mla_attend(Guards* guards, T* out, const T* q, const float* sinks, const int32_t* positions,
                const int32_t* block_table_offsets, const int32_t* block_tables, i64 rows,
                i64 heads, i64 query_dim, i64 value_dim, i64 kv_heads, i64 dim, float scale,
                const void* entries, const uint32_t* sums, bool is_fp8, i64 ratio, i64 block_size,
                const int32_t* selected, i64 max_entries, i64 pool_size, const T* step_rows,
                const T* rings, i64 window_size, const int32_t* sequence_ids,
                const SequenceInfo* sequences, const int32_t* initial_states, i64* alarms,
                AlarmWords* words) {
    const i64 group = heads / kv_heads, tiles = ceil_div(group, HEAD_TILE);
    const Alarm alarm{alarms, words};
    Guard& guard = guards->begin({out, rows, heads * value_dim, value_dim});
    pool().run(rows * kv_heads * tiles, [=, &guard](i64 task) {
        const i64 row = task / tiles / kv_heads, kv_head = task / tiles % kv_heads;
        const i64 head = kv_head * group + task % tiles * HEAD_TILE, position = positions[row];
        const i64 tile_heads = std::min<i64>(HEAD_TILE, (kv_head + 1) * group - head);
        T* to = out + (row * heads + head) * value_dim;
        if (position < 0) return (void)std::fill_n(to, tile_heads * value_dim, T{});
        const i64 window_keys = std::min(window_size, position + 1),
                  num_entries = entries ? (position + 1) / ratio : 0;
        const i64 num_pools = num_entries / pool_size, listed = std::min(num_pools, max_entries);
        const i64 entry_keys = listed * pool_size + num_entries % pool_size;
        // Rows select different entries, so each checks all of its own.
        const i64 checked =
            selected ? 0 : (last_checked(row, positions, block_table_offsets) + 1) / ratio;
        auto read_key = [&](i64 index, float* key) {
            if (index < window_keys) {
                const RecentRows<T> recent(step_rows, rings, sequences[sequence_ids[row]],
                                           initial_states[sequence_ids[row]], window_size,
                                           kv_heads * dim, kv_heads * dim);
                const T* entries_of_position = recent[position + 1 - window_keys + index];
                return copy_key(key, entries_of_position + kv_head * dim, dim);
            }
            i64 entry = num_entries - entry_keys + index - window_keys;
            if (const i64 nth = (index - window_keys) / pool_size; selected && nth < listed) {
                // A damaged list must give a wrong entry, and no crash.
                const i64 own = std::clamp<i64>(selected[row * max_entries + nth], 0, num_pools - 1);
                entry = own * pool_size + (index - window_keys) % pool_size;
            }
            with_cache_type<T>(is_fp8, [&](auto type) {
                using C = decltype(type);
                const PagedEntries<C> paged{static_cast<const C*>(entries), sums,
                                            block_tables + block_table_offsets[row], dim, ratio,
                                            block_size};
                if (paged.read(key, entry, alarm && !head && entry >= checked)) alarm.raise(row);
            });
        };
        const LatentTask<T> own{q + (row * heads + head) * query_dim,
                                sinks ? sinks + head : nullptr,
                                row, head, tile_heads, query_dim, value_dim, dim,
                                window_keys + entry_keys, scale};
        const bool is_doubtful = attend_heads(to, own, read_key, alarm);
        for (i64 h = head; h < head + tile_heads; ++h) guard.wrote(row, h);
        if (!is_doubtful) return;
        T* again = workspace<T, RecomputedHeads>(tile_heads * value_dim);
        attend_heads(again, own, read_key, {});
        alarm.count_recomputed(tile_heads);
        if (!are_same(to, again, tile_heads * value_dim)) alarm.raise(row);
    });
}
