// Multiplies some input rows by one panel of packed weights, a tile at a time.
#pragma once

#include "plain_tile.h"
#include "quantized_tile.h"

template <class W, int R, int V>
INLINE void run_tile(const Tile<Operand<W>> tile, const Strips<V> strips,
                     const PackedWeight weight) {
    const Format format(weight.format_code);
    if constexpr (std::is_same_v<W, Integer>) {
        auto run = [&](auto vnni) {
            constexpr bool VNNI = decltype(vnni)::value;
            if (format.value_bits() == 4)
                quantized_tile<IntegerProducts<4, VNNI, R, V>, R, V, VNNI>(tile, strips, weight);
            else quantized_tile<IntegerProducts<8, VNNI, R, V>, R, V, VNNI>(tile, strips, weight);
        };
#if defined(__AVX512BF16__)
        run(std::true_type{});
#else
        if constexpr (LANES > 4)
            if (use_vnni()) return run(std::true_type{});
        run(std::false_type{});
#endif
    } else if constexpr (std::is_class_v<W>) {
        with_decoder(format, [&](auto decoder) {
            using Decoder = decltype(decoder);
            // In a bf16 model, integers are of the kind `Integer`.
            if constexpr (Decoder::HAS_BF16 || std::is_same_v<Operand<W>, float>)
                quantized_tile<FloatProducts<Decoder, Operand<W>, R, V>, R, V>(tile, strips,
                                                                               weight);
        });
    } else {
        plain_tile<W, R, V>(tile, strips, num_lines<W>(weight.in_features));
    }
}

// Multiplies `count` rows by one panel. It reads each row from input(row), and passes the row's 64
// sums to epilogue(row, sums). `next` is the panel that will probably be read next, for
// prefetching. The panel is checked against its `known` answers, if it has any.
template <class W, class Input, class Epilogue>
void gemm_panel(i64 count, const Input& input, const PackedWeight weight, i64 panel, i64 next,
                const KnownAnswers<Operand<W>>& known, const Epilogue& epilogue) {
    // Integer products need more registers beside their sums.
    constexpr int MAX_ROWS = std::is_same_v<W, Integer> && LANES < 16 ? 4 : TILE_ROWS;
    alignas(64) float sums[MAX_ROWS][PANEL];
    if (known.answers) __builtin_prefetch(known.answers + 2 * next);
    const i64 all_rows = count + known.probes(panel);  // The probe row comes last.
    const i64 num_tiles = ceil_div(all_rows, MAX_ROWS);
    const char* ahead = weight[next];
    uint64_t panel_sum = 0;
    for (i64 first = 0, tiles_left = num_tiles; tiles_left > 0; --tiles_left) {
        // The rows are spread evenly over the tiles, because a last tile of one row would be bound
        // by the latency of its own additions.
        const int height = ceil_div(all_rows - first, tiles_left);
        const Operand<W>* rows[MAX_ROWS];
        for (int r = 0; r < height; ++r)
            rows[r] = first + r < count ? input(first + r) : known.probe;
        with_constant<MAX_ROWS>(height, [&](auto constant) {
            constexpr int R = decltype(constant)::value;
            constexpr int V = LANES == 16 ? 4 : R == 1 ? 8 : R == 2 ? 4 : 2;
            const i64 stride = std::min<i64>(ceil_div(V * LANES * 4, num_tiles), 64);
            for (int column = 0; column < PANEL; column += V * LANES) {
                // The first tile to read a strip adds up its bytes.
                uint64_t* sum =
                    known.answers && !first && column % STRIP == 0 ? &panel_sum : nullptr;
                run_tile<W, R, V>({rows, sums, column, !first, ahead, stride, sum},
                                  Strips<V>(weight, panel, next, column), weight);
            }
        });
        for (int r = 0; r < height; ++r) {
            if (first + r < count) epilogue(first + r, sums[r]);
            else known.check_probe(panel, sums[r], PANEL);
        }
        first += height;
    }
    if (known.answers) known.check_bytes(panel, panel_sum);
}
