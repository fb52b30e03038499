// The rows of the tensors in `RecurrentMetadata`, as structs. An index of -1 means none.
#pragma once

#include <cstdint>

// One row of `RecurrentMetadata.sequences`.
struct SequenceInfo {
    int32_t first_row, fp32_buffer, first_write, first_position;
};

// One row of `RecurrentMetadata.state_writes`. If `rounds` is set, the scan continues from the
// state as it is stored, which for float16 is rounded.
struct StateWrite {
    int32_t before_row, state, fp32_buffer, rounds;
};
