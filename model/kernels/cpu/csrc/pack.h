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

// Writes `count` bytes of weights into one column of a strip, in the order that they have in a row.
template <class W>
void pack_in_order(char* lines, const char* from, i64 count, int column) {
    for (i64 i = 0; i < count; i += W::COLUMN_BYTES)
        std::memcpy(lines + i * STRIP + column * W::COLUMN_BYTES, from + i, W::COLUMN_BYTES);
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

// Does what `pack` does, for quantised weights. formats.py describes a source row, whose scales
// start at `scales_offset`.
inline void pack_quantized(char* out, const char* weight, const char* up, i64 out_features,
                           i64 in_features, i64 format_code, i64 group_size, i64 row_bytes,
                           i64 scales_offset) {
    const Format format(format_code);
    const i64 panel_outputs = up ? SWIGLU_COLUMNS : PANEL, bits = format.value_bits();
    const i64 scale_bytes = format.scale_bytes(), global_bytes = format.global_scale_bytes();
    const i64 groups = ceil_div(in_features, group_size), scales = scales_offset + global_bytes;
    const i64 zero_points = scales + groups * scale_bytes;
    pool().run(ceil_div(out_features, panel_outputs) * (PANEL / STRIP), [&](i64 strip) {
        char* to = out + strip * STRIP * row_bytes;
        std::memset(to, 0, STRIP * row_bytes);
        auto for_columns = [&](const auto& body) {
            for (int column = 0; column < STRIP; ++column) {
                const i64 panel = strip * STRIP / PANEL,
                          panel_column = strip * STRIP % PANEL + column;
                const i64 output = panel * panel_outputs + panel_column % panel_outputs;
                if (output < out_features)
                    body(column, (panel_column < panel_outputs ? weight : up) + output * row_bytes);
            }
        };
        // Appends the `size` bytes that each column's row has at `offset`.
        auto append = [&](i64 offset, i64 size) {
            for_columns([&](int column, const char* row) {
                std::memcpy(to + column * size, row + offset, size);
            });
            to += STRIP * size;
        };
        append(scales_offset, global_bytes);
        for (i64 group = 0; group < groups; ++group) {
            append(scales + group * scale_bytes, scale_bytes);
            if (format.zero_points) append(zero_points + group, 1);
            const i64 first = group * group_size;
            const i64 count = std::min(group_size, in_features - first) * bits / 8;
            for_columns([&](int column, const char* row) {
                const char* from = row + first * bits / 8;
                with_decoder(format, [&](auto decoder) {
                    using W = decltype(decoder);
                    if constexpr (std::is_same_v<W, Fp4>) pack_fp4(to, from, count, column);
                    else pack_in_order<W>(to, from, count, column);
                });
            });
            to += count * STRIP;
        }
    });
}
