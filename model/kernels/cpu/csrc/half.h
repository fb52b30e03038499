// IEEE half precision, in integer arithmetic, so that every instruction set rounds alike.
#pragma once

#include "simd.h"

enum class f16 : uint16_t {};

constexpr uint32_t REBIAS = (127 - 15) << 23;
// Beside 0.5, a float's last place is that of a subnormal half.
constexpr uint32_t ONE_HALF = 126 << 23;

// Rounds to nearest even. Each lane holds a half's bits.
INLINE Words to_half(Floats values) {
    const Words size = (Words)values & 0x7fffffff, sign = ((Words)values >> 16) & 0x8000;
    const Words small = (Words)((Floats)size + 0.5f) - ONE_HALF;
    const Words usual = (size - REBIAS + 0xfff + ((size >> 13) & 1)) >> 13;
    const Words huge = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    return sign | (size < (113 << 23) ? small : size < (143u << 23) ? usual : huge);
}

INLINE Floats from_half(Words bits) {
    const Words size = bits & 0x7fff;
    const Words small = (Words)((Floats)(size + ONE_HALF) - 0.5f), usual = (size << 13) + REBIAS;
    return (Floats)((bits & 0x8000) << 16 |
                    (size < 0x400 ? small : size < 0x7c00 ? usual : usual + REBIAS));
}

INLINE Floats load_some(const f16* from, i64 count) {
    return from_half(__builtin_convertvector(load_part<Halves>(from, count), Words));
}

INLINE void store_some(f16* to, Floats values, i64 count) {
    store_part(to, __builtin_convertvector(to_half(values), Halves), count);
}
