// Sums of integer weights times int8 inputs, for quantized_tile.h.
//
// They are exact, so every instruction set gives the same sums.
#pragma once

#if defined(__AVX2__)
#include <cpuid.h>
#endif

#include "operands.h"

// Lets a function use VNNI in a build that does not assume it. Its callees are compiled into it.
#if defined(__AVX512F__)
#define WITH_VNNI __attribute__((target("avx512vnni"), flatten))
#else
#define WITH_VNNI
#endif

// Whether this processor has VNNI's dot product of bytes, for vectors of this build's width.
inline bool has_vnni() {
#if defined(__AVX512F__)
    return __builtin_cpu_supports("avx512vnni");
#elif defined(__AVX2__)
    unsigned features, others;  // Many compilers' __builtin_cpu_supports does not know AVX-VNNI.
    return __get_cpuid_count(7, 1, &features, &others, &others, &others) && features >> 4 & 1;
#else
    return false;
#endif
}

inline bool& use_vnni() {
    static bool wanted = has_vnni();
    return wanted;
}

// Adds to each lane the four products of its unsigned bytes and its signed bytes.
WITH_VNNI inline SignedWords dot_vnni(SignedWords sums, Words unsigned_bytes, Words signed_bytes) {
#if defined(__AVX512F__)
    sums = (SignedWords)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)unsigned_bytes,
                                            (__m512i)signed_bytes);
#elif defined(__AVX2__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
    return sums;
}

typedef int16_t Shorts __attribute__((vector_size(LANES * 4)));
typedef int8_t SignedBytes __attribute__((vector_size(LANES * 4)));

// Returns the sums of neighbouring products of unsigned and signed bytes, which must fit.
INLINE Shorts pair_products(Words unsigned_bytes, Words signed_bytes) {
#if defined(__AVX512F__)
    return (Shorts)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
#elif defined(__AVX2__)
    return (Shorts)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
#else
    const HalfPairs a = (HalfPairs)unsigned_bytes, b = (HalfPairs)signed_bytes;
    return (Shorts)(a & 0xff) * ((Shorts)(b << 8) >> 8) + (Shorts)(a >> 8) * ((Shorts)b >> 8);
#endif
}

INLINE SignedWords pair_sums(Shorts values) {
#if defined(__AVX512F__)
    return (SignedWords)_mm512_madd_epi16((__m512i)values, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
    return (SignedWords)_mm256_madd_epi16((__m256i)values, _mm256_set1_epi16(1));
#else
    return ((SignedWords)((Words)values << 16) >> 16) + ((SignedWords)values >> 16);
#endif
}

// Negates each byte of `values` whose byte of `signs` is negative. It may zero it if that is 0.
INLINE Words with_signs(Words values, Words signs) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return (Words)_mm256_sign_epi8((__m256i)values, (__m256i)signs);
#else
    return (Words)((SignedBytes)signs < 0 ? -(SignedBytes)values : (SignedBytes)values);
#endif
}

template <class W, bool VNNI, int R, int V>
struct IntegerProducts {
    using Decoder = W;
    using Operand = char;  // A row points at an `InputGroup`.
    struct Staging {};
    static constexpr i64 GROUP_HEADER = sizeof(InputGroup);
    // Without VNNI, two products of whole bytes could overflow 16 bits. So a weight's offset is
    // taken off, and its sign is moved to the input.
    static constexpr bool MOVES_SIGNS = W::BITS == 8 && !VNNI;
    // Products of 4-bit weights are then summed in the two halves of each lane until the group
    // ends. Starting from its correction, a half never exceeds 32 * 8 * 127 for int4, nor
    // 16 * 12 * 127 for FP4, whose groups are no longer than 32.
    static constexpr bool SUMS_IN_HALVES = W::BITS == 4 && !VNNI;
    static constexpr bool DEFERS_ZERO_POINTS = !std::is_same_v<W, Fp4>;
    static constexpr int HALVES = 8 / W::BITS;  // Of a line: each has four inputs.
    using Sum = std::conditional_t<SUMS_IN_HALVES, Shorts, SignedWords>;

    static i64 group_size(const PackedWeight weight) { return InputGroup::size(weight); }

    static INLINE int32_t correction(const char* row) {
        return load<int32_t>(row + offsetof(InputGroup, correction));
    }

    // Starts with what the weights' offset will add, negated.
    static INLINE void start(Sum (&sums)[R][V], const char* const* rows) {
        UNROLL for (int r = 0; r < R; ++r) {
            const int32_t halves = load<int32_t>(rows[r] + offsetof(InputGroup, half_corrections));
            const int32_t first = MOVES_SIGNS ? 0 : SUMS_IN_HALVES ? halves : correction(rows[r]);
            UNROLL for (int v = 0; v < V; ++v) sums[r][v] = (Sum)(SignedWords{} + first);
        }
    }

    static INLINE void add_line(Sum (&sums)[R][V], const char* const* rows, i64 input,
                                const Strips<V>& strips, i64 at, i64, Staging&) {
        auto inputs = [&](int r, int half) ALWAYS_INLINE {
            return Words{} + load<uint32_t>(rows[r] + sizeof(InputGroup) + input + 4 * half);
        };
        if constexpr (MOVES_SIGNS) {
            UNROLL for (int v = 0; v < V; ++v) {
                const Words weights = load<Words>(strips.at(v, 4) + at) ^ W::FLIPPED_BITS;
                const Words magnitudes = with_signs(weights, weights);
                UNROLL for (int r = 0; r < R; ++r)
                    sums[r][v] +=
                        pair_sums(pair_products(magnitudes, with_signs(inputs(r, 0), weights)));
            }
        } else if constexpr (R == 1) {
            UNROLL for (int v = 0; v < V; ++v) UNROLL for (int half = 0; half < HALVES; ++half)
                sums[0][v] = add(sums[0][v], W::unsigned_bytes(strips.at(v, 4) + at, half),
                                 inputs(0, half));
        } else {
            auto add_half = [&](int half) ALWAYS_INLINE {
                Words weights[V];
                UNROLL for (int v = 0; v < V; ++v)
                    weights[v] = W::unsigned_bytes(strips.at(v, 4) + at, half);
                UNROLL for (int r = 0; r < R; ++r) {
                    const Words x = inputs(r, half);
                    UNROLL for (int v = 0; v < V; ++v) sums[r][v] = add(sums[r][v], weights[v], x);
                }
            };
            add_half(0);
            // Given both halves at once, the compiler would add their products to each other
            // first, and run out of registers. This jump is never taken, but it keeps them apart.
            if constexpr (SUMS_IN_HALVES && LANES == 8) asm goto("" : : : : done);
            if constexpr (HALVES == 2 && LANES == 16 && R > 4) forget_memory();
            if constexpr (HALVES == 2) add_half(1);
        }
    done:;
    }

    static INLINE void end(Sum (&)[R][V], const char* const*, Staging&) {}

    static INLINE Floats finish(Sum sum, const char* row, const char* zero_points) {
        SignedWords total = SUMS_IN_HALVES ? pair_sums((Shorts)sum) : (SignedWords)sum;
        if (zero_points) total += load_signed_bytes(zero_points) * (correction(row) / W::OFFSET);
        return to_floats(total) * load<float>(row + offsetof(InputGroup, scale));
    }

  private:
    static INLINE Sum add(Sum sum, Words weights, Words inputs) {
        if constexpr (VNNI) return dot_vnni(sum, weights, inputs);
        else return sum + pair_products(weights, inputs);
    }
};
