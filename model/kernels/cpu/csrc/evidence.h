// The cross-check's fingerprints and checksums. See `EvidenceKernels`, and reference/evidence.py.
#pragma once

#include <utility>

#include "dequantize.h"
#include "guards.h"
#include "known_answers.h"

// These mirror model/evidence/fields.py.
struct RowEvidence {
    uint64_t fingerprint, not_finite, received, sent, inexact, wrong_expert, alarm, next_token;
};
struct LayerEvidence {
    uint64_t residual, normed, routing, received, wrong_answer, sent, inexact, sent_words,
        wrong_mixer, wrong_norm, wrong_router, wrong_mlp;
};

constexpr uint64_t MIX_FACTOR = 0x2545f4914f6cdd1d, TOKEN_FACTOR = 0x5bd1e995;

INLINE uint64_t mix(uint64_t value) {
    value = (value ^ value >> 32) * MIX_FACTOR;
    return value ^ value >> 32;
}

INLINE void atomic_add(uint64_t& total, uint64_t value) {
    if (value) __atomic_fetch_add(&total, value, __ATOMIC_RELAXED);
}

typedef uint64_t Longs __attribute__((vector_size(LANES * 4)));

// Multiplies the low 32 bits of each lane.
INLINE Longs low_products(Longs a, Longs b) {
#if defined(__AVX512F__)
    return (Longs)_mm512_maskz_mul_epu32(0xff, (__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return (Longs)_mm256_mul_epu32((__m256i)a, (__m256i)b);
#else
    return (a & 0xffffffff) * (b & 0xffffffff);
#endif
}

INLINE uint64_t lane_sum(const Longs values) {
    uint64_t sum = 0;
    UNROLL for (int lane = 0; lane < LANES / 2; ++lane) sum += values[lane];
    return sum;
}

// Gives the `column_factor` of one vector of columns after another. A column takes WORDS words.
template <int WORDS>
class ColumnFactors {
  public:
    explicit ColumnFactors(uint32_t first) {
        UNROLL for (int i = 0; i < LANES; ++i) factors_[i] = column_factor(first + i / WORDS);
    }

    INLINE Longs next() {
        const uint32_t step = column_factor(LANES / WORDS) - column_factor(0);
        return (Longs)(std::exchange(factors_, factors_ + step) & 0x7fffffff);
    }

  private:
    Words factors_;
};

// Hashes a row that may be made of several tensors' rows, as float32 values.
struct RowHash {
    uint64_t sum = 0;
    uint32_t largest = 0, columns = 0;

    template <class T>
    RowHash add(const T* values, i64 count) const {
        ColumnFactors<1> factors(columns);
        Longs sums = {};
        Words magnitudes = {};
        for (i64 i = 0; i < count; i += LANES) {
            Words words;
            if constexpr (std::is_same_v<T, bf16>) {
                const Halves halves = load_lanes<Halves>(values + i, count - i);
                words = (Words)widen(reinterpret_cast<const bf16*>(&halves));
            } else {
                words = load_lanes<Words>(values + i, count - i);
                if constexpr (std::is_integral_v<T>) words = (Words)to_floats((SignedWords)words);
            }
            const Longs own = factors.next();
            sums += low_products((Longs)words, own) + low_products((Longs)words >> 32, own >> 32);
            words &= 0x7fffffff;
            magnitudes = words > magnitudes ? words : magnitudes;
        }
        uint32_t new_largest = largest;
        UNROLL for (int i = 0; i < LANES; ++i) new_largest = std::max(new_largest, magnitudes[i]);
        return {sum + lane_sum(sums), new_largest, uint32_t(columns + count)};
    }

    void record(RowEvidence& row, uint64_t& layer_hash) const {
        const bool is_finite = largest < 0x7f800000;
        const uint64_t hash = is_finite ? mix(sum) : 0;
        atomic_add(layer_hash, hash);
        row.fingerprint = mix(row.fingerprint + hash);
        row.not_finite += !is_finite;
    }
};

template <class T>
void fingerprint(RowEvidence* by_row, LayerEvidence* layer, const i64* wrong_experts,
                 const int32_t* positions, const float* residual, const T* normed,
                 const float* router_logits, const int32_t* ids, const float* routing_weights,
                 i64 rows, i64 residual_size, i64 hidden_size, i64 num_experts, i64 top_k,
                 i64 num_placed) {
    for_rows(rows, [=](i64 row) {
        if (positions[row] < 0) return;
        RowEvidence& own = by_row[row];
        RowHash().add(residual + row * residual_size, residual_size).record(own, layer->residual);
        RowHash().add(normed + row * hidden_size, hidden_size).record(own, layer->normed);
        if (!router_logits) return;
        const int32_t* id = ids + row * top_k;
        RowHash()
            .add(router_logits + row * num_experts, num_experts)
            .add(id, top_k)
            .add(routing_weights + row * top_k, top_k)
            .record(own, layer->routing);
        const bool wrong = std::any_of(id, id + top_k, [=](int32_t expert) {
            return expert >= 0 && expert < num_placed && wrong_experts[expert];
        });
        own.wrong_expert += wrong;
        atomic_add(layer->wrong_answer, wrong);
    });
}

inline void checksum(Guards* guards, RowEvidence* by_row, LayerEvidence* layer,
                     const int32_t* positions, const double* sums, i64 rows, i64 hidden_size,
                     double grid, double limit, bool sent) {
    // After adding this constant, a double's low bits count the multiples of `grid`.
    const double rounder = 0x1.8p52 * grid;
    for_rows(rows, [=](i64 row) {
        if (positions[row] < 0) return;
        const double* values = sums + row * hidden_size;
        ColumnFactors<2> factors(0);
        Longs low = {}, high = {}, all_words = {}, all_exact = ~Longs{};
        auto add = [&](Doubles value) ALWAYS_INLINE {
            const Doubles shifted = value + rounder, size = (Doubles)((Longs)value << 1 >> 1);
            const Longs is_exact = (Longs)((size < limit) & (shifted - rounder == value));
            const Longs steps = ((Longs)shifted - load<uint64_t>(&rounder)) & is_exact;
            const Longs own = factors.next();
            low += low_products(steps, own);
            high += low_products(steps >> 32, own);
            const Longs folded = (Longs)value ^ (Longs)value >> 32;
            all_words += (Longs)value + low_products(folded, folded);
            all_exact &= is_exact;
        };
        i64 i = 0;
        for (; i + LANES / 2 <= hidden_size; i += LANES / 2) add(load<Doubles>(values + i));
        Doubles rest = {};
        std::memcpy(&rest, values + i, (hidden_size - i) * sizeof(double));
        add(rest);
        const uint64_t words = lane_sum(all_words), inexact = lane_sum(~all_exact) != 0;
        const uint64_t sum = (lane_sum(low + (high << 32)) + inexact) * (2 * positions[row] + 1);
        uint64_t& running = sent ? by_row[row].sent : by_row[row].received;
        running = running * MIX_FACTOR + sum;
        atomic_add(sent ? layer->sent : layer->received, sum);
        if (!sent) return;
        by_row[row].inexact += inexact;
        atomic_add(layer->inexact, inexact);
        atomic_add(layer->sent_words, words);
    });
    // From here on the checksums guard them, through a collective that overwrites them.
    if (sent) guards->release({sums, rows, hidden_size});
}

inline void check_rows(const uint32_t* words, uint64_t* hashes, const int32_t* indexes, i64* wrong,
                       const int32_t* places, i64 count, i64 width) {
    for_rows(count, [=](i64 i) {
        if (indexes[i] < 0) return;
        const uint32_t* row = words + indexes[i] * width;
        uint64_t sum = 0;
        for (i64 column = 0; column < width; ++column)
            sum += uint64_t(row[column]) * column_factor(column);
        uint64_t& known = hashes[indexes[i]];
        if (!known) known = sum << 1 | 1;
        if (known != (sum << 1 | 1)) __atomic_store_n(wrong + places[i], 1, __ATOMIC_RELAXED);
    });
}

inline void compare(RowEvidence* by_row, const int32_t* rows, const char* first, const char* second,
                    i64 count, i64 copies, i64 bytes, uint64_t code) {
    for (i64 copy = 0; copy < copies; ++copy)
        for (i64 i = 0; i < count; ++i)
            if (std::memcmp(first + (copy * count + i) * bytes, second + i * bytes, bytes))
                by_row[rows[i]].alarm = std::max(by_row[rows[i]].alarm, code);
}

inline void sum_by_sequence(uint64_t* sums, const uint64_t* rows, const int32_t* sequence_ids,
                            const int32_t* positions, const int32_t* lengths,
                            const int32_t* next_tokens, i64 count) {
    constexpr i64 FIELDS = sizeof(RowEvidence) / sizeof(uint64_t), ALARM = FIELDS - 2;
    for (i64 row = 0; row < count; ++row) {
        if (positions[row] >= lengths[sequence_ids[row]]) continue;
        uint64_t* sum = sums + sequence_ids[row] * FIELDS;
        for (i64 field = 0; field < ALARM; ++field) sum[field] += rows[row * FIELDS + field];
        sum[ALARM] = std::max(sum[ALARM], rows[row * FIELDS + ALARM]);
        sum[ALARM + 1] = next_tokens[sequence_ids[row]] * TOKEN_FACTOR;
    }
}
