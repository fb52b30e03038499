// The sums that are kept beside caches and states. See `KVCache.sums`.
//
// Memory counts as signed units of 16 bits, or of 8 in FP8, and each has a factor for its place. So
// flips of one bit in several words do not cancel, and a vector costs one product and one addition.
#pragma once

#include <algorithm>

#include "alarm.h"

constexpr i64 NUM_FACTORS = 4096;

struct PlaceFactors {
    alignas(64) int16_t values[NUM_FACTORS] = {};

    constexpr PlaceFactors() {  // They are odd, and all different.
        for (i64 i = 0; i < NUM_FACTORS; ++i) values[i] = int16_t((2 * i + 1) * 0x9e37 & 0x7fff);
    }
};
inline constexpr PlaceFactors PLACE_FACTORS;

// Returns the sum of `count` values, of which the first has that place.
template <class T>
inline uint32_t sum_of(const T* values, i64 count, uint64_t place = 0) {
    using Unit = std::conditional_t<sizeof(T) == 1, int8_t, int16_t>;
    constexpr i64 UNITS = sizeof(T) / sizeof(Unit);
    const char* units = reinterpret_cast<const char*>(values);
    uint32_t sum = 0;
    for (i64 left = count * UNITS, first = place * UNITS % NUM_FACTORS; left > 0; first = 0) {
        const i64 size = std::min(left, NUM_FACTORS - first);
        for (i64 i = 0; i < size; ++i)
            sum += int16_t(load<Unit>(units + i * sizeof(Unit))) * PLACE_FACTORS.values[first + i];
        units += size * sizeof(Unit);
        left -= size;
    }
    return sum;
}

// Returns what one value adds to that, at index `place`.
template <class T>
INLINE uint32_t term_of(T value, uint64_t place) {
    auto term = [](int32_t unit, uint64_t at) {
        return uint32_t(unit * PLACE_FACTORS.values[at % NUM_FACTORS]);
    };
    if constexpr (sizeof(T) == 1) return term(load<int8_t>(&value), place);
    else if constexpr (sizeof(T) == 2) return term(load<int16_t>(&value), place);
    else
        return term(load<int16_t>(&value), 2 * place) +
               term(load<int32_t>(&value) >> 16, 2 * place + 1);
}

// Returns the part of a matrix's sum that is in its columns from `begin` up to `end`.
template <class T>
uint32_t sum_of_columns(const T* values, i64 rows, i64 width, i64 begin, i64 end) {
    uint32_t sum = 0;
#if defined(__AVX2__)
    if (sizeof(T) == 2 && width == 16) {  // The usual page of keys has one vector in each row.
        typedef int16_t Row __attribute__((vector_size(32)));
        typedef uint32_t Sums __attribute__((vector_size(32)));
        const Row columns = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        const Row is_kept = (columns >= int16_t(begin)) & (columns < int16_t(end));
        Sums sums = {};
        for (i64 i = 0; i < rows * width; i += width)
            sums += (Sums)_mm256_madd_epi16((__m256i)(load<Row>(values + i) & is_kept),
                                            load<__m256i>(PLACE_FACTORS.values + i % NUM_FACTORS));
        UNROLL for (int lane = 0; lane < 8; ++lane) sum += sums[lane];
        return sum;
    }
#endif
    for (i64 column = begin; column < end; ++column)
        for (i64 i = column; i < rows * width; i += width) sum += term_of(values[i], i);
    return sum;
}

// A token's sum includes this, so that it is wrong at any other position.
INLINE uint32_t salt(i64 position) { return uint32_t(position + 1) * 0x9e3779b1u; }

// Returns the position of the row before, if that is of the same sequence, or else -1. A row checks
// only the tokens after it, so a step checks each token once, in the first row that sees it.
INLINE i64 last_checked(i64 row, const int32_t* positions, const int32_t* block_table_offsets) {
    const bool follows = row && block_table_offsets[row - 1] == block_table_offsets[row];
    return follows ? positions[row - 1] : -1;
}
