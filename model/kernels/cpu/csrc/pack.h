// Repacks row-major weights into the panel layout that panels.h describes.
#pragma once

#include <vector>

#include "amx.h"
#include "compact.h"

// A SwiGLU panel has 32 gate columns, followed by the matching 32 up columns.
constexpr int SWIGLU_COLUMNS = PANEL / 2;

// Copies a square of 4 words a side from `rows`, at `offset` words, to the columns of `to`.
INLINE void transpose_square(uint32_t* to, const uint32_t* const* rows, i64 offset) {
    typedef uint32_t Quad __attribute__((vector_size(16)));
    const Quad a = load<Quad>(rows[0] + offset), b = load<Quad>(rows[1] + offset),
               c = load<Quad>(rows[2] + offset), d = load<Quad>(rows[3] + offset);
    const Quad pairs[] = {{a[0], b[0], a[1], b[1]}, {c[0], d[0], c[1], d[1]},
                          {a[2], b[2], a[3], b[3]}, {c[2], d[2], c[3], d[3]}};
    UNROLL for (int line = 0; line < 4; ++line) {
        const Quad x = pairs[line & 2], y = pairs[line | 1];
        const Quad words = line & 1 ? Quad{x[2], x[3], y[2], y[3]} : Quad{x[0], x[1], y[0], y[1]};
        std::memcpy(to + line * STRIP, &words, sizeof words);
    }
}

// Packs `weight` [out_features, in_features] into `out`. If `up` is given, `weight` is the gate,
// and the two are packed together as SwiGLU panels.
template <class T>
void pack(char* out, const T* weight, const T* up, i64 out_features, i64 in_features) {
    const i64 lines = num_lines<T>(in_features), panel_outputs = up ? SWIGLU_COLUMNS : PANEL;
    const std::vector<uint32_t> padding(lines);
    pool().run(ceil_div(out_features, panel_outputs) * (PANEL / STRIP), [&](i64 strip) {
        const uint32_t* rows[STRIP];
        for (int i = 0; i < STRIP; ++i) {
            const i64 panel = strip * STRIP / PANEL, column = strip * STRIP % PANEL + i;
            const i64 output = panel * panel_outputs + column % panel_outputs;
            const T* row = (column < panel_outputs ? weight : up) + output * in_features;
            rows[i] = output < out_features ? (const uint32_t*)row : padding.data();
        }
        char* const place = out + strip * lines * LINE_BYTES;
        auto* to = reinterpret_cast<uint32_t*>(place);
#if defined(__AVX512BF16__)
        // AMX's tiles load from memory, so they could gain nothing without a plain copy.
        const bool may_compact = sizeof(T) == 2 && lines >= MIN_COMPACT_LINES && !use_amx();
        if (may_compact) to = workspace<uint32_t, PlainPanel>(lines * STRIP);
#endif
        i64 line = 0;
        // The rows often share a set of the cache, so each of its lines is used up at once.
        for (; line + 16 <= lines; line += 16)
            for (int i = 0; i < STRIP; i += 4)
                UNROLL for (int step = 0; step < 16; step += 4)
                    transpose_square(to + (line + step) * STRIP + i, rows + i, line + step);
        for (; line < lines; ++line)
            for (int i = 0; i < STRIP; ++i) to[line * STRIP + i] = load<uint32_t>(rows[i] + line);
#if defined(__AVX512BF16__)
        if (may_compact) compact_or_copy(place, reinterpret_cast<char*>(to), lines);
#endif
    });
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
            // The last line may take in some of a row's padding.
            with_decoder(format, [&](auto decoder) {
                using W = decltype(decoder);
                for_columns([&](int column, const char* row) {
                    for (i64 i = 0; i < count; i += W::COLUMN_BYTES)
                        W::pack(to + i * STRIP, row + first * bits / 8 + i, column);
                });
            });
            to += count * STRIP;
        }
    });
}
