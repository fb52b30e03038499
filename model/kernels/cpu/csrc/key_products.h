// The products of each row's query and key with the keys of its chunk, which all the heads of one
// key head share.
#pragma once

#include <algorithm>

#include "recurrent_rows.h"
#include "twice.h"

// For one row t and one key head. Only the entries j <= t have a meaning.
struct KeyProducts {
    float query[CHUNK];  // q_t . k_j
    float key[CHUNK];    // k_t . k_j, for the delta rule
};

// Calls body(first, count) for each vector of `size` values. Only the last may be short.
template <class Body>
INLINE void for_vectors_of(i64 size, const Body& body) {
    i64 i = 0;
    for (; i + LANES <= size; i += LANES) body(i, LANES);
    if (i < size) body(i, size - i);
}

// Fills in `products` for some rows of a chunk. It points at the key head's place in row 0.
template <bool DELTA_RULE>
void multiply_keys(KeyProducts* products, const ChunkRows& chunk, const RecurrentShape shape,
                   i64 key_head, const Alarm alarm, i64 alarm_row) {
    constexpr int KEYS = 4;
    const i64 at = key_head * shape.key_dim;
    for (int j = 0; j < chunk.begin; ++j) prefetch_floats(chunk.rows[j] + at, shape.key_dim);
    for (int t = chunk.begin; t < chunk.end; ++t) {
        const float *key = chunk.rows[t] + at, *query = key - shape.keys_size();
        prefetch_floats(query + 4 * shape.conv_out_size(), shape.key_dim);
        prefetch_floats(key + 4 * shape.conv_out_size(), shape.key_dim);
        auto multiply = [&](KeyProducts& out, int first) {
            const float* others[KEYS];
            UNROLL for (int j = 0; j < KEYS; ++j)
                others[j] = chunk.rows[std::min(first + j, t)] + at;
            Floats by_query[KEYS] = {}, by_key[KEYS] = {};
            for_vectors_of(shape.key_dim, [&](i64 i, i64 count) ALWAYS_INLINE {
                const Floats q = load_masked(query + i, count), k = load_masked(key + i, count);
                UNROLL for (int j = 0; j < KEYS; ++j) {
                    const Floats other = load_masked(others[j] + i, count);
                    by_query[j] = madd(q, other, by_query[j]);
                    if constexpr (DELTA_RULE) by_key[j] = madd(k, other, by_key[j]);
                }
            });
            UNROLL for (int j = 0; j < KEYS; ++j) {
                out.query[first + j] = tree_sum(by_query[j]);
                if constexpr (DELTA_RULE) out.key[first + j] = tree_sum(by_key[j]);
            }
        };
        KeyProducts* own = products + (chunk.origin + t) * shape.key_heads;
        twice(alarm, alarm_row, own, 1, [&](KeyProducts* to) {
            *to = {};
            for (int first = 0; first <= t; first += KEYS) multiply(*to, first);
        });
    }
}
