// The forms in which input rows are multiplied with each kind of weight.
#pragma once

#include "panels.h"
#include "thread_pool.h"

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
        if (Format(format_code).is_integer()) return body(Integer{});
    body(Dequantized<FloatOperand<T>>{});
}

// A row in int8 is a series of groups. Each has this header, and then its values.
struct InputGroup {
    static constexpr i64 MAX_SIZE = 64;

    float scale;
    int32_t correction;  // The sum of the values, times -OFFSET of the weights' type.

    // A group never spans two of the weight's.
    static i64 size(const PackedWeight weight) {
        const bool is_whole_row = weight.group_size >= weight.in_features;
        return is_whole_row ? MAX_SIZE : std::min(weight.group_size, MAX_SIZE);
    }
};

// Rounds `count` values to int8, with a scale that makes the largest 127. One that is not finite
// makes the scale NaN. The values are padded with zeros to whole vectors.
inline void quantize_group(char* to, const bf16* x, i64 count, int offset) {
    auto read = [=](i64 i) {
        const Halves halves = load_lanes<Halves>(x + i, count - i);
        return widen(reinterpret_cast<const bf16*>(&halves));
    };
    uint16_t largest = 0;
    for (i64 i = 0; i < count; ++i) largest = std::max<uint16_t>(largest, x[i] & 0x7fff);
    const float factor = 127.0f / std::fmax(to_float(largest), 1e-30f);
    SignedWords sums = {};
    for (i64 i = 0; i < count; i += LANES) {
        // After adding this constant, a float's low bits hold the nearest integer.
        const Floats rounder = splat(0x1.8p23f);
        const SignedWords values = (SignedWords)(read(i) * factor + rounder) - (SignedWords)rounder;
        typedef int8_t Bytes __attribute__((vector_size(LANES)));
        store(to + sizeof(InputGroup) + i, __builtin_convertvector(values, Bytes));
        sums += values;
    }
    uint32_t sum = 0;
    UNROLL for (int lane = 0; lane < LANES; ++lane) sum += sums[lane];
    const float scale = std::isfinite(to_float(largest)) ? to_float(largest) / 127.0f : NAN;
    store(to, InputGroup{scale, int32_t(sum * -offset)});
}

template <class X>
struct Rows {
    const X* data;
    i64 stride;

    const X* operator[](i64 row) const { return data + row * stride; }
};

// Returns `x` in the form that a weight of kind W takes. `Tag` names the workspace for a copy.
template <class Tag, class W, class T>
Rows<Operand<W>> as_operand(const T* x, i64 rows, const PackedWeight weight) {
    const i64 size = weight.in_features;
    if constexpr (std::is_same_v<W, Integer>) {
        const i64 group = InputGroup::size(weight), group_bytes = sizeof(InputGroup) + group;
        const i64 stride = ceil_div(size, group) * group_bytes;
        const int offset = 1 << (Format(weight.format_code).value_bits() - 1);
        char* data = workspace<char, Tag>(rows * stride);
        for_rows(rows, [=](i64 row) {
            char* to = data + row * stride;
            for (i64 first = 0; first < size; first += group, to += group_bytes) {
                const i64 count = std::min(group, size - first);
                quantize_group(to, x + row * size + first, count, offset);
                if (count < group)  // A line of int4 may be longer than a vector.
                    std::fill(to + sizeof(InputGroup) + count, to + group_bytes, 0);
            }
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
            for (i64 i = 0; i < size; ++i) data[row * stride + i] = to_float(x[row * size + i]);
            std::fill(data + row * stride + size, data + (row + 1) * stride, 0.0f);
        });
        return {data, stride};
    }
}
