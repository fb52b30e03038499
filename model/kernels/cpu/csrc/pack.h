// From rows of weights to panels.
#pragma once

#include "gemm_panel.h"
#include "thread_pool.h"

// A gated panel has 32 gate columns, then their 32 up columns.
constexpr int GATED = PANEL / 2;

// Packs `weight` [outputs, inputs] into `out`; with `up`, packs the two as gated panels.
template <class T>
void pack(char* out, const T* weight, const T* up, i64 outputs, i64 inputs) {
    const i64 lines = lines_of<T>(inputs), width = up ? GATED : PANEL;
    pool().run(ceil_div(outputs, width), [&](i64 panel) {
        uint32_t* words = reinterpret_cast<uint32_t*>(out + panel * lines * PANEL * 4);
        for (i64 first = 0; first < lines; first += 16)
            for (int column = 0; column < PANEL; ++column) {
                const i64 output = panel * width + column % width;
                const T* row = (column < width ? weight : up) + output * inputs;
                uint32_t* to = words + column / STRIP * lines * STRIP + column % STRIP;
                for (i64 line = first; line < std::min(first + 16, lines); ++line)
                    to[line * STRIP] =
                        output < outputs ? load<uint32_t>(row + line * (4 / sizeof(T))) : 0;
            }
    });
}

// Each writes `count` bytes of one column of a strip. This one says whether all were numbers.
inline bool pack_fp8(char* lines, const char* from, i64 count, int column) {
    bool invalid = false;
    for (i64 i = 0; i < count; ++i) {
        lines[i / 2 * 2 * STRIP + 2 * column + i % 2] = from[i];
        invalid |= (from[i] & 0x7f) == 0x7f;
    }
    return !invalid;
}

// In a checkpoint, the lower half of a byte comes first.
inline void pack_fp4(char* lines, const char* from, i64 count, int column) {
    for (i64 i = 0; i < count; i += Fp4::COLUMN_BYTES) {
        const uint32_t codes = load<uint32_t>(from + i);
        UNROLL for (int input = 0; input < 4; ++input)
            lines[i * STRIP + Fp4::place(column, input)] =
                (codes >> 4 * input & 0x0f) | (codes >> (4 * input + 12) & 0xf0);
    }
}

// The same as `pack` for rows of codes, whose scales begin at `scales_at`.
inline void pack_coded(char* out, const char* weight, const char* up, i64 outputs, i64 inputs,
                       i64 code, i64 group, i64 row_bytes, i64 scales_at) {
    const i64 bits = code == Fp4::CODE ? 4 : 8;
    const i64 width = up ? GATED : PANEL, size = bits == 8 ? Fp8::SCALE_BYTES : Fp4::SCALE_BYTES;
    pool().run(ceil_div(outputs, width) * (PANEL / STRIP), [&](i64 strip) {
        char* to = out + strip * STRIP * row_bytes;
        std::memset(to, 0, STRIP * row_bytes);
        for (i64 first = 0; first < inputs; first += group) {
            const i64 count = std::min(group, inputs - first) * bits / 8;
            char* codes = to + STRIP * size;
            for (int column = 0; column < STRIP; ++column) {
                const i64 panel = strip * STRIP / PANEL, place = strip * STRIP % PANEL + column;
                const i64 output = panel * width + place % width;
                if (output >= outputs) continue;
                const char* row = (place < width ? weight : up) + output * row_bytes;
                std::memcpy(to + column * size, row + scales_at + first / group * size, size);
                const char* from = row + first * bits / 8;
                if (code == Fp4::CODE) pack_fp4(codes, from, count, column);
                else if (code == Int8::CODE)
                    for (i64 i = 0; i < count; ++i) codes[i * STRIP + column] = from[i];
                // E4M3's NaN would expand to a number, so its scale carries it.
                else if (!pack_fp8(codes, from, count, column)) store(to + column * size, NAN);
            }
            to = codes + count * STRIP;
        }
    });
}
