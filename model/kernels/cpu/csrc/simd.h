// Portable SIMD vectors, as wide as the target instruction set allows, and arithmetic on them.
//
// The build turns off floating-point contraction, and every fused multiply-add is written as
// `madd`. So a value's bits never depend on which template instance or loop tail computed it.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define NO_INLINE __attribute__((noinline))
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
typedef double Doubles __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));
typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));
typedef int8_t LaneBytes __attribute__((vector_size(LANES)));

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

// Loads min(count, LANES) values. The remaining lanes are zero.
template <class V, class T>
INLINE V load_lanes(const T* from, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) return load<V>(from);
    V value = {};
    if (count > 0) std::memcpy(&value, from, count * sizeof(T));
    return value;
}

template <class V, class T>
INLINE void store_lanes(T* to, V value, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, value);
    const V copy = value;  // Taking the argument's address would keep it out of registers.
    if (count > 0) std::memcpy(to, &copy, count * sizeof(T));
}

INLINE Floats load_masked(const float* from, i64 count) { return load_lanes<Floats>(from, count); }

INLINE void store_masked(float* to, Floats values, i64 count) { store_lanes(to, values, count); }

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

template <class V>
INLINE bool is_zero(V bits) {
#if defined(__AVX512F__)
    if constexpr (sizeof bits == 64) return !_mm512_test_epi64_mask((__m512i)bits, (__m512i)bits);
#endif
#if defined(__AVX2__)
    if constexpr (sizeof bits == 32) return _mm256_testz_si256((__m256i)bits, (__m256i)bits);
    if constexpr (sizeof bits == 16) return _mm_testz_si128((__m128i)bits, (__m128i)bits);
#endif
    uint32_t any = 0;
    UNROLL for (int lane = 0; lane < LANES; ++lane) any |= bits[lane];
    return !any;
}

// Makes the compiler load values again. It would otherwise keep inputs or weights in registers, and
// spill the sums instead.
INLINE void forget_memory() { asm volatile("" ::: "memory"); }

// Adds to each lane the two products of its pairs of bf16. Only one instruction set has this.
template <class Pairs>
INLINE Floats dot_bf16(Floats sums, Pairs a, Pairs b) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
    static_assert(sizeof(Pairs) == 0);
    return sums;
#endif
}

// Loads one vector of float32 or bf16 values as float32.
INLINE Floats widen(const float* from) { return load<Floats>(from); }

INLINE Floats widen(const bf16* from) {
#if defined(__AVX512F__)
    return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)) << 16);
#elif defined(__AVX2__)
    // The load broadcasts for free, so this is one operation where extending and shifting are two.
    Words places;
    UNROLL for (int lane = 0; lane < LANES; ++lane) places[lane] = 0x01008080 + 0x02020000 * lane;
    const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(from));
    return (Floats)_mm256_shuffle_epi8(twice, (__m256i)places);
#else
    return (Floats)(__builtin_convertvector(load<Halves>(from), Words) << 16);
#endif
}

INLINE float to_float(float value) { return value; }

INLINE float to_float(bf16 value) {
    uint32_t bits = uint32_t(value) << 16;
    return load<float>(&bits);
}

// Converts a float32 to T. For bf16 it rounds to nearest even, and a NaN stays a NaN.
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

// Does the same for a vector.
template <class T>
INLINE auto narrowed(Floats values) {
    if constexpr (std::is_same_v<T, float>) {
        return values;
    } else {
        const Words bits = (Words)values, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        const Words words = values == values ? rounded : Words{} + 0x7fc0;
#if defined(__AVX512F__)
        return (Halves)_mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)words);
#elif defined(__AVX2__)
        const __m128i low = _mm256_castsi256_si128((__m256i)words);
        return (Halves)_mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)words, 1));
#else
        return __builtin_convertvector(words, Halves);
#endif
    }
}

template <class T>
using Narrowed = decltype(narrowed<T>(Floats{}));

// Stores min(count, LANES) values, as `narrow` converts them.
template <class T>
INLINE void store_narrowed(T* to, Floats values, i64 count) {
    store_lanes(to, narrowed<T>(values), count);
}

// Converts the first half of the lanes, or the second.
INLINE Doubles to_doubles(Floats values, int half) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtps_pd(0xff, half ? _mm512_maskz_extractf32x8_ps(0xff, values, 1)
                                            : _mm512_maskz_extractf32x8_ps(0xff, values, 0));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(values, 1)
                                : _mm256_castps256_ps128(values));
