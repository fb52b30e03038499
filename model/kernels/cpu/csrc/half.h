// Conversions between float32 and float16. Rounding uses integer arithmetic, so that every
// instruction set does it in the same way.
#pragma once

#include "simd.h"

enum class f16 : uint16_t {};

constexpr uint32_t REBIAS = (127 - 15) << 23;
// The bits of 0.5f. Its ulp equals that of a subnormal float16, so adding 0.5f rounds to one.
constexpr uint32_t ONE_HALF = 126 << 23;

// Rounds to nearest even. Each lane of the result holds the bits of one float16.
INLINE Words to_half(Floats values) {
    const Words magnitude = (Words)values & 0x7fffffff, sign = ((Words)values >> 16) & 0x8000;
    const Words subnormal = (Words)((Floats)magnitude + 0.5f) - ONE_HALF;
    const Words normal = (magnitude - REBIAS + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const Words inf_or_nan = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    return sign | (magnitude < (113 << 23)    ? subnormal
                   : magnitude < (143u << 23) ? normal
                                              : inf_or_nan);
}

INLINE Floats from_half(Words bits) {
    const Words magnitude = bits & 0x7fff;
    const Words subnormal = (Words)((Floats)(magnitude + ONE_HALF) - 0.5f),
                normal = (magnitude << 13) + REBIAS;
    return (Floats)((bits & 0x8000) << 16 | (magnitude < 0x400    ? subnormal
                                             : magnitude < 0x7c00 ? normal
                                                                  : normal + REBIAS));
}

INLINE Floats widen(const f16* from) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#else
    return from_half(__builtin_convertvector(load<Halves>(from), Words));
#endif
}

INLINE Floats load_masked(const f16* from, i64 count) {
    return from_half(__builtin_convertvector(load_lanes<Halves>(from, count), Words));
}

INLINE void store_masked(f16* to, Floats values, i64 count) {
    store_lanes(to, __builtin_convertvector(to_half(values), Halves), count);
}
