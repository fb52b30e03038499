// Sums of integer weights times int8 inputs, for quantized_tile.h.
//
// They are exact, so every instruction set gives the same sums.
#pragma once

#include "operands.h"

// Whether this processor has VNNI's dot product of bytes, for vectors of this build's width.
inline bool has_vnni() {
#if defined(__AVX512F__)
    return __builtin_cpu_supports("avx512vnni");
#elif defined(__AVX2__)
    return __builtin_cpu_supports("avxvnni");
#else
    return false;
#endif
}

inline bool& use_vnni() {
    static bool wanted = has_vnni();
    return wanted;
}

// Adds to each lane the four products of its unsigned bytes and its signed bytes.
INLINE void add_dot_vnni(SignedWords& sums, Words unsigned_bytes, Words signed_bytes) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
#elif defined(__AVX2__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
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

template <int BITS, bool VNNI, int R, int V>
struct IntegerProducts {
    using Decoder = Integers<BITS>;
    using Operand = char;
    // Without VNNI, two products of whole bytes could overflow 16 bits. So a weight's offset is
    // taken off, and its sign is moved to the input.
    static constexpr bool MOVES_SIGNS = BITS == 8 && !VNNI;

    const char* rows[R];  // Each points at an `InputGroup`.
    SignedWords sums[R][V];

    static i64 group_size(const PackedWeight weight) { return InputGroup::size(weight); }

    INLINE void start_group(const Strips<V>&, i64) {
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)
            sums[r][v] = SignedWords{} + (MOVES_SIGNS ? 0 : load<InputGroup>(rows[r]).correction);
    }

    INLINE void add_line(const Strips<V>& strips, i64 at, i64 input) {
        auto stored = [&](int v) { return load<Words>(strips.at(v, 4) + at); };
        auto inputs = [&](int r, int half) {
            return Words{} + load<uint32_t>(rows[r] + sizeof(InputGroup) + input + 4 * half);
        };
        if constexpr (VNNI) {
            UNROLL for (int half = 0; half < 8 / BITS; ++half) {
                Words weights[V];
                UNROLL for (int v = 0; v < V; ++v)
                    weights[v] = BITS == 8 ? stored(v) : stored(v) >> 4 * half & 0x0f0f0f0f;
                UNROLL for (int r = 0; r < R; ++r) {
                    const Words x = inputs(r, half);
                    UNROLL for (int v = 0; v < V; ++v) add_dot_vnni(sums[r][v], weights[v], x);
                }
            }
        } else if constexpr (MOVES_SIGNS) {
            UNROLL for (int v = 0; v < V; ++v) {
                const Words weights = stored(v) ^ Decoder::SIGN_BITS;
                const Words magnitudes = with_signs(weights, weights);
                UNROLL for (int r = 0; r < R; ++r)
                    sums[r][v] +=
                        pair_sums(pair_products(magnitudes, with_signs(inputs(r, 0), weights)));
            }
        } else {
            UNROLL for (int v = 0; v < V; ++v) {
                const Words low = stored(v) & 0x0f0f0f0f, high = stored(v) >> 4 & 0x0f0f0f0f;
                UNROLL for (int r = 0; r < R; ++r)
                    sums[r][v] += pair_sums(pair_products(low, inputs(r, 0)) +
                                            pair_products(high, inputs(r, 1)));
            }
        }
    }

    INLINE Floats group_sum(const Strips<V>& strips, i64 zero_points_at, int r, int v) const {
        const InputGroup group = load<InputGroup>(rows[r]);
        Floats sum = __builtin_convertvector(sums[r][v], Floats);
        if (__builtin_expect(zero_points_at, 0))  // These integers are small enough to be exact.
            sum += load_signed_bytes(strips.at(v, 1) + zero_points_at) *
                   float(group.correction / Decoder::OFFSET);
        return sum * group.scale;
    }

    INLINE void next_group(i64 size) {
        UNROLL for (int r = 0; r < R; ++r) rows[r] += sizeof(InputGroup) + size;
    }
};
