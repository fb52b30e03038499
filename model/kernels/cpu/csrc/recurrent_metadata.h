// How a step's rows go through each sequence's state: see `Scan`.
#pragma once

#include <cstdint>

// These two mirror the columns of `Scan.walks` and `Scan.stops`.
struct Walk {
    int32_t first_row, stage, first_stop, position;
};
struct Stop {
    int32_t end, state, stage, rounds;
};
