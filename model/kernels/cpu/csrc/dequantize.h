// The quantised weight formats, and how their values are converted to floats in registers.
//
// Each type of values is a struct with the same members (panels.h explains panels and lines):
//   INPUTS_PER_LINE  is how many input features one line holds for each column,
//   COLUMN_BYTES     and how many bytes those take.
//   scales           loads the scales of LANES columns, of a type that these values can have.
//   pack             writes a column's part of one line, from the same inputs in a row's order.
//   dequantize       reads 2 * LANES columns of one line, and calls use(input, first, second)
//                    with two vectors of unscaled float32 weights for each input feature in turn.
// FP8 may have `to_bf16` in place of the last. Each lane that it passes to `use` holds the weights
// of two inputs. The types that are multiplied as integers also have:
//   unsigned_bytes   gives four inputs of each column, plus OFFSET, from one half of a line.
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
    // Doubled, every E2M1 value is an integer.
    bool has_integer_products() const { return values != ValueType::E4M3; }
    int scale_bytes() const {
        if (scales == ScaleType::E8M0 || scales == ScaleType::E4M3) return 1;
        return scales == ScaleType::FLOAT32 ? 4 : 2;
    }
    int global_scale_bytes() const { return scales == ScaleType::E4M3 ? 4 : 0; }
};

typedef int32_t SignedWords __attribute__((vector_size(LANES * 4)));
typedef uint8_t Bytes __attribute__((vector_size(LANES * 4)));
typedef uint16_t HalfPairs __attribute__((vector_size(LANES * 4)));  // 2 * LANES 16-bit values.

INLINE Floats to_floats(SignedWords values) { return __builtin_convertvector(values, Floats); }

INLINE SignedWords load_signed_bytes(const char* at) {
#if defined(__AVX512F__)
    return (SignedWords)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(at));
#elif defined(__AVX2__)
    return (SignedWords)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at));
#else
    return __builtin_convertvector(load<LaneBytes>(at), SignedWords);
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
        // Unpacking bytes to words takes four columns for each result from every 16 bytes.
        const int within = column % LANES / 4 * 16 + column / LANES % 2 * 8 + column % 4 * 2;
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
            SignedPairs bits = (input ? pairs : pairs << 8) >> 1 & int16_t(0xbf80);
            // With AVX2, loading the halves is quicker than extracting them from a register.
            if constexpr (LANES == 8) asm("" : "+m"(bits));
            const f16* halves = reinterpret_cast<const f16*>(&bits);
            use(input, widen(halves), widen(halves + LANES));
        }
    }
#endif
};

// Values that are small integers. A column has one 32-bit word in a line, whose bytes hold four
// inputs in order: for 4 bits, in their low nibbles, and four more in their high ones.
template <class Values, int VALUE_BITS>
struct WordOfValues {
    static constexpr int BITS = VALUE_BITS, INPUTS_PER_LINE = 32 / BITS, COLUMN_BYTES = 4;
    static constexpr bool HAS_BF16 = false;

    static void pack(char* line, const char* from, int column) {
        const uint32_t values = load<uint32_t>(from);
        uint32_t word = 0;
        UNROLL for (int input = 0; input < INPUTS_PER_LINE; ++input)
            word |= (values >> BITS * input & ((1 << BITS) - 1)) << (input % 4 * 8 + input / 4 * 4);
        store(line + column * COLUMN_BYTES, word ^ Values::FLIPPED_BITS);
    }

    static INLINE Words codes(const char* at, int half) {
        return BITS == 8 ? load<Words>(at) : load<Words>(at) >> 4 * half & 0x0f0f0f0f;
    }

    template <class Use>
    static INLINE void dequantize(const char* at, const Use& use) {
        auto value = [=](int v, int input) ALWAYS_INLINE {
            const Words bytes = Values::unsigned_bytes(at + v * sizeof(Words), input / 4);
            const Words values = (Words)((Bytes)bytes - uint8_t(Values::OFFSET));
            return to_floats((SignedWords)(values << (24 - input % 4 * 8)) >> 24);
        };
        UNROLL for (int input = 0; input < INPUTS_PER_LINE; ++input)
            use(input, value(0, input), value(1, input));
    }
};

// Integers, with scales in float32, bf16 or float16. They are stored plus OFFSET, which makes them
// unsigned, as integer dot products need.
template <int BITS>
struct Integers : WordOfValues<Integers<BITS>, BITS> {
    static constexpr int OFFSET = 1 << (BITS - 1);
    static constexpr uint32_t FLIPPED_BITS = BITS == 8 ? 0x80808080 : 0x88888888;

    static INLINE Floats scales(const char* from, ScaleType type) {
        if (type == ScaleType::FLOAT32) return load<Floats>(from);
        if (type == ScaleType::BFLOAT16) return widen(reinterpret_cast<const bf16*>(from));
        return widen(reinterpret_cast<const f16*>(from));
    }

    static INLINE Words unsigned_bytes(const char* at, int half) {
        return Integers::codes(at, half);
    }
};

// FP4 (E2M1), with E8M0 scales, or with E4M3 scales and a global one. The values are decoded as
// twice themselves, and E4M3 scales as 1 / 256 of themselves. `row_factors` makes up for both.
struct Fp4 : WordOfValues<Fp4, 4> {
    static constexpr int OFFSET = 12;
    static constexpr uint32_t FLIPPED_BITS = 0;

    static INLINE Floats scales(const char* from, ScaleType type) {
        if (type == ScaleType::E8M0) return (Floats)(load_unsigned_bytes(from) << 23);
        return widen_finite_over_256(reinterpret_cast<const e4m3*>(from));
    }

    static INLINE Floats row_factors(const char* global_scales, ScaleType type) {
        return type == ScaleType::E8M0 ? splat(0.5f) : load<Floats>(global_scales) * 0x1p7f;
    }

    static INLINE Words unsigned_bytes(const char* at, int half) {
        const Bytes nibbles = (Bytes)codes(at, half);
#if defined(__AVX2__)
        const __m128i table =
            _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
#endif
#if defined(__AVX512F__)
        return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, table),
                                          (__m512i)nibbles);
#elif defined(__AVX2__)
        return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)nibbles);
#else
        const Bytes index = nibbles & 7;
        const Bytes magnitude = index < 5 ? index : index < 7 ? index + index - 4 : Bytes{} + 12;
        return (Words)(nibbles < 8 ? OFFSET + magnitude : OFFSET - magnitude);
#endif
    }
};

// Calls body(W{}), where W is the struct that decodes the format's values, which are not FP8.
template <class Body>
INLINE void with_integer_decoder(Format format, const Body& body) {
    if (format.values == ValueType::E2M1) body(Fp4{});
    else if (format.values == ValueType::INT4) body(Integers<4>{});
    else body(Integers<8>{});
}

// Does the same for any format.
template <class Body>
INLINE void with_decoder(Format format, const Body& body) {
    if (format.values == ValueType::E4M3) body(Fp8{});
    else with_integer_decoder(format, body);
}
