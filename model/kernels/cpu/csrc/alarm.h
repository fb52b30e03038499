// How a kernel reports a wrong row, and how it tells rounding from a fault. See `Alarm`.
#pragma once

#include "simd.h"

// Mirrors `AlarmWord`.
struct AlarmWords {
    i64 code, stride, recomputed, glitch_bits, glitch_matrix, glitch_row, glitch_column;
};

constexpr i64 ANY_MATRIX = -1, CHEAP_RESULT = -2;  // As in types.py.

// Both are null where nothing is checked.
struct Alarm {
    i64* rows = nullptr;
    AlarmWords* words = nullptr;

    explicit operator bool() const { return words; }

    // The largest code stays. Threads that race here all have the same.
    void raise(i64 row, i64 added_to_code = 0) const {
        i64 *flag = rows + row * words->stride, code = words->code + added_to_code;
        if (__atomic_load_n(flag, __ATOMIC_RELAXED) < code)
            __atomic_store_n(flag, code, __ATOMIC_RELAXED);
    }

    void count_recomputed(i64 count) const {
        __atomic_fetch_add(&words->recomputed, count, __ATOMIC_RELAXED);
    }

    // Returns which of a row's `count` results, from column `first` on, a glitch strikes, or -1.
    INLINE i64 struck(i64 matrix, i64 row, i64 first, i64 count) const {
        if (__builtin_expect(!words->glitch_bits, 1) || row != words->glitch_row) return -1;
        if (words->glitch_matrix != ANY_MATRIX && matrix != words->glitch_matrix) return -1;
        const i64 at = words->glitch_column - first;
        return at >= 0 && at < count ? at : -1;
    }

    // Applies any glitch to those results, which lie `stride` apart.
    INLINE void strike(float* results, i64 matrix, i64 row, i64 first, i64 count,
                       i64 stride = 1) const {
        if (const i64 at = struck(matrix, row, first, count); at >= 0) {
            float* result = results + at * stride;
            store(result, load<uint32_t>(result) ^ uint32_t(words->glitch_bits));
        }
    }
};

// Whether rounding explains an error, where results whose squares add up to `squares` are each a
// sum of that many terms. Honest errors are about a tenth of this bound. NaN and infinity fail it.
INLINE bool is_rounding(double squared_error, double squares, i64 terms) {
    return squared_error < 0x1p-44 * (terms + 64) * squares + 0x1p-200 && std::isfinite(squares);
}

// Compares, lane by lane, sums of results with what they should come to.
struct Residue {
    Floats sum = {}, errors = {}, squares = {};

    INLINE void add(Floats result) {
        sum += result;
        squares = madd(result, result, squares);
    }

    // Ends a sum.
    INLINE void expect(Floats expected) {
        errors = madd(sum - expected, sum - expected, errors);
        sum = Floats{};
    }

    bool is_doubtful(i64 terms) const {
        return !is_rounding(lane_sum(errors), lane_sum(squares), terms);
    }
};

// Returns `values` with zeros from lane `count` on, whatever those lanes held.
INLINE Floats first_lanes(Floats values, i64 count) {
    Floats lanes;
    UNROLL for (int lane = 0; lane < LANES; ++lane) lanes[lane] = lane;
    return lanes < float(count) ? values : Floats{};
}

// The bits of a NaN mean nothing.
INLINE bool are_same(float a, float b) { return a == b || (a != a && b != b); }

template <class T>
bool are_same(const T* a, const T* b, i64 count) {
    for (i64 i = 0; i < count; ++i)
        if (!are_same(to_float(a[i]), to_float(b[i]))) return false;
    return true;
}
