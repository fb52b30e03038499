// Vectors of the widest kind that the compiler was told to use, and arithmetic on them.
//
// The build turns contraction off and every fused multiply-add is spelled out, so a value's bits
// never depend on which template instance or loop tail computed it.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using bf16 = uint16_t;
using i64 = int64_t;
typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));

template <class V>
INLINE V load(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class V>
INLINE void store(void* to, V value) {
    std::memcpy(to, &value, sizeof value);
}

// The first `count` lanes, or all of them if that is more. The other lanes are zero.
template <class V, class T>
INLINE V load_part(const T* from, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) return load<V>(from);
    V value = {};
    if (count > 0) std::memcpy(&value, from, count * sizeof(T));
    return value;
}

template <class V, class T>
INLINE void store_part(T* to, V value, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, value);
    const V copy = value;  // Taking the argument's address would keep it out of registers.
    if (count > 0) std::memcpy(to, &copy, count * sizeof(T));
}

INLINE Floats load_some(const float* from, i64 count) { return load_part<Floats>(from, count); }

INLINE void store_some(float* to, Floats values, i64 count) { store_part(to, values, count); }

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Floats madd(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE Floats widen(const float* from) { return load<Floats>(from); }

INLINE Floats widen(const bf16* from) {
#if defined(__AVX512F__)
    return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)) << 16);
#elif defined(__AVX2__)
    return (Floats)((Words)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
#else
    return (Floats)(__builtin_convertvector(load<Halves>(from), Words) << 16);
#endif
}

INLINE float to_float(float value) { return value; }

INLINE float to_float(bf16 value) {
    uint32_t bits = uint32_t(value) << 16;
    return load<float>(&bits);
}

// Rounds to nearest even, and keeps a NaN a NaN.
template <class T>
INLINE T narrow(float value) {
    if constexpr (std::is_same_v<T, float>) {
        return value;
    } else {
        uint32_t bits = load<uint32_t>(&value);
        uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
        return bf16((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded);
    }
}

INLINE float lane_sum(Floats values) {
    float sum = 0;
    UNROLL for (int lane = 0; lane < LANES; ++lane) sum += values[lane];
    return sum;
}

// e^x = 2^n e^r with |r| <= ln(2)/2, where the Taylor series to r^7 is within an ulp.
// Exactly 0 below -87, so that a masked score weighs nothing.
INLINE Floats exponential(Floats x) {
    const Floats low = splat(-87.0f), high = splat(88.0f), rounder = splat(12582912.0f);
    Floats clamped = x < low ? low : (x > high ? high : x);
    Floats shifted = madd(clamped, splat(1.44269504f), rounder);
    Floats n = shifted - rounder;
    Floats r = madd(n, splat(2.12194440e-4f), madd(n, splat(-0.693359375f), clamped));
    Floats series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    UNROLL for (int term = 0; term < 7; ++term) series = madd(series, r, splat(terms[term]));
    Floats power = (Floats)(((Words)shifted + 127) << 23);
    return x < low ? Floats{} : series * power;
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

// ln(1 + e^x) = max(x, 0) + 2 atanh(s), with s <= 1/3. libm's would vary between hosts.
INLINE Floats softplus(Floats x) {
    const Floats y = exponential(x > 0 ? -x : x), s = y / (y + 2.0f);
    Floats series = {};
    UNROLL for (int odd = 15; odd > 0; odd -= 2) series = madd(series, s * s, splat(2.0f / odd));
    return madd(series, s, x > 0 ? x : Floats{});
}

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// Calls body(integral_constant<int, count>) for a run-time count in 1..MOST.
template <int MOST, class Body>
INLINE void with_count(int count, Body&& body) {
    if (count == MOST) return body(std::integral_constant<int, MOST>{});
    if constexpr (MOST > 1) with_count<MOST - 1>(count, body);
}
