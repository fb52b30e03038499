// The AVX-512 intrinsics that the kernels use, in plain C++, as Intel's manual describes them.
//
// Included before all else, it lets a compiler for AVX2 make the AVX-512 BF16 build.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>

namespace emulated {

#define INTRINSIC inline __attribute__((noinline, flatten))
#pragma GCC push_options
#pragma GCC optimize("O2")

template <class T, class V>
struct Lanes {
    T values[sizeof(V) / sizeof(T)];
    explicit Lanes(const V& vector) { std::memcpy(values, &vector, sizeof vector); }
    T operator[](int i) const { return values[i]; }
};

template <class T, class V>
Lanes<T, V> as(const V& vector) {
    return Lanes<T, V>(vector);
}

// Returns the vector whose lane i, of type T, is lane(i).
template <class T, class V = __m512i, class Lane>
V make(const Lane& lane) {
    T values[sizeof(V) / sizeof(T)];
    for (int i = 0; i < int(sizeof(V) / sizeof(T)); ++i) values[i] = lane(i);
    V vector;
    std::memcpy(&vector, values, sizeof vector);
    return vector;
}

// The bf16 instructions take a subnormal for zero.
inline float from_bf16(uint16_t half) {
    return as<float>(uint32_t(half & 0x7f80 ? half : half & 0x8000) << 16)[0];
}

inline uint16_t to_bf16(float value) {
    const uint32_t bits = as<uint32_t>(value)[0];
    if (value != value) return bits >> 16 | 0x40;
    return bits & 0x7f800000 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 & 0x8000;
}

template <class From, class To, class Result, class V>
INTRINSIC Result convert(int mask, V vector) {
    const auto a = as<From>(vector);
    return make<To, Result>([&](int i) { return mask >> i & 1 ? To(a[i]) : 0; });
}

template <class T>
INTRINSIC __m512i set1(T value) {
    return make<T>([&](int) { return value; });
}

template <class V>
INTRINSIC V load_halves(uint32_t mask, const void* from) {
    return make<uint16_t, V>([&](int i) { return mask >> i & 1 ? ((const uint16_t*)from)[i] : 0; });
}

template <class T>
INTRINSIC __m512i permute(__m512i first, __m512i indexes, __m512i second) {
    constexpr int N = 64 / sizeof(T);
    const auto a = as<T>(first), b = as<T>(second), x = as<T>(indexes);
    return make<T>([&](int i) { return (x[i] & N ? b : a)[x[i] % N]; });
}

template <int FIRST>
INTRINSIC __m512i unpack(__m512i even, __m512i odd) {
    const auto a = as<uint8_t>(even), b = as<uint8_t>(odd);
    return make<uint8_t>([&](int i) { return (i % 2 ? b : a)[i / 16 * 16 + FIRST + i % 16 / 2]; });
}

INTRINSIC __m512i shuffle(__m512i table, __m512i indexes) {
    const auto a = as<uint8_t>(table), x = as<uint8_t>(indexes);
    return make<uint8_t>([&](int i) { return x[i] & 128 ? 0 : a[i / 16 * 16 + x[i] % 16]; });
}

INTRINSIC __m512i packus(__m512i first, __m512i second) {
    const auto a = as<int16_t>(first), b = as<int16_t>(second);
    return make<uint8_t>(
        [&](int i) { return std::clamp<int>((i & 8 ? b : a)[i / 16 * 8 + i % 8], 0, 255); });
}

INTRINSIC __m512i cast(__m256i low) {  // The high half is undefined.
    return make<int64_t>([&](int i) { return i < 4 ? low[i] : -1; });
}

INTRINSIC __m512i broadcast(int mask, __m128i four) {
    return make<int32_t>([&](int i) { return mask >> i & 1 ? as<int32_t>(four)[i % 4] : 0; });
}

INTRINSIC __m256 extract(int mask, __m512 a, int half) {
    return make<float, __m256>([&](int i) { return mask >> i & 1 ? a[8 * half + i] : 0; });
}

INTRINSIC __m512 cvtph(int mask, __m256i halves) {
    const auto a = as<uint16_t>(halves);
    return make<float, __m512>([&](int i) { return mask >> i & 1 ? _cvtsh_ss(a[i]) : 0; });
}

INTRINSIC __m512i cvtne2(__m512 high, __m512 low) {
    return make<uint16_t>([&](int i) { return to_bf16(i < 16 ? low[i] : high[i - 16]); });
}

INTRINSIC __m512 fmadd(__m512 a, __m512 b, __m512 c) {
    return make<float, __m512>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

INTRINSIC __m512 dpbf16(__m512 sums, __m512bh first, __m512bh second) {
    const auto a = as<uint16_t>(first), b = as<uint16_t>(second);
    auto add = [&](int i, float c) { return __builtin_fmaf(from_bf16(a[i]), from_bf16(b[i]), c); };
    return make<float, __m512>([&](int i) { return add(2 * i, add(2 * i + 1, sums[i])); });
}

INTRINSIC __m512i dpbusd(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
    const auto a = as<uint8_t>(unsigned_bytes);
    const auto b = as<int8_t>(signed_bytes);
    const auto c = as<uint32_t>(sums);
    auto pair = [&](int i) { return a[i] * b[i] + a[i + 1] * b[i + 1]; };
    return make<uint32_t>([&](int i) { return c[i] + pair(4 * i) + pair(4 * i + 2); });
}

INTRINSIC __m512i mul_epu32(int mask, __m512i a, __m512i b) {
    return make<uint64_t>(
        [&](int i) { return mask >> i & 1 ? uint64_t(uint32_t(a[i])) * uint32_t(b[i]) : 0; });
}

INTRINSIC __m512 scalef(int mask, __m512 a, __m512 b) {
    return make<float, __m512>(
        [&](int i) { return mask >> i & 1 ? a[i] * std::exp2(std::floor(b[i])) : 0; });
}

INTRINSIC __m512 reduce(__m512 a, int mode) {
    if (mode != (_MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)) std::abort();
    return make<float, __m512>([&](int i) { return std::isinf(a[i]) ? 0 : a[i] - floorf(a[i]); });
}

INTRINSIC int compare(__m512 a, __m512 b, int predicate) {
    if (predicate != _CMP_NLT_UQ) std::abort();
    int mask = 0;
    for (int i = 0; i < 16; ++i) mask |= !(a[i] < b[i]) << i;
    return mask;
}

INTRINSIC int test(__m512i a, __m512i b) {
    int mask = 0;
    for (int i = 0; i < 8; ++i) mask |= bool(a[i] & b[i]) << i;
    return mask;
}

// This build has VNNI, so it never multiplies integers in these ways.
INTRINSIC __m512i never_run(__m512i, __m512i) { std::abort(); }

#pragma GCC pop_options
}  // namespace emulated

#define __AVX512F__ 1
#define __AVX512BF16__ 1
#define __builtin_cpu_supports(feature) 1
#define target(features) unused

#define _mm256_maskz_loadu_epi16 emulated::load_halves<__m256i>
#define _mm512_castsi256_si512 emulated::cast
#define _mm512_cmp_ps_mask emulated::compare
#define _mm512_cvtne2ps_pbh emulated::cvtne2
#define _mm512_dpbf16_ps emulated::dpbf16
#define _mm512_dpbusd_epi32 emulated::dpbusd
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_madd_epi16 emulated::never_run
#define _mm512_maddubs_epi16 emulated::never_run
#define _mm512_maskz_broadcast_i32x4 emulated::broadcast
#define _mm512_maskz_cvtepi32_epi16 emulated::convert<int32_t, int16_t, __m256i>
#define _mm512_maskz_cvtepi32_epi8 emulated::convert<int32_t, int8_t, __m128i>
#define _mm512_maskz_cvtepi8_epi32 emulated::convert<int8_t, int32_t, __m512i>
#define _mm512_maskz_cvtepu16_epi32 emulated::convert<uint16_t, int32_t, __m512i>
#define _mm512_maskz_cvtepu8_epi32 emulated::convert<uint8_t, int32_t, __m512i>
#define _mm512_maskz_cvtph_ps emulated::cvtph
#define _mm512_maskz_cvtps_pd emulated::convert<float, double, __m512d>
#define _mm512_maskz_extractf32x8_ps emulated::extract
#define _mm512_maskz_loadu_epi16 emulated::load_halves<__m512i>
#define _mm512_maskz_mul_epu32 emulated::mul_epu32
#define _mm512_maskz_scalef_ps emulated::scalef
#define _mm512_packus_epi16 emulated::packus
#define _mm512_permutex2var_epi16 emulated::permute<uint16_t>
#define _mm512_permutex2var_epi8 emulated::permute<uint8_t>
#define _mm512_reduce_ps emulated::reduce
#define _mm512_set1_epi16 emulated::set1<int16_t>
#define _mm512_set1_epi8 emulated::set1<int8_t>
#define _mm512_shuffle_epi8 emulated::shuffle
#define _mm512_test_epi64_mask emulated::test
#define _mm512_unpackhi_epi8 emulated::unpack<8>
#define _mm512_unpacklo_epi8 emulated::unpack<0>
