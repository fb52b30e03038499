// What the delta rule needs of one head's chunk, where each channel of a key has its own decay. The
// decays then scale the queries and keys themselves, and the rest of the scan sees decays of 1.
#pragma once

#include "key_products.h"

// Does what `multiply_keys` does, with each key j as it has decayed by row t.
inline void multiply_decayed_keys(KeyProducts* products, const ChunkRows& chunk,
                                  const RecurrentShape shape, i64 head, const Alarm alarm,
                                  i64 alarm_row) {
    const i64 at = head * shape.key_dim, decay_at = shape.decay_at(head);
    for (int j = 0; j < chunk.begin; ++j) {
        prefetch_floats(chunk.rows[j] + at, shape.key_dim);
        prefetch_floats(chunk.rows[j] + decay_at, shape.key_dim);
    }
    for (int t = chunk.begin; t < chunk.end; ++t) {
        const float *key = chunk.rows[t] + at, *query = key - shape.keys_size();
        KeyProducts* own = products + (chunk.origin + t) * shape.key_heads;
        twice(alarm, alarm_row, own, 1, [&](KeyProducts* to) {
            Floats by_query[CHUNK] = {}, by_key[CHUNK] = {};
            for_vectors_of(shape.key_dim, [&](i64 i, i64 count) ALWAYS_INLINE {
                const Floats q = load_masked(query + i, count), k = load_masked(key + i, count);
                Floats decay = splat(1);
                for (int j = t; j >= 0; --j) {
                    const Floats other = decay * load_masked(chunk.rows[j] + at + i, count);
                    by_query[j] = madd(q, other, by_query[j]);
                    by_key[j] = madd(k, other, by_key[j]);
                    decay = flushed(decay * load_masked(chunk.rows[j] + decay_at + i, count));
                }
            });
            *to = {};
            for (int j = 0; j <= t; ++j) {
                to->query[j] = tree_sum(by_query[j]);
                to->key[j] = tree_sum(by_key[j]);
            }
        });
    }
}

// Writes the new rows' queries and then their keys, times the decay from the chunk's start.
inline void decay_from_start(float* out, const ChunkRows& chunk, const RecurrentShape shape,
                             i64 head) {
    const i64 dim = shape.key_dim, decay_at = shape.decay_at(head), rows = chunk.end - chunk.begin;
    for_vectors_of(dim, [&](i64 i, i64 count) ALWAYS_INLINE {
        Floats decay = splat(1);
        for (int t = 0; t < chunk.end; ++t) {
            decay = flushed(decay * load_masked(chunk.rows[t] + decay_at + i, count));
            if (t < chunk.begin) continue;
            const float* key = chunk.rows[t] + head * dim + i;
            float* to = out + (t - chunk.begin) * dim + i;
            store_masked(to, decay * load_masked(key - shape.keys_size(), count), count);
            store_masked(to + rows * dim, decay * load_masked(key, count), count);
        }
    });
}

// Writes a whole chunk's keys as they have decayed by its end, and then the whole chunk's decay.
inline void decay_to_end(float* out, const ChunkRows& chunk, const RecurrentShape shape, i64 head) {
    const i64 dim = shape.key_dim, decay_at = shape.decay_at(head);
    for_vectors_of(dim, [&](i64 i, i64 count) ALWAYS_INLINE {
        Floats decay = splat(1);
        for (int j = CHUNK - 1; j >= 0; --j) {
            const Floats key = load_masked(chunk.rows[j] + head * dim + i, count);
            store_masked(out + j * dim + i, decay * key, count);
            decay = flushed(decay * load_masked(chunk.rows[j] + decay_at + i, count));
        }
        store_masked(out + CHUNK * dim + i, decay, count);
    });
}
