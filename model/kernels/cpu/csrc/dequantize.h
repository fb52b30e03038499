// The quantised weight formats, and how their values are converted to float32 in registers.
//
// Each type of values is a struct with the same members (gemm_panel.h explains panels and lines):
//   INPUTS_PER_LINE  is how many input features one line holds for each column,
//   COLUMN_BYTES     and how many bytes those take.
//   scales           loads the scales of LANES columns, of a type that these values can have.
//   dequantize       reads 2 * LANES columns of one line, and calls use(input, first, second)
//                    with two vectors of unscaled weights for each input feature in turn.
#pragma once

#include "half.h"

// The codes of encodings.py.
enum class ValueType { E2M1 = 4, INT4 = 5, E4M3 = 8, INT8 = 9 };
enum class ScaleType { FLOAT32, BFLOAT16, FLOAT16, E8M0, E4M3, PAIRED };

// The parts of `WeightFormat.code`.
struct Format {
    ValueType values;
    ScaleType scales;
    bool zero_points;

    explicit Format(i64 code)
        : values(ValueType(code & 15)), scales(ScaleType(code >> 4 & 7)), zero_points(code >> 7) {}

    int value_bits() const {
        return values == ValueType::E2M1 || values == ValueType::INT4 ? 4 : 8;
    }
    int scale_bytes() const {
        if (scales == ScaleType::E8M0 || scales == ScaleType::E4M3) return 1;
        return scales == ScaleType::FLOAT32 ? 4 : 2;
    }
    int global_scale_bytes() const { return scales == ScaleType::E4M3 ? 4 : 0; }
};

typedef int32_t SignedWords __attribute__((vector_size(LANES * 4)));
typedef int16_t HalfPairs __attribute__((vector_size(LANES * 4)));  // 2 * LANES float16 values.

INLINE void widen_halves(HalfPairs halves, Floats& first, Floats& second) {
#if defined(__AVX512F__)
    first = _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(0xf, (__m512i)halves, 0));
    second =
        _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_extracti64x4_epi64(0xf, (__m512i)halves, 1));
#elif defined(__AVX2__)
    first = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)halves));
    second = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)halves, 1));
#else
    first = load_masked(reinterpret_cast<const f16*>(&halves), LANES);
    second = load_masked(reinterpret_cast<const f16*>(&halves) + LANES, LANES);
#endif
}

INLINE Floats load_signed_bytes(const char* at) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtepi32_ps(0xffff, _mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(at)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at)));
#else
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<Bytes>(at), Floats);
#endif
}

INLINE Words load_unsigned_bytes(const char* at) {
#if defined(__AVX512F__)
    return (Words)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(at));
#elif defined(__AVX2__)
    return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<i64>(at)));
#else
    Words bytes;
    for (int lane = 0; lane < LANES; ++lane) bytes[lane] = uint8_t(at[lane]);
    return bytes;
#endif
}

struct WithoutZeroPoints {
    static constexpr bool ZERO_POINTS = false;
};

// Integers of type W, from which the tile subtracts a zero point for each group.
template <class W>
struct WithZeroPoints : W {
    static constexpr bool ZERO_POINTS = true;
};

// FP8 (E4M3), with float32 scales. Shifting an FP8 value into the bits of a float16 gives that
// value / 256, subnormals included, so `scales` multiplies by 256.
struct Fp8 : WithoutZeroPoints {
    static constexpr int INPUTS_PER_LINE = 2, COLUMN_BYTES = 2;

    static INLINE Floats scales(const char* from, ScaleType type) {
        if (type == ScaleType::FLOAT32) return load<Floats>(from) * 0x1p8f;
        // The two halves that a pair of columns holds lie side by side, and make one float32.
        typedef uint32_t Shared __attribute__((vector_size(LANES * 2)));
        typedef uint64_t Pairs __attribute__((vector_size(LANES * 4)));
        const Pairs pairs = __builtin_convertvector(load<Shared>(from), Pairs);
        return (Floats)(pairs | pairs << 32) * 0x1p8f;
    }

    template <class Use>
    static INLINE void dequantize(const char* at, const Use& use) {
        const HalfPairs pairs = load<HalfPairs>(at);
        UNROLL for (int input = 0; input < INPUTS_PER_LINE; ++input) {
            Floats first, second;
            widen_halves((input ? pairs : pairs << 8) >> 1 & int16_t(0xbf80), first, second);
            use(input, first, second);
        }
    }
};

// Integers in two's complement, with scales in float32, bf16 or float16.
struct Integers : WithoutZeroPoints {
    static INLINE Floats scales(const char* from, ScaleType type) {
        if (type == ScaleType::FLOAT32) return load<Floats>(from);
        if (type == ScaleType::BFLOAT16) return widen(reinterpret_cast<const bf16*>(from));
        return load_masked(reinterpret_cast<const f16*>(from), LANES);
    }
};

