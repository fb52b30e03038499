// Sums of FP8 weights times one row, for quantized_tile.h, on AMD's processors with AVX2.
//
// Converting through float16 bounds a single row. Here a code is shifted straight into a float32,
// which is then 2^-120 of the weight, and the inputs are scaled up to make up for that. The sums
// have the bits of `FloatProducts`. Subnormal weights stay subnormal, which is slow on Intel's.
#pragma once

#include "quantized_tile.h"

#if defined(__AVX2__) && !defined(__AVX512F__)
#define BUILT_WITH_SHIFTED_FP8

template <int V>
struct ShiftedFp8Products : FloatProducts<Fp8, float, 1, V> {
    using Staging = typename FloatProducts<Fp8, float, 1, V>::Staging;

    // Whether scaling changes no rounding: each input is 0 or lies between 2^-77 and 2^47.
    static bool suits(const float* row, i64 size) {
        constexpr unsigned FLUSHES_SUBNORMALS = 0x8040;
        if (!IS_AMD || _mm_getcsr() & FLUSHES_SUBNORMALS) return false;
        Words least = ~Words{}, most = {};
        for (i64 i = 0; i < size; i += LANES) {  // A row is padded with zeros.
            const Words magnitudes = load<Words>(row + i) & 0x7fffffff, below = magnitudes - 1;
            least = below < least ? below : least, most = magnitudes > most ? magnitudes : most;
        }
        return !_mm256_movemask_ps((__m256)(least < (127u - 77) << 23 | most >= (127u + 47) << 23));
    }

    // Until the group ends, each pair of vectors has the even columns and then the odd ones.
    static INLINE void add_line(Floats (&sums)[1][V], const float* const* rows, i64 input,
                                const Strips<V>& strips, i64 at, i64, Staging&) {
        const Floats x[] = {splat(rows[0][input]) * 0x1p80f, splat(rows[0][input + 1]) * 0x1p80f};
        UNROLL for (int v = 0; v < V; v += 2) {
            const __m256i pairs = load<__m256i>(strips.at(v, Fp8::COLUMN_BYTES) + at);
            UNROLL for (int i = 0; i < 2; ++i) {
                const __m256i high = i ? pairs : _mm256_slli_epi16(pairs, 8);
                const auto even = (Words)_mm256_madd_epi16(high, _mm256_set1_epi32(1 << 12));
                const auto odd = (Words)_mm256_srai_epi32(high, 4);
                sums[0][v] = madd((Floats)(even & 0x87f00000u), x[i], sums[0][v]);
                sums[0][v + 1] = madd((Floats)(odd & 0x87f00000u), x[i], sums[0][v + 1]);
            }
        }
    }

    static INLINE void end(Floats (&sums)[1][V], const float* const*, Staging&) {
        UNROLL for (int v = 0; v < V; v += 2) {
            const Floats even = sums[0][v] * 0x1p32f, odd = sums[0][v + 1] * 0x1p32f;
            const __m256 low = _mm256_unpacklo_ps(even, odd), high = _mm256_unpackhi_ps(even, odd);
            sums[0][v] = _mm256_permute2f128_ps(low, high, 0x20);
            sums[0][v + 1] = _mm256_permute2f128_ps(low, high, 0x31);
        }
    }
};

#endif
