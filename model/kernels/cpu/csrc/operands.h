// The forms in which input rows are multiplied with each kind of weight.
#pragma once

#include <cstddef>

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
    // The same for the first two of each four values, and for the last two. For 4-bit weights,
    // each fits its 16 bits.
    int32_t half_corrections;

    // A group never spans two of the weight's.
    static i64 size(const PackedWeight weight) {
        const bool is_whole_row = weight.group_size >= weight.in_features;
        return is_whole_row ? MAX_SIZE : std::min(weight.group_size, MAX_SIZE);
    }
};

INLINE LaneBytes low_bytes(SignedWords values) {
#if defined(__AVX512F__)
    return (LaneBytes)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)values);
#elif defined(__AVX2__)
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                           _mm256_extracti128_si256((__m256i)values, 1));
    return (LaneBytes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
#else
    return __builtin_convertvector(values, LaneBytes);
#endif
}

// Rounds up to LANES groups of `size` values in all to int8, each with a scale that makes its
// largest 127. A value that is not finite makes the scale NaN. The last is padded with zeros.
INLINE void quantize_groups(char* __restrict to, const bf16* x, i64 size, i64 group, int offset) {
    auto read = [=](i64 first, i64 i) ALWAYS_INLINE {
        const Halves halves = load_lanes<Halves>(x + first + i, std::min(group, size - first) - i);
        return widen(reinterpret_cast<const bf16*>(&halves));
    };
    auto larger = [](SignedWords a, SignedWords b) ALWAYS_INLINE { return a > b ? a : b; };
    const i64 groups = ceil_div(size, group), stride = sizeof(InputGroup) + group;
    SignedWords by_group[LANES];
    for (i64 g = 0; g < LANES; ++g) {
        SignedWords largest = {};
        for (i64 i = 0; g < groups && i < group; i += LANES)
            largest = larger(largest, (SignedWords)read(g * group, i) & 0x7fffffff);
        by_group[g] = largest;
    }
    const SignedWords bits = reduce_each(by_group, larger);
    const Floats largest = (Floats)bits, least = splat(1e-30f);
    const Floats factors = 127.0f / (largest > least ? largest : least);
    const Floats scales = bits < 0x7f800000 ? largest / 127.0f : splat(NAN);

    // A sum's low 16 bits are for the first two of each four values, and its high ones the rest.
    Words shifts;
    UNROLL for (int lane = 0; lane < LANES; ++lane) shifts[lane] = lane / 2 % 2 * 16;
    Words sums[LANES];
    for (i64 g = 0; g < LANES; ++g) {
        Words sum = {};
        for (i64 i = 0; g < groups && i < group; i += LANES) {
            // After adding this constant, a float's low bits hold the nearest integer.
            const Floats rounder = splat(0x1.8p23f);
            const Floats shifted = read(g * group, i) * factors[g] + rounder;
            const Words values = (Words)shifted - (Words)rounder;
            store_lanes(to + g * stride + sizeof(InputGroup) + i, low_bytes((SignedWords)values),
                        group - i);
            sum += values;
        }
        sums[g] = sum << shifts;
    }
    const auto both = (SignedWords)reduce_each(sums, [](Words a, Words b) { return a + b; });
    const SignedWords first = both << 16 >> 16, second = (both - first) >> 16;
    const SignedWords corrections = (first + second) * -offset;
    const SignedWords halves = (first * -offset & 0xffff) | second * -offset << 16;
    for (i64 g = 0; g < groups; ++g, to += stride) {
        store(to + offsetof(InputGroup, scale), scales[g]);
        store(to + offsetof(InputGroup, correction), corrections[g]);
        store(to + offsetof(InputGroup, half_corrections), halves[g]);
    }
}

inline NO_INLINE void quantize_row(char* __restrict to, const bf16* x, i64 size, i64 group,
                                   int offset) {
    for (; size > 0; size -= LANES * group, x += LANES * group) {
        const i64 count = std::min(LANES * group, size);
        // With these sizes known, the loops are unrolled.
        if (group == 64 && count == LANES * 64) quantize_groups(to, x, LANES * 64, 64, offset);
        else if (group == 64 && count == LANES * 32) quantize_groups(to, x, LANES * 32, 64, offset);
        else if (group == 32 && count == LANES * 32) quantize_groups(to, x, LANES * 32, 32, offset);
        else quantize_groups(to, x, count, group, offset);
        to += LANES * (sizeof(InputGroup) + group);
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
