// The cross-check's fingerprints and checksums. See `EvidenceKernels`, and reference/evidence.py.
#pragma once

#include "known_answers.h"
#include "thread_pool.h"

// These mirror model/evidence/fields.py.
struct RowEvidence {
    uint64_t fingerprint, not_finite, received, sent, inexact, wrong_expert, alarm;
};
struct LayerEvidence {
    uint64_t residual, normed, routing, received, wrong_answer, sent, inexact, sent_words,
        wrong_mixer, wrong_norm, wrong_router, wrong_mlp;
};

constexpr uint64_t MIX_FACTOR = 0x2545f4914f6cdd1d;

INLINE uint64_t mix(uint64_t value) {
    value = (value ^ value >> 32) * MIX_FACTOR;
    return value ^ value >> 32;
}

INLINE void atomic_add(uint64_t& total, uint64_t value) {
    if (value) __atomic_fetch_add(&total, value, __ATOMIC_RELAXED);
}

// Hashes a row that may be made of several tensors' rows, as float32 values.
struct RowHash {
    uint64_t sum = 0;
    uint32_t largest = 0, columns = 0;

    template <class T>
    RowHash add(const T* values, uint32_t count) const {
        uint64_t new_sum = sum;
        uint32_t new_largest = largest;
        for (i64 i = 0; i < count; ++i) {
            const float value = std::is_same_v<T, bf16> ? to_float(bf16(values[i])) : values[i];
            const uint32_t word = load<uint32_t>(&value);
            new_sum += uint64_t(word) * column_factor(columns + i);
            new_largest = std::max(new_largest, word & 0x7fffffff);
        }
        return {new_sum, new_largest, columns + count};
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

inline void checksum(RowEvidence* by_row, LayerEvidence* layer, const int32_t* positions,
                     const double* sums, i64 rows, i64 hidden_size, double grid, double limit,
                     bool sent) {
    // After adding this constant, a double's low bits count the multiples of `grid`.
    const double rounder = 0x1.8p52 * grid;
    for_rows(rows, [=](i64 row) {
        if (positions[row] < 0) return;
        const double* values = sums + row * hidden_size;
        uint64_t sum = 0, words = 0, inexact = 0;
        for (i64 i = 0; i < hidden_size; ++i) {
            const double value = values[i], shifted = value + rounder;
            const uint64_t is_exact = (std::fabs(value) < limit) & (shifted - rounder == value);
            const uint64_t steps = load<uint64_t>(&shifted) - load<uint64_t>(&rounder);
            sum += (steps & -is_exact) * column_factor(i);
            words += load<uint64_t>(&value);
            inexact |= is_exact ^ 1;
        }
        sum = (sum + inexact) * (2 * i64(positions[row]) + 1);
        uint64_t& running = sent ? by_row[row].sent : by_row[row].received;
        running = running * MIX_FACTOR + sum;
        atomic_add(sent ? layer->sent : layer->received, sum);
        if (!sent) return;
        by_row[row].inexact += inexact;
        atomic_add(layer->inexact, inexact);
        atomic_add(layer->sent_words, words);
    });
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
                    i64 count, i64 bytes, uint64_t code) {
    for (i64 i = 0; i < count; ++i)
        if (std::memcmp(first + i * bytes, second + i * bytes, bytes))
            by_row[rows[i]].alarm = std::max(by_row[rows[i]].alarm, code);
}

inline void sum_by_sequence(uint64_t* sums, const uint64_t* rows, const int32_t* sequence_ids,
                            const int32_t* positions, const int32_t* lengths, i64 count) {
    constexpr i64 FIELDS = sizeof(RowEvidence) / sizeof(uint64_t), ALARM = FIELDS - 1;
    for (i64 row = 0; row < count; ++row) {
        if (positions[row] >= lengths[sequence_ids[row]]) continue;
        uint64_t* sum = sums + sequence_ids[row] * FIELDS;
        for (i64 field = 0; field < ALARM; ++field) sum[field] += rows[row * FIELDS + field];
        sum[ALARM] = std::max(sum[ALARM], rows[row * FIELDS + ALARM]);
    }
}
