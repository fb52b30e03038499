// The values of an FP8 KV cache. See model/kernels/kv_cache.py for how they are rounded.
#pragma once

#include "half.h"

enum class e4m3 : uint8_t {};

// Integer arithmetic makes every instruction set round in the same way.
template <>
INLINE e4m3 narrow<e4m3>(float value) {
    const uint32_t sign = load<uint32_t>(&value) >> 24 & 0x80;
    if (!std::isfinite(value)) return e4m3{0x7f};
    const float magnitude = std::fmin(std::fabs(value), 448.0f);
    // The ulp of 2^14 equals that of a subnormal E4M3 value, so adding 2^14 rounds to one.
    const float shifted = magnitude + 0x1p14f;
    const uint32_t bits = load<uint32_t>(&magnitude);
    const uint32_t normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return e4m3(sign | (magnitude < 0x1p-6f ? load<uint32_t>(&shifted) & 0xf : normal));
}

// Shifting the bits into a float16 gives the value / 256. For NaN, whose seven bits are all set,
// adding 1 carries into the float16's highest exponent bit.
INLINE Floats widen(const e4m3* from) {
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    Halves halves = __builtin_convertvector(load<Bytes>(from), Halves) << 7 & 0xbf80;
    halves |= (halves + 0x80) & 0x4000;
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves) * 0x1p8f;
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)halves) * 0x1p8f;
#else
    return from_half(__builtin_convertvector(halves, Words)) * 0x1p8f;
#endif
}

// Calls body(C{}), where C is the type of a cache's values in a model of type T.
template <class T, class Body>
void with_cache_type(bool is_fp8, const Body& body) {
    if (is_fp8) body(e4m3{});
    else body(T{});
}
