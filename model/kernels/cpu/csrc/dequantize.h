// The quantised weight formats, and how their values are converted to floats in registers.
//
// Each type of values is a struct with the same members (panels.h explains panels and lines):
//   INPUTS_PER_LINE  is how many input features one line holds for each column,
//   COLUMN_BYTES     and how many bytes those take.
//   scales           loads the scales of LANES columns, of a type that these values can have.
//   pack             writes a column's part of one line, from the same inputs in a row's order.
//   dequantize       reads 2 * LANES columns of one line, and calls use(input, first, second)
//                    with two vectors of unscaled float32 weights for each input feature in turn.
// A type that bf16 holds exactly may have `to_bf16` in place of the last. Each lane that it passes
// to `use` holds the weights of two inputs.
#pragma once

#include "e4m3.h"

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
    bool is_integer() const { return values == ValueType::INT4 || values == ValueType::INT8; }
    int scale_bytes() const {
        if (scales == ScaleType::E8M0 || scales == ScaleType::E4M3) return 1;
        return scales == ScaleType::FLOAT32 ? 4 : 2;
    }
    int global_scale_bytes() const { return scales == ScaleType::E4M3 ? 4 : 0; }
};

typedef int32_t SignedWords __attribute__((vector_size(LANES * 4)));
typedef uint16_t HalfPairs __attribute__((vector_size(LANES * 4)));  // 2 * LANES 16-bit values.

INLINE Floats to_floats(SignedWords values) { return __builtin_convertvector(values, Floats); }

INLINE SignedWords load_signed_bytes(const char* at) {
#if defined(__AVX512F__)
    return (SignedWords)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(at));
#elif defined(__AVX2__)
    return (SignedWords)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at));
#else
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<Bytes>(at), SignedWords);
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

// Returns where, in 16 bytes for each four columns, two of a column's bytes must lie so that
// unpacking bytes to words puts them in the column's lane of the low or the `high` result.
INLINE int unpacked_offset(int column, bool high) {
    return column / 4 * 16 + high * 8 + column % 4 * 2;
}

// FP8 (E4M3), with float32 scales. The values are decoded as 1 / 256 of themselves, which is what
// shifting their bits into a float16 gives, and `scales` makes up for it.
struct Fp8 {
    static constexpr int INPUTS_PER_LINE = 2, COLUMN_BYTES = 2;

    static INLINE Floats scales(const char* from, ScaleType type) {
        if (type == ScaleType::FLOAT32) return load<Floats>(from) * 0x1p8f;
        // The two halves that a pair of columns holds lie side by side, and make one float32.
        typedef uint32_t Shared __attribute__((vector_size(LANES * 2)));
        typedef uint64_t Pairs __attribute__((vector_size(LANES * 4)));
        const Pairs pairs = __builtin_convertvector(load<Shared>(from), Pairs);
        return (Floats)(pairs | pairs << 32) * 0x1p8f;
    }

#if defined(__AVX512BF16__)
    static constexpr bool HAS_BF16 = true;

    // The low and the high byte of each magnitude as bf16.
    struct Table {
        alignas(64) uint8_t bytes[2][128] = {};

        constexpr Table() {
            for (int code = 1; code < 128; ++code) {
                int exponent = code >> 3, mantissa = code & 7;
                if (!exponent)
                    for (exponent = 1; mantissa < 8; mantissa *= 2) --exponent;
                const int bits = (exponent + 112) << 7 | (mantissa & 7) << 4;
                bytes[0][code] = bits & 0xff;
                bytes[1][code] = bits >> 8;
            }
        }
    };

    static void pack(char* line, const char* from, int column) {
        const int within = unpacked_offset(column % LANES, column / LANES % 2);
        std::memcpy(line + column / (2 * LANES) * sizeof(Words) + within, from, COLUMN_BYTES);
    }

    template <class Use>
    static INLINE void to_bf16(const char* at, const Use& use) {
        static constexpr Table TABLE;
        const __m512i codes = load<__m512i>(at);
        auto look_up = [=](const uint8_t* bytes) {
            return _mm512_permutex2var_epi8(load<__m512i>(bytes), codes, load<__m512i>(bytes + 64));
        };
        const __m512i low = look_up(TABLE.bytes[0]);
        const __m512i high = look_up(TABLE.bytes[1]) | (codes & _mm512_set1_epi8(-128));
        use(0, (Words)_mm512_unpacklo_epi8(low, high), (Words)_mm512_unpackhi_epi8(low, high));
    }
#else
    static constexpr bool HAS_BF16 = false;

    static void pack(char* line, const char* from, int column) {
        std::memcpy(line + column * COLUMN_BYTES, from, COLUMN_BYTES);
    }

    template <class Use>
    static INLINE void dequantize(const char* at, const Use& use) {
        typedef int16_t SignedPairs __attribute__((vector_size(LANES * 4)));
        const SignedPairs pairs = load<SignedPairs>(at);
        UNROLL for (int input = 0; input < INPUTS_PER_LINE; ++input) {
            const SignedPairs bits = (input ? pairs : pairs << 8) >> 1 & int16_t(0xbf80);
            const f16* halves = reinterpret_cast<const f16*>(&bits);
            use(input, widen(halves), widen(halves + LANES));
        }
    }
#endif
};

// FP4 (E2M1), with E8M0 scales, or with E4M3 scales and a global one.
struct Fp4 {
    static constexpr int INPUTS_PER_LINE = 8, COLUMN_BYTES = 4;
    static constexpr bool HAS_BF16 = true;

