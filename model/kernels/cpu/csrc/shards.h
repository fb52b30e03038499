// Copies a rank's columns to and from the buffer that the ranks gather. See `Kernels.pack_shard`.
#pragma once

#include "guards.h"

constexpr i64 SHARD_HEADER = 16;                // As in types.py.
constexpr i64 RECEIVED_PART = 3, SENT_PART = 5;  // As in `LayerField`.

INLINE uint32_t shard_checksum(const char* values, i64 bytes, i64 row) {
    return sum_of(reinterpret_cast<const int16_t*>(values), bytes / 2) + salt(row);
}

inline void pack_shard(char* packed, const char* shard, i64 rows, i64 packed_bytes, i64 bytes,
                       i64 stride) {
    for_rows(rows, [=](i64 row) {
        store(packed + row * packed_bytes, shard_checksum(shard + row * stride, bytes, row));
        std::memcpy(packed + row * packed_bytes + SHARD_HEADER, shard + row * stride, bytes);
    });
}

inline void unpack_shards(Guards* guards, char* out, const char* packed, const int32_t* bounds,
                          i64 shards, i64 rows, i64 packed_bytes, i64 width, i64 itemsize,
                          i64 own) {
    Guard& guard = guards->begin({out, rows, width * itemsize});
    for_rows(rows, [=, &guard](i64 row) {
        for (i64 shard = 0; shard < shards; ++shard) {
            const char* from = packed + (shard * rows + row) * packed_bytes;
            char* to = out + (row * width + bounds[2 * shard]) * itemsize;
            const i64 bytes = bounds[2 * shard + 1] * itemsize;
            std::memcpy(to, from + SHARD_HEADER, bytes);
            if (guards->alarm && shard_checksum(to, bytes, row) != load<uint32_t>(from))
                guards->alarm.raise(row, shard == own ? SENT_PART : RECEIVED_PART);
        }
        guard.wrote(row);
    });
}
