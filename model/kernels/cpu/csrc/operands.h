// The forms in which input rows are multiplied with each kind of weight.
#pragma once

#include "panels.h"
#include "twice.h"

// The type in which rows of type T are multiplied with floats.
#if defined(__AVX512BF16__)
template <class T>
using FloatOperand = T;
#else
// Without a bf16 dot product, rows are converted to float32 once, and not again for every panel.
template <class T>
using FloatOperand = float;
#endif

// The kinds of weight, beside float and bf16. These are dequantised to X in registers,
template <class X>
struct Dequantized {};
// and these are multiplied as integers, with rows that are rounded to int8.
struct Integer {};

template <class W>
struct OperandOf {
    using Type = FloatOperand<W>;
};
template <class X>
struct OperandOf<Dequantized<X>> {
    using Type = X;
};
template <>
struct OperandOf<Integer> {
    using Type = char;
};
template <class W>
using Operand = typename OperandOf<W>::Type;

// Calls body(W{}), where W is the kind of a weight in that format, in a model of type T.
template <class T, class Body>
void with_weight_type(i64 format_code, const Body& body) {
    if (!format_code) return body(T{});
    if constexpr (std::is_same_v<T, bf16>)
        if (Format(format_code).has_integer_products()) return body(Integer{});
    body(Dequantized<FloatOperand<T>>{});
}

// A row in int8 is a series of groups. Each has this header, and then its values.
struct InputGroup {
    static constexpr i64 MAX_SIZE = 64;

    float scale;
    int32_t correction;  // The sum of the values, times -OFFSET of the weights' type.
    // The same for the first two of each four values, and for the last two. It fits for 4 bits.
    uint16_t half_corrections[2];

    // A group never spans two of the weight's.
    static i64 size(const PackedWeight weight) {
        const bool is_whole_row = weight.group_size >= weight.in_features;
        return is_whole_row ? MAX_SIZE : std::min(weight.group_size, MAX_SIZE);
    }
};

INLINE LaneBytes low_bytes(SignedWords values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                           _mm256_extracti128_si256((__m256i)values, 1));
    return (LaneBytes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
#else
    return __builtin_convertvector(values, LaneBytes);
#endif
}

// Rounds `count` values to int8, with a scale that makes the largest 127. One that is not finite
// makes the scale NaN. The values are padded with zeros to whole vectors.
INLINE void quantize_group(char* to, const bf16* x, i64 count, int offset) {
    auto read = [=](i64 i) {
        const Halves halves = load_lanes<Halves>(x + i, count - i);
        return widen(reinterpret_cast<const bf16*>(&halves));
    };
    uint16_t largest = 0;
    for (i64 i = 0; i < count; ++i) largest = std::max<uint16_t>(largest, x[i] & 0x7fff);
    const float factor = 127.0f / (to_float(largest) > 1e-30f ? to_float(largest) : 1e-30f);
    SignedWords sums = {};
    for (i64 i = 0; i < count; i += LANES) {
        // After adding this constant, a float's low bits hold the nearest integer.
        const Floats rounder = splat(0x1.8p23f);
        const SignedWords values = (SignedWords)(read(i) * factor + rounder) - (SignedWords)rounder;
        store(to + sizeof(InputGroup) + i, low_bytes(values));
        sums += values;
    }
    uint32_t halves[2] = {};
    UNROLL for (int lane = 0; lane < LANES; ++lane) halves[lane / 2 % 2] += sums[lane];
    for (uint32_t& half : halves) half *= -offset;
    const float scale = std::isfinite(to_float(largest)) ? to_float(largest) / 127.0f : NAN;
    store(to, InputGroup{scale, int32_t(halves[0] + halves[1]),
                         {uint16_t(halves[0]), uint16_t(halves[1])}});
}

inline NO_INLINE void quantize_row(char* __restrict to, const bf16* x, i64 size, i64 group,
                                   int offset) {
    for (i64 first = 0; first < size; first += group, to += sizeof(InputGroup) + group) {
        const i64 count = std::min(group, size - first);
        if (count == 64) quantize_group(to, x + first, 64, offset);  // These loops are unrolled.
        else if (count == 32) quantize_group(to, x + first, 32, offset);
        else quantize_group(to, x + first, count, offset);
        if (count < group)  // A line of int4 may be longer than a vector.
            std::fill_n(to + sizeof(InputGroup) + count, group - count, 0);
    }
}

template <class X>
struct Rows {
    const X* data;
    i64 stride;

    const X* operator[](i64 row) const { return data + row * stride; }
};

// Returns `x` in the form that a weight of kind W takes. `Tag` names the workspace for a copy.
// A row that is converted wrongly raises the alarm for the step's row step_row(row).
template <class Tag, class W, class T>
Rows<Operand<W>> as_operand(const T* x, i64 rows, const PackedWeight weight, const Alarm alarm,
                            const Callback<i64, i64> step_row) {
    const i64 size = weight.in_features;
    if constexpr (std::is_same_v<W, Integer>) {
        const i64 group = InputGroup::size(weight);
        const i64 stride = ceil_div(size, group) * (sizeof(InputGroup) + group);
        int offset = 0;
        with_integer_decoder(Format(weight.format_code),
                             [&](auto decoder) { offset = decoder.OFFSET; });
        // AMX's kernel reads MAX_SIZE bytes at a time, even from a last group that is shorter.
        char* data = workspace<char, Tag>(rows * stride + InputGroup::MAX_SIZE);
        for_rows(rows, [=](i64 row) {
            twice(alarm, step_row(row), data + row * stride, stride,
                  [&](char* to) { quantize_row(to, x + row * size, size, group, offset); });
        });
        return {data, stride};
    } else if constexpr (std::is_same_v<Operand<W>, bf16>) {
        return {x, size};
    } else {
        const i64 stride = ceil_div(size, 8) * 8;  // A line has up to 8 inputs.
        if constexpr (std::is_same_v<T, float>)
            if (stride == size || !weight.format_code) return {x, size};
        float* data = reinterpret_cast<float*>(workspace<char, Tag>(rows * stride * sizeof(float)));
        for_rows(rows, [=](i64 row) {
            twice(alarm, step_row(row), data + row * stride, size, [&](float* to) {
                for (i64 i = 0; i < size; ++i) to[i] = to_float(x[row * size + i]);
            });
            std::fill(data + row * stride + size, data + (row + 1) * stride, 0.0f);
        });
        return {data, stride};
    }
}
