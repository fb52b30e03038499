// Panels of bf16 weights in 12 bits each, with no loss. One stream is bound by the bytes it reads.
//
// A weight's low byte is kept. Its high byte, the sign and all but one bit of the exponent, becomes
// a 4-bit index into a table, which covers 16 exponents. The few lines that have a weight outside
// those stay whole. A compact panel has a plain one's place, and leaves the end of it unused.
#pragma once

#include <vector>

#include "panels.h"
#include "thread_pool.h"

#if defined(__AVX512BF16__)

constexpr i64 COMPACT_LINE_BYTES = 3 * LINE_BYTES / 4;
constexpr i64 MIN_COMPACT_LINES = 128;  // A smaller panel is not worth its header.
using Line = Words[4];

struct PlainPanel;  // A workspace tag.

// After it comes a bit for each line, set if that is whole, and from the next cache line the lines.
struct CompactHeader {
    // Four NaNs, which no checkpoint that loads has.
    static constexpr uint64_t MARK = 0xffc1ffc2ffc3ffc4;

    uint8_t high_bytes[16];
    uint64_t mark;
    i64 size;  // Of the whole panel, in bytes. It only guides prefetches.

    static i64 first_line(i64 lines) {
        return ceil_div(sizeof(CompactHeader) + 8 * ceil_div(lines, 64), 64) * 64;
    }
};

INLINE bool is_compact(const char* panel) {
    return load<CompactHeader>(panel).mark == CompactHeader::MARK;
}

// Calls use(line, weights) for each line of a compact panel, and prefetches on into the `next`.
template <class Use>
INLINE void for_compact_lines(const char* panel, const char* next, i64 lines, const Use& use) {
    const __m512i table = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(panel));
    const char* at = panel + CompactHeader::first_line(lines);
    const char* end = panel + load<CompactHeader>(panel).size;
    uint64_t are_whole = 0;
    for (i64 line = 0; line < lines; ++line, are_whole >>= 1) {
        if (line % 64 == 0) are_whole = load<uint64_t>(panel + sizeof(CompactHeader) + line / 8);
        const char* ahead = at + PREFETCH_BYTES;
        ahead = ahead < end ? ahead : next + (ahead - end);
        UNROLL for (int part = 0; part < COMPACT_LINE_BYTES; part += 64) prefetch(ahead + part);
        Line weights;
        if (__builtin_expect(are_whole & 1, 0)) {
            prefetch(ahead + COMPACT_LINE_BYTES);
            UNROLL for (int v = 0; v < 4; ++v) weights[v] = load<Words>(at + 64 * v);
            at += LINE_BYTES;
        } else {
            const Words codes = load<Words>(at);
            UNROLL for (int half = 0; half < 2; ++half) {
                const auto index = (__m512i)(codes >> 4 * half & 0x0f0f0f0f);
                const __m512i high = _mm512_shuffle_epi8(table, index);
                const __m512i low = load<__m512i>(at + 64 + 64 * half);
                weights[2 * half] = (Words)_mm512_unpacklo_epi8(low, high);
                weights[2 * half + 1] = (Words)_mm512_unpackhi_epi8(low, high);
            }
            at += COMPACT_LINE_BYTES;
        }
        use(line, weights);
    }
}

// Returns the panel itself if it is plain, or else a plain copy, which lasts until the next.
inline NO_INLINE const char* as_plain(const char* panel, i64 lines) {
    if (!is_compact(panel)) return panel;
    char* plain = workspace<char, PlainPanel>(lines * LINE_BYTES);
    for_compact_lines(panel, panel, lines, [=](i64 line, const Line& weights) ALWAYS_INLINE {
        UNROLL for (int v = 0; v < 4; ++v) store(plain + line * LINE_BYTES + 64 * v, weights[v]);
    });
    return plain;
}

// Writes a plain panel to `out`, as a compact one if that saves an eighth or more.
inline void compact_or_copy(char* out, const char* plain, i64 lines) {
    constexpr int SPAN = 8, MAGNITUDES = 128;  // Of a high byte without its sign.
    std::vector<std::pair<int, int>> spans(lines);
    i64 fitting[MAGNITUDES] = {};  // By the table's least magnitude, the lines that it covers.
    for (i64 line = 0; line < lines; ++line) {
        uint16_t least = 0x7fff, most = 0;
        for (int i = 0; i < LINE_BYTES; i += 2) {
            const uint16_t magnitude = load<uint16_t>(plain + line * LINE_BYTES + i) & 0x7fff;
            least = std::min(least, magnitude), most = std::max(most, magnitude);
        }
        const auto [low, high] = spans[line] = {least >> 8, most >> 8};
        for (int first = std::max(high - SPAN + 1, 0); first <= low; ++first) ++fitting[first];
    }
    const int first = std::max_element(fitting, fitting + MAGNITUDES - SPAN + 1) - fitting;
    char* at = out + CompactHeader::first_line(lines);
    const i64 saved = fitting[first] * (LINE_BYTES - COMPACT_LINE_BYTES) - (at - out);
    if (8 * saved < lines * LINE_BYTES) return (void)std::memcpy(out, plain, lines * LINE_BYTES);

    CompactHeader header{{}, CompactHeader::MARK, lines * LINE_BYTES - saved};
    for (int code = 0; code < 2 * SPAN; ++code)
        header.high_bytes[code] = (first + code % SPAN) | code / SPAN << 7;
    std::fill(out, at, 0);
    store(out, header);
    for (i64 line = 0; line < lines; ++line, plain += LINE_BYTES) {
        if (spans[line].first < first || spans[line].second >= first + SPAN) {
            out[sizeof header + line / 8] |= 1 << line % 8;
            at = std::copy_n(plain, LINE_BYTES, at);
            continue;
        }
        Bytes codes = {};
        UNROLL for (int half = 0; half < 2; ++half) {
            const auto a = load<HalfPairs>(plain + 128 * half);
            const auto b = load<HalfPairs>(plain + 128 * half + 64);
            const auto high = (Bytes)_mm512_packus_epi16((__m512i)(a >> 8), (__m512i)(b >> 8));
            codes |= (((high & 0x7f) - uint8_t(first)) | (high & 0x80) >> 4) << 4 * half;
            store(at + 64 + 64 * half, _mm512_packus_epi16((__m512i)(a & 255), (__m512i)(b & 255)));
        }
        store(at, codes);
        at += COMPACT_LINE_BYTES;
    }
}

#endif
