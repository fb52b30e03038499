// The rows that a recurrent layer's convolution hands to its scan, and how they fall into chunks.
#pragma once

#include "recurrent_metadata.h"
#include "simd.h"

constexpr int CHUNK = 16;  // Mirrors `SCAN_CHUNK` in types.py.

// A smaller product of decays counts as 0, because many processors are slow on subnormal numbers.
constexpr float MIN_DECAY = 0x1p-64f;

INLINE Floats flushed(Floats decay) { return decay < MIN_DECAY ? Floats{} : decay; }

// A row of the convolution's output is queries, keys, values, decays, and each head's update
// rate. A state's open chunk has the same rows without their queries.
struct RecurrentShape {
    i64 key_heads, key_dim, heads, value_dim, decays;

    i64 keys_size() const { return key_heads * key_dim; }
    i64 values_size() const { return heads * value_dim; }
    i64 channels() const { return 2 * keys_size() + values_size(); }
    i64 conv_out_size() const { return channels() + decays + heads; }
    bool decays_by_channel() const { return decays > heads; }
    // This counts from a row's keys.
    i64 decay_at(i64 head) const { return keys_size() + values_size() + head * (decays / heads); }
    i64 chunk_row_size() const { return conv_out_size() - keys_size(); }
};

// Rows [begin, end) of one chunk, which are computed together. Index 0 is the chunk's start.
struct ChunkRows {
    int begin, end;
    i64 origin;  // Index t is row origin + t of the step, if it is in the step at all.
    float* rows[CHUNK];  // Where the keys of each row before `end` start.
};

// One sequence's rows: those of this step, and before them those of its state's open chunk.
struct SequenceRows {
    const RecurrentShape& shape;
    const SequenceInfo& info;
    float *conv_out, *open_chunk;

    // Returns the step's rows from `row` on, up to `limit` or the end of the chunk.
    ChunkRows chunk_from(i64 row, i64 limit) const {
        ChunkRows chunk;
        chunk.begin = (info.first_position + row - info.first_row) % CHUNK;
        chunk.origin = row - chunk.begin;
        chunk.end = limit - chunk.origin < CHUNK ? limit - chunk.origin : CHUNK;
        for (int t = 0; t < chunk.end; ++t)
            chunk.rows[t] =
                chunk.origin + t < info.first_row
                    ? open_chunk + t * shape.chunk_row_size()
                    : conv_out + (chunk.origin + t) * shape.conv_out_size() + shape.keys_size();
        return chunk;
    }
};

// Fetches `count` values into the L2 cache.
INLINE void prefetch_floats(const float* from, i64 count) {
    for (i64 i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}