struct Int8 : Integers {
    static constexpr int INPUTS_PER_LINE = 1, COLUMN_BYTES = 1;

    template <class Use>
    static INLINE void dequantize(const char* at, const Use& use) {
        use(0, load_signed_bytes(at), load_signed_bytes(at + LANES));
    }
};

// A column has one 32-bit word in a line, with its first input in the lowest four bits.
struct Int4 : Integers {
    static constexpr int INPUTS_PER_LINE = 8, COLUMN_BYTES = 4;

    static INLINE Floats value(Words words, int input) {
        return __builtin_convertvector((SignedWords)(words << (28 - 4 * input)) >> 28, Floats);
    }

    template <class Use>
    static INLINE void dequantize(const char* at, const Use& use) {
        const Words first = load<Words>(at), second = load<Words>(at + sizeof(Words));
        UNROLL for (int input = 0; input < INPUTS_PER_LINE; ++input)
            use(input, value(first, input), value(second, input));
    }
};

// The low and the high bytes of E2M1's values as bf16.
alignas(16) constexpr uint8_t E2M1[2][16] = {
    {0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0, 0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0},
    {0, 0x3f, 0x3f, 0x3f, 0x40, 0x40, 0x40, 0x40, 0x80, 0xbf, 0xbf, 0xbf, 0xc0, 0xc0, 0xc0, 0xc0},
};

// Converts one FP4 value in each byte to bf16, by table lookup. Of every 16 bytes, pairs[0] gets
// the first 8 and pairs[1] the last 8.
INLINE void e2m1_to_bf16(Words nibbles, Words (&pairs)[2]) {
#if defined(__AVX512F__)
    auto part = [=](int half) {
        const __m512i table = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(E2M1[half]));
        return _mm512_shuffle_epi8(table, (__m512i)nibbles);
    };
    pairs[0] = (Words)_mm512_unpacklo_epi8(part(0), part(1));
    pairs[1] = (Words)_mm512_unpackhi_epi8(part(0), part(1));
#elif defined(__AVX2__)
    auto part = [=](int half) {
        const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(E2M1[half]));
        return _mm256_shuffle_epi8(table, (__m256i)nibbles);
    };
    pairs[0] = (Words)_mm256_unpacklo_epi8(part(0), part(1));
    pairs[1] = (Words)_mm256_unpackhi_epi8(part(0), part(1));
#else
    uint8_t bytes[16], values[32];
    store(bytes, nibbles);
    for (int i = 0; i < 32; ++i) values[i] = E2M1[i % 2][bytes[i / 2]];
    std::memcpy(pairs, values, sizeof values);
#endif
}

// FP4 (E2M1), with scales in E8M0 (MXFP4) or E4M3 (NVFP4).
struct Fp4 : WithoutZeroPoints {
    static constexpr int INPUTS_PER_LINE = 8, COLUMN_BYTES = 4;

    // Returns which byte of a line holds a column's input. Inputs 0-3 are in low nibbles, and
    // inputs 4-7 in high nibbles.
    static INLINE int byte_offset(int column, int input) {
        return column / 4 * 16 + input % 4 / 2 * 8 + column % 4 * 2 + input % 2;
    }

    static INLINE Floats scales(const char* from, ScaleType type) {
        const Words bytes = load_unsigned_bytes(from);
        if (type == ScaleType::E8M0) return (Floats)(bytes << 23);
        return from_half((bytes & 0x7f) << 7 | (bytes & 0x80) << 8) * 0x1p8f;
    }

    template <class Use>
    static INLINE void dequantize(const char* at, const Use& use) {
        UNROLL for (int half = 0; half < 2; ++half) {
            Words a[2], b[2];
            e2m1_to_bf16(load<Words>(at) >> 4 * half & 0x0f0f0f0f, a);
            e2m1_to_bf16(load<Words>(at + sizeof(Words)) >> 4 * half & 0x0f0f0f0f, b);
            UNROLL for (int pair = 0; pair < 2; ++pair) {
                const int input = 4 * half + 2 * pair;
                use(input, (Floats)(a[pair] << 16), (Floats)(b[pair] << 16));
                use(input + 1, (Floats)(a[pair] & 0xffff0000u), (Floats)(b[pair] & 0xffff0000u));
            }
        }
    }
};

// Calls body(W{}), where W is the struct that decodes the format's values.
template <class Body>
INLINE void with_decoder(Format format, const Body& body) {
    switch (format.values) {
        case ValueType::E2M1: return body(Fp4{});
        case ValueType::E4M3: return body(Fp8{});
        case ValueType::INT4:
            return format.zero_points ? body(WithZeroPoints<Int4>{}) : body(Int4{});
        case ValueType::INT8:
            return format.zero_points ? body(WithZeroPoints<Int8>{}) : body(Int8{});
    }
}

// The type of weights in any of these formats. Only a tile is compiled for each of them.
struct Quantized {};