#else
    Doubles doubles;
    UNROLL for (int i = 0; i < LANES / 2; ++i) doubles[i] = values[half * LANES / 2 + i];
    return doubles;
#endif
}

// Returns the values as `store_narrowed` would leave them in T, apart from a NaN's bits.
template <class T>
INLINE Floats rounded_to(Floats values) {
    if constexpr (std::is_same_v<T, float>) return values;
    const Words bits = (Words)values, rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return values == values ? (Floats)rounded : values;
}

// Adds up the lanes, always in the same order.
INLINE float lane_sum(Floats values) {
    float sum = 0;
    UNROLL for (int lane = 0; lane < LANES; ++lane) sum += values[lane];
    return sum;
}

// Adds up the lanes in a fixed order, with a shorter chain of additions than `lane_sum` has.
INLINE float tree_sum(Floats values) {
    typedef float Quad __attribute__((vector_size(16)));
    const char* bytes = reinterpret_cast<const char*>(&values);
    Quad sum = load<Quad>(bytes);
    UNROLL for (int lane = 4; lane < LANES; lane += 4) sum += load<Quad>(bytes + 4 * lane);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Adds up the even lanes, and subtracts the odd ones.
INLINE float alternating_sum(Floats values) {
    Floats signs;
    UNROLL for (int lane = 0; lane < LANES; ++lane) signs[lane] = lane % 2 ? -1 : 1;
    return tree_sum(values * signs);
}

template <int FIRST, class V, int... I>
INLINE V every_other_lane(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (2 * I + FIRST)...);
#else
    return __builtin_shuffle(a, b, Words{(2 * I + FIRST)...});
#endif
}

// Reduces each of LANES vectors to one lane of the result, which is far cheaper than one by one.
template <class V, class Combine>
INLINE V reduce_each(V (&vectors)[LANES], const Combine& combine) {
    constexpr std::make_integer_sequence<int, LANES> lanes;
    UNROLL for (int count = LANES / 2; count; count /= 2)
        UNROLL for (int i = 0; i < count; ++i) {
            const V a = vectors[2 * i], b = vectors[2 * i + 1];
            vectors[i] =
                combine(every_other_lane<0>(a, b, lanes), every_other_lane<1>(a, b, lanes));
        }
    return vectors[0];
}

// Computes e^x as 2^n e^r with |r| <= ln(2)/2, where the Taylor series to r^7 is within an ulp. The
// result is exactly 0 below -87, so that a masked attention score has no weight.
// The vectors take each step together, since the series is one long chain.
template <int N>
INLINE void exponentiate(Floats (&x)[N]) {
    const Floats low = splat(-87.0f), high = splat(88.0f), rounder = splat(12582912.0f);
    Floats r[N], power[N], series[N];
    UNROLL for (int i = 0; i < N; ++i) {
        const Floats clamped = x[i] < low ? low : (x[i] > high ? high : x[i]);
        const Floats shifted = madd(clamped, splat(1.44269504f), rounder), n = shifted - rounder;
        r[i] = madd(n, splat(2.12194440e-4f), madd(n, splat(-0.693359375f), clamped));
        power[i] = x[i] < low ? Floats{} : (Floats)(((Words)shifted + 127) << 23);
        series[i] = splat(1.0f / 5040);
    }
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    UNROLL for (int term = 0; term < 7; ++term) UNROLL for (int i = 0; i < N; ++i)
        series[i] = madd(series[i], r[i], splat(terms[term]));
    UNROLL for (int i = 0; i < N; ++i) x[i] = series[i] * power[i];
}

INLINE Floats exponential(Floats x) {
    Floats one[] = {x};
    exponentiate(one);
    return one[0];
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

// Computes ln(1 + e^x) as max(x, 0) + 2 atanh(s), with s <= 1/3. It avoids libm, whose results vary
// between hosts.
INLINE Floats softplus(Floats x) {
    const Floats y = exponential(x > 0 ? -x : x), s = y / (y + 2.0f);
    Floats series = {};
    UNROLL for (int odd = 15; odd > 0; odd -= 2) series = madd(series, s * s, splat(2.0f / odd));
    return madd(series, s, x > 0 ? x : Floats{});
}

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// Turns a run-time `count` in 1..MAX into a compile-time constant, and calls `body` with it.
template <int MAX, class Body>
INLINE void with_constant(int count, Body&& body) {
    if (count == MAX) return body(std::integral_constant<int, MAX>{});
    if constexpr (MAX > 1) with_constant<MAX - 1>(count, body);
}
