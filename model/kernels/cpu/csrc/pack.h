// Repacks row-major weights into the panel layout that gemm_panel.h describes.
#pragma once

#include "gemm_panel.h"
#include "thread_pool.h"

// A SwiGLU panel has 32 gate columns, followed by the matching 32 up columns.
constexpr int SWIGLU_COLUMNS = PANEL / 2;

// Packs `weight` [out_features, in_features] into `out`. If `up` is given, `weight` is the gate,
// and the two are packed together as SwiGLU panels.
template <class T>
void pack(char* out, const T* weight, const T* up, i64 out_features, i64 in_features) {
    const i64 lines = num_lines<T>(in_features), panel_outputs = up ? SWIGLU_COLUMNS : PANEL;
    pool().run(ceil_div(out_features, panel_outputs), [&](i64 panel) {
        uint32_t* words = reinterpret_cast<uint32_t*>(out + panel * lines * PANEL * 4);
        for (i64 first = 0; first < lines; first += 16)
            for (int column = 0; column < PANEL; ++column) {
                const i64 output = panel * panel_outputs + column % panel_outputs;
                const T* row = (column < panel_outputs ? weight : up) + output * in_features;
                uint32_t* to = words + column / STRIP * lines * STRIP + column % STRIP;
                for (i64 line = first; line < std::min(first + 16, lines); ++line)
                    to[line * STRIP] =
                        output < out_features ? load<uint32_t>(row + line * (4 / sizeof(T))) : 0;
            }
    });
}

// Writes `count` bytes of FP8 weights into one column of a strip. The loader has refused any NaN.
inline void pack_fp8(char* lines, const char* from, i64 count, int column) {
    for (i64 i = 0; i < count; ++i) lines[i / 2 * 2 * STRIP + 2 * column + i % 2] = from[i];
}

// Writes `count` bytes of FP4 weights into one column of a strip. In a checkpoint, the low nibble
// of a byte comes first.
inline void pack_fp4(char* lines, const char* from, i64 count, int column) {
    for (i64 i = 0; i < count; i += Fp4::COLUMN_BYTES) {
        const uint32_t values = load<uint32_t>(from + i);
        UNROLL for (int input = 0; input < 4; ++input)
            lines[i * STRIP + Fp4::byte_offset(column, input)] =
                (values >> 4 * input & 0x0f) | (values >> (4 * input + 12) & 0xf0);
    }
}

// Does what `pack` does, for quantised weights. Each source row holds its values, and then its
// scales from `scales_offset` on.
inline void pack_quantized(char* out, const char* weight, const char* up, i64 out_features,
                           i64 in_features, i64 format_code, i64 group_size, i64 row_bytes,
                           i64 scales_offset) {
    const i64 bits = format_code == Fp4::FORMAT_CODE ? 4 : 8;
    const i64 panel_outputs = up ? SWIGLU_COLUMNS : PANEL,
              scale_bytes = bits == 8 ? Fp8::SCALE_BYTES : Fp4::SCALE_BYTES;
    pool().run(ceil_div(out_features, panel_outputs) * (PANEL / STRIP), [&](i64 strip) {
        char* to = out + strip * STRIP * row_bytes;
        std::memset(to, 0, STRIP * row_bytes);
        for (i64 first = 0; first < in_features; first += group_size) {
            const i64 count = std::min(group_size, in_features - first) * bits / 8;
            char* values = to + STRIP * scale_bytes;
            for (int column = 0; column < STRIP; ++column) {
                const i64 panel = strip * STRIP / PANEL,
                          panel_column = strip * STRIP % PANEL + column;
                const i64 output = panel * panel_outputs + panel_column % panel_outputs;
                if (output >= out_features) continue;
                const char* row = (panel_column < panel_outputs ? weight : up) + output * row_bytes;
                std::memcpy(to + column * scale_bytes,
                            row + scales_offset + first / group_size * scale_bytes, scale_bytes);
                const char* from = row + first * bits / 8;
                if (format_code == Fp4::FORMAT_CODE) pack_fp4(values, from, count, column);
                else if (format_code == Int8::FORMAT_CODE)
                    for (i64 i = 0; i < count; ++i) values[i * STRIP + column] = from[i];
                else pack_fp8(values, from, count, column);
            }
            to = values + count * STRIP;
        }
    });
}