    static INLINE Floats scales(const char* from, ScaleType type) {
        if (type == ScaleType::E8M0) return (Floats)(load_unsigned_bytes(from) << 23);
        return widen(reinterpret_cast<const e4m3*>(from));
    }

    // Returns the value with that code as bf16.
    static constexpr uint16_t value(int code) {
        const int magnitude = code & 7;
        return (code & 8) << 12 | (magnitude < 2 ? magnitude * 0x3f00 : 0x3f00 + magnitude * 0x40);
    }

#if defined(__AVX2__) && !defined(__AVX512F__)
    // Inputs 0-3 are in low nibbles, and inputs 4-7 in high nibbles.
    static void pack(char* line, const char* from, int column) {
        const uint32_t values = load<uint32_t>(from);
        for (int input = 0; input < 4; ++input)
            line[unpacked_offset(column, input / 2) + input % 2] =
                (values >> 4 * input & 0x0f) | (values >> (4 * input + 12) & 0xf0);
    }

    template <class Use>
    static INLINE void to_bf16(const char* at, const Use& use) {
        auto look_up = [](__m256i codes, int shift) {
            uint8_t bytes[32];
            for (int code = 0; code < 32; ++code) bytes[code] = value(code) >> shift;
            return _mm256_shuffle_epi8(load<__m256i>(bytes), codes);
        };
        UNROLL for (int half = 0; half < 2; ++half) {
            Words pairs[2][2];
            UNROLL for (int v = 0; v < 2; ++v) {
                const Words codes = load<Words>(at + v * sizeof(Words)) >> 4 * half & 0x0f0f0f0f;
                const __m256i low = look_up((__m256i)codes, 0), high = look_up((__m256i)codes, 8);
                pairs[0][v] = (Words)_mm256_unpacklo_epi8(low, high);
                pairs[1][v] = (Words)_mm256_unpackhi_epi8(low, high);
            }
            UNROLL for (int pair = 0; pair < 2; ++pair)
                use(4 * half + 2 * pair, pairs[pair][0], pairs[pair][1]);
        }
    }
#else
    // A column's first 16 bits hold its even inputs, and the second its odd ones.
    static void pack(char* line, const char* from, int column) {
        uint32_t word = 0;
        for (int pair = 0; pair < 4; ++pair)
            word |= uint32_t((from[pair] & 0x0f) | (from[pair] & 0xf0) << 12) << 4 * pair;
        store(line + column * COLUMN_BYTES, word);
    }

    // Decodes the lowest four bits of each 16.
    static INLINE Words look_up(HalfPairs codes) {
        HalfPairs values;
#if defined(__AVX512F__)
        for (int code = 0; code < 32; ++code) values[code] = value(code);
        return (Words)_mm512_permutexvar_epi16((__m512i)codes, (__m512i)values);
#else
        const HalfPairs magnitude = codes & 7;
        values = magnitude < 2 ? magnitude * 0x3f00 : 0x3f00 + magnitude * 0x40;
        return (Words)((codes & 8) << 12 | values);
#endif
    }

    template <class Use>
    static INLINE void to_bf16(const char* at, const Use& use) {
        const HalfPairs first = load<HalfPairs>(at), second = load<HalfPairs>(at + sizeof(Words));
        UNROLL for (int pair = 0; pair < 4; ++pair)
            use(2 * pair, look_up(first >> 4 * pair), look_up(second >> 4 * pair));
    }
#endif
};

// Integers, with scales in float32, bf16 or float16. A column has one 32-bit word in a line, whose
// bytes hold four inputs in order: for int4, in their low nibbles, and four more in their high
// ones. They are stored plus OFFSET, which makes them unsigned, as integer dot products need.
template <int BITS>
struct Integers {
    static constexpr int INPUTS_PER_LINE = 32 / BITS, COLUMN_BYTES = 4, OFFSET = 1 << (BITS - 1);
    static constexpr uint32_t SIGN_BITS = BITS == 8 ? 0x80808080 : 0x88888888;
    static constexpr bool HAS_BF16 = false;

    static INLINE Floats scales(const char* from, ScaleType type) {
        if (type == ScaleType::FLOAT32) return load<Floats>(from);
        if (type == ScaleType::BFLOAT16) return widen(reinterpret_cast<const bf16*>(from));
        return widen(reinterpret_cast<const f16*>(from));
    }

    static constexpr int first_bit(int input) { return input % 4 * 8 + input / 4 * 4; }

    static void pack(char* line, const char* from, int column) {
        const uint32_t values = load<uint32_t>(from);
        uint32_t word = 0;
        UNROLL for (int input = 0; input < INPUTS_PER_LINE; ++input)
            word |= (values >> BITS * input & (2 * OFFSET - 1)) << first_bit(input);
        store(line + column * COLUMN_BYTES, word ^ SIGN_BITS);
    }

    template <class Use>
    static INLINE void dequantize(const char* at, const Use& use) {
        auto value = [=](int v, int input) {
            const Words words = load<Words>(at + v * sizeof(Words)) ^ SIGN_BITS;
            const SignedWords on_top = (SignedWords)(words << (32 - BITS - first_bit(input)));
            return to_floats(on_top >> (32 - BITS));
        };
        UNROLL for (int input = 0; input < INPUTS_PER_LINE; ++input)
            use(input, value(0, input), value(1, input));
    }
};

// Calls body(W{}), where W is the struct that decodes the format's values.
template <class Body>
INLINE void with_decoder(Format format, const Body& body) {
    switch (format.values) {
        case ValueType::E2M1: return body(Fp4{});
        case ValueType::E4M3: return body(Fp8{});
        case ValueType::INT4: return body(Integers<4>{});
        case ValueType::INT8: return body(Integers<8>{});
    }
}
