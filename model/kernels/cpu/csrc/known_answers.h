// Checks a weight's panels against what they gave at load. See `KnownAnswers`.
//
// Every use of a panel adds up its bytes as they stream past, which sees any one flipped bit and
// costs one addition for each load. The probe row also tests the arithmetic, but a whole extra row
// is costly when there are few. So each call runs it through only a few of the panels, and through
// all of a matrix whose results are doubtful.
#pragma once

#include "simd.h"

constexpr i64 PANELS_PER_PROBE = 128;
constexpr int ANSWER_TILE = 64;  // As in types.py.

// The sum of some memory's 64-bit words, in any order.
struct Checksum {
    typedef uint64_t Wide __attribute__((vector_size(LANES * 4)));
    typedef uint64_t Narrow __attribute__((vector_size(16)));
    Wide wide = {};
    Narrow narrow = {};
    uint64_t scalar = 0;

    template <int SIZE>
    INLINE void add(const char* from) {
        if constexpr (SIZE % sizeof(Wide) == 0) {
            Wide sum = load<Wide>(from);
            UNROLL for (size_t at = sizeof(Wide); at < SIZE; at += sizeof(Wide))
                sum += load<Wide>(from + at);
            wide += sum;
        } else {
            static_assert(SIZE % sizeof(Narrow) == 0);
            UNROLL for (size_t at = 0; at < SIZE; at += sizeof(Narrow))
                narrow += load<Narrow>(from + at);
        }
    }

    INLINE uint64_t total() const {
        uint64_t sum = scalar + narrow[0] + narrow[1];
        // Indexing `wide` itself would keep it out of registers, in the GEMM's loop too.
        const Wide copy = wide;
        UNROLL for (int lane = 0; lane < LANES / 2; ++lane) sum += copy[lane];
        return sum;
    }
};

// The odd factor by which a hash multiplies the value in a column.
INLINE uint32_t column_factor(uint32_t column) {
    return (2 * column + 1) * 0x9e3779b1u & 0x7fffffff;
}

// The known answers of one call's weight. `answers` is null if it has none.
template <class Operand>
struct KnownAnswers {
    uint64_t* answers = nullptr;
    const Operand* probe = nullptr;
    i64* wrong = nullptr;
    const float* biases = nullptr;  // Their bytes count with their panel's.
    i64 panels_per_flag = 1;
    uint64_t turn = 0;

    // If so, set `probe` for that panel.
    bool is_probe_due(i64 panel) const {
        return answers && (!answers[2 * panel + 1] || (panel + turn) % PANELS_PER_PROBE == 0);
    }

    // An answer has to be odd, and setting the lowest bit would hide a flip of that very bit. So
    // the sum is first folded into 63 bits.
    void check_bytes(i64 panel, uint64_t sum) const {
        if (biases)
            for (int c = 0; c < ANSWER_TILE; c += 2)
                sum += load<uint64_t>(biases + panel * ANSWER_TILE + c);
        check(panel, 0, (sum ^ sum >> 63) << 1 | 1);
    }

    void check_probe(i64 panel, const float* sums, int count) const {
        uint64_t hash = 0;
        for (int i = 0; i < count; ++i)
            hash += uint64_t(load<uint32_t>(sums + i)) * column_factor(i);
        check(panel, 1, hash << 1 | 1);
    }

  private:
    void check(i64 panel, int kind, uint64_t found) const {
        uint64_t& answer = answers[2 * panel + kind];
        if (!answer) answer = found;
        if (answer != found)
            __atomic_store_n(wrong + panel / panels_per_flag, 1, __ATOMIC_RELAXED);
    }
};

// Returns a call's place in the probe's rotation. It is scrambled, because a plain count could come
// back to the same value in every step.
inline uint64_t next_probe_turn() {
    static uint64_t calls = 0;
    return ++calls * 0x9e3779b97f4a7c15u >> 40;
}
