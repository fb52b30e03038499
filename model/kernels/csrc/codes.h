// Weights of 8 and 4 bits, and how their codes become floats.
//
// Shifting a code into a half's bits gives its value times a power of two, subnormals included.
// That power is folded into the scale.
#pragma once

#include "half.h"

typedef int16_t Pairs __attribute__((vector_size(LANES * 4)));  // Two vectors' worth of halves.
typedef int8_t Bytes __attribute__((vector_size(LANES * 2)));

INLINE Pairs spread(const char* from) {
#if defined(__AVX512F__)
    return (Pairs)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
    return (Pairs)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
    return __builtin_convertvector(load<Bytes>(from), Pairs);
#endif
}

INLINE void widen_halves(Pairs halves, Floats& first, Floats& second) {
#if defined(__AVX512F__)
    first = _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(0xf, (__m512i)halves, 0));
    second = _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(0xf, (__m512i)halves, 1));
#elif defined(__AVX2__)
    first = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves));
    second = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)halves, 1));
#else
    first = load_some(reinterpret_cast<const f16*>(&halves), LANES);
    second = load_some(reinterpret_cast<const f16*>(&halves) + LANES, LANES);
#endif
}

// E4M3, with a float32 scale for each group of inputs.
struct Fp8 {
    static constexpr int PER_BYTE = 1, SCALE_BYTES = 4;

    static INLINE Floats scales(const char* from) { return load<Floats>(from) * 0x1p8f; }
    static INLINE Pairs halves(Pairs bytes, int) { return (bytes << 7) & int16_t(0xbf80); }
};

// E2M1, the lower half of a byte first, with an E8M0 scale for each group of inputs.
struct Fp4 {
    static constexpr int PER_BYTE = 2, SCALE_BYTES = 1;

    static INLINE Floats scales(const char* from) {
        Words exponents;
#if defined(__AVX512F__)
        exponents = (Words)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from));
#elif defined(__AVX2__)
        exponents = (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<i64>(from)));
#else
        for (int lane = 0; lane < LANES; ++lane) exponents[lane] = uint8_t(from[lane]);
#endif
        return (Floats)(exponents << 23) * 0x1p14f;
    }
    static INLINE Pairs halves(Pairs bytes, int which) {
        return (which ? bytes << 5 : (bytes << 12) >> 3) & int16_t(0x8e00);
    }
};

template <class W>
constexpr bool CODED = std::is_class_v<W>;
