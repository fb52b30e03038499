// Ring buffers of a sequence's last rows, which are part of its recurrent state.
#pragma once

#include "cache_sums.h"
#include "recurrent_metadata.h"
#include "thread_pool.h"

// Saves each sequence's ring buffer at each of its state writes. A ring holds position p at index p
// mod `ring_size`. See `MLAKernels.update_ring`.
inline void update_ring(char* rings, uint32_t* sums, const char* x, i64 ring_size, i64 row_bytes,
                        i64 stride_bytes, bool is_chunk, const SequenceInfo* sequences,
                        const int32_t* initial_states, const int32_t* num_writes,
                        const StateWrite* state_writes, i64 num_sequences,
                        const int32_t* alarm_rows, i64* alarms, AlarmWords* words) {
    const Alarm alarm{alarms, words};
    auto sum_of_row = [=](const char* row) {
        const uint32_t sum = sum_of(reinterpret_cast<const int16_t*>(row), row_bytes / 2);
        return (sum ^ sum >> 31) << 1 | 1;
    };
    pool().run(num_sequences, [=](i64 sequence) {
        const SequenceInfo& info = sequences[sequence];
        i64 first = info.first_row, source = initial_states[sequence];
        const i64 in_use = is_chunk ? info.first_position % ring_size : ring_size;
        for (i64 i = 0; alarm && num_writes[sequence] && i < in_use; ++i) {
            uint32_t* known = sums + source * ring_size + i;
            const uint32_t found = sum_of_row(rings + (source * ring_size + i) * row_bytes);
            if (!*known) __atomic_store_n(known, found, __ATOMIC_RELAXED);
            if (*known != found) alarm.raise(alarm_rows[sequence]);
        }
        for (i64 index = 0; index < num_writes[sequence]; ++index) {
            const StateWrite& state_write = state_writes[info.first_write + index];
            if (state_write.state < 0) continue;
            const i64 start = state_write.state * ring_size;
            char* ring = rings + start * row_bytes;
            if (state_write.state != source) {
                std::memcpy(ring, rings + source * ring_size * row_bytes, ring_size * row_bytes);
                if (sums) std::copy_n(sums + source * ring_size, ring_size, sums + start);
            }
            for (i64 row = std::max(first, state_write.before_row - ring_size);
                 row < state_write.before_row; ++row) {
                const i64 at = (info.first_position + row - info.first_row) % ring_size;
                if (sums) sums[start + at] = sum_of_row(x + row * stride_bytes);
                std::memcpy(ring + at * row_bytes, x + row * stride_bytes, row_bytes);
            }
            first = state_write.before_row;
            source = state_write.state;
        }
    });
}
