// FP8 (E4M3) numbers. model/kernels/kv_cache.py says how a cache's values are rounded to them.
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

// Shifting the bits into a float16 gives the value / 256.
INLINE Halves float16_bits(const e4m3* from) {
#if defined(__AVX512F__)
    const Halves extended = (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__AVX2__)
    const Halves extended = (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<i64>(from)));
#else
    const Halves extended = __builtin_convertvector(load<LaneBytes>(from), Halves);
#endif
    return extended << 7 & 0xbf80;
}

INLINE Floats widen_finite_over_256(const e4m3* from) {
    const Halves halves = float16_bits(from);
    return widen(reinterpret_cast<const f16*>(&halves));
}

// For NaN, whose seven bits are all set, adding 1 carries into the float16's highest exponent bit.
INLINE Floats widen(const e4m3* from) {
    Halves halves = float16_bits(from);
    halves |= (halves + 0x80) & 0x4000;
    return widen(reinterpret_cast<const f16*>(&halves)) * 0x1p8f;
}

// Calls body(C{}), where C is the type of a cache's values in a model of type T.
template <class T, class Body>
void with_cache_type(bool is_fp8, const Body& body) {
    if (is_fp8) body(e4m3{});
    else body(T{});
}
