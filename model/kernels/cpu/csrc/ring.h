// Ring buffers of a sequence's last rows, which are part of its recurrent state.
#pragma once

#include "recurrent_metadata.h"
#include "thread_pool.h"

// Saves each sequence's ring buffer at each of its state writes. A ring holds position p at index p
// mod `ring_size`.
inline void update_ring(char* rings, const char* x, i64 ring_size, i64 row_bytes, i64 stride_bytes,
                        const SequenceInfo* sequences, const int32_t* initial_states,
                        const int32_t* num_writes, const StateWrite* state_writes,
                        i64 num_sequences) {
    pool().run(num_sequences, [=](i64 sequence) {
        const SequenceInfo& info = sequences[sequence];
        i64 first = info.first_row, source = initial_states[sequence];
        for (i64 index = 0; index < num_writes[sequence]; ++index) {
            const StateWrite& state_write = state_writes[info.first_write + index];
            if (state_write.state < 0) continue;
            char* ring = rings + state_write.state * ring_size * row_bytes;
            if (state_write.state != source)
                std::memcpy(ring, rings + source * ring_size * row_bytes, ring_size * row_bytes);
            for (i64 row = std::max(first, state_write.before_row - ring_size);
                 row < state_write.before_row; ++row) {
                const i64 position = info.first_position + row - info.first_row;
                std::memcpy(ring + position % ring_size * row_bytes, x + row * stride_bytes,
                            row_bytes);
            }
            first = state_write.before_row;
            source = state_write.state;
        }
    });
}
