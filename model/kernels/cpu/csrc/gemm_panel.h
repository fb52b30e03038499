// Multiplies some input rows by one panel of packed weights, a tile at a time.
#pragma once

#include "amx_tile.h"
#include "plain_tile.h"
#include "shifted_fp8.h"

template <class W, int R, int V>
INLINE void run_tile(const Tile<Operand<W>>& tile, const Strips<V>& strips,
                     const PackedWeight& weight) {
    const Format format(weight.format_code);
    if constexpr (std::is_same_v<W, Integer>) {
        auto run = [&](auto vnni) {
            with_integer_decoder(format, [&](auto decoder) {
                constexpr bool VNNI = decltype(vnni)::value;
                using Products = IntegerProducts<decltype(decoder), VNNI, R, V>;
                quantized_tile<Products, R, V, VNNI>(tile, strips, weight);
            });
        };
#if defined(__AVX512BF16__)
        run(std::true_type{});
#else
        if constexpr (LANES > 4)
            if (use_vnni()) return run(std::true_type{});
        run(std::false_type{});
#endif
    } else if constexpr (std::is_class_v<W>) {
#if defined(BUILT_WITH_SHIFTED_FP8)
        if constexpr (R == 1)
            if (format.values == ValueType::E4M3 &&
                ShiftedFp8Products<V>::suits(tile.rows[0], weight.in_features))
                return quantized_tile<ShiftedFp8Products<V>, R, V>(tile, strips, weight);
#endif
        with_decoder(format, [&](auto decoder) {
            using Decoder = decltype(decoder);
            // In a bf16 model, all but FP8 are of the kind `Integer`.
            if constexpr (Decoder::HAS_BF16 || std::is_same_v<Operand<W>, float>)
                quantized_tile<FloatProducts<Decoder, Operand<W>, R, V>, R, V>(tile, strips,
                                                                               weight);
        });
    } else {
        plain_tile<W, R, V>(tile, strips, num_lines<W>(weight.in_features));
    }
}

// Returns about how much of each of the weight's panels is read.
template <class W>
i64 used_bytes(const PackedWeight weight) {
#if defined(__AVX512BF16__)
    if (std::is_same_v<W, bf16> && is_compact(weight[0]))
        return load<CompactHeader>(weight[0]).size;
#endif
    return weight[1] - weight[0];
}

// Cuts the rows into tiles of up to MAX_ROWS, and calls run(tile, height, num_tiles) for each. See
// `gemm_panel` for the rest.
template <int MAX_ROWS, class X, class Input, class Epilogue, class Run>
INLINE void for_tiles(i64 count, const Input& input, i64 panel, const char* ahead,
                      const KnownAnswers<X>& known, const Epilogue& epilogue, const Run& run) {
    alignas(64) float sums[MAX_ROWS][PANEL];
    const i64 all_rows = count + bool(known.probe);  // The probe row comes last.
    const i64 num_tiles = ceil_div(all_rows, MAX_ROWS);
    uint64_t panel_sum = 0;
    for (i64 first = 0, tiles_left = num_tiles; tiles_left > 0; --tiles_left) {
        // The rows are spread evenly over the tiles, because a last tile of one row would be bound
        // by the latency of its own additions.
        const int height = ceil_div(all_rows - first, tiles_left);
        const X* rows[MAX_ROWS];
        for (int r = 0; r < height; ++r)
            rows[r] = first + r < count ? input(first + r) : known.probe;
        std::fill(rows + height, rows + MAX_ROWS, rows[0]);
        // The first tile to read the panel adds up its bytes.
        uint64_t* sum = known.answers && !first ? &panel_sum : nullptr;
        run(Tile<X>{rows, sums, 0, !first, ahead, 0, sum}, height, num_tiles);
        for (int r = 0; r < height; ++r) {
            if (first + r < count) epilogue(first + r, sums[r]);
            else known.check_probe(panel, sums[r], PANEL);
        }
        first += height;
    }
    if (known.answers) known.check_bytes(panel, panel_sum);
}

// Returns how far a tile should prefetch for each line, for all the tiles to cover the next panel.
INLINE i64 prefetch_stride(int vectors, i64 num_tiles) {
    return std::min<i64>(ceil_div(vectors * LANES * 4, num_tiles), 64);
}

#if defined(__AVX512BF16__)
// Is `gemm_panel` for a compact panel.
inline void compact_panel(i64 count, const Callback<const bf16*, i64> input,
                          const PackedWeight weight, i64 panel, i64 next,
                          const KnownAnswers<bf16>& known,
                          const Callback<void, i64, float*> epilogue) {
    const i64 lines = num_lines<bf16>(weight.in_features);
    PackedWeight plain = weight;
    auto run = [&](Tile<bf16> tile, int height, i64 num_tiles) {
        with_constant<TILE_ROWS>(height, [&](auto constant) {
            constexpr int R = decltype(constant)::value;
            if (num_tiles == 1)
                return sum_compact_lines<R, false>(tile, weight[panel], weight[next], lines, 0);
            if constexpr (2 * R >= TILE_ROWS) {
                tile.stride = std::min<i64>(ceil_div(COMPACT_LINE_BYTES, num_tiles - 1), 64);
                if (!tile.first) return plain_tile<bf16, R, 4>(tile, {plain, 0, 0, 0}, lines);
                char* copy = workspace<char, PlainPanel>(lines * LINE_BYTES);
                plain.data = copy;
                sum_compact_lines<R, true>(tile, weight[panel], weight[next], lines, copy);
            }
        });
    };
    for_tiles<TILE_ROWS>(count, input, panel, weight[next], known, epilogue, run);
}
#endif

// Multiplies `count` rows by one panel. It reads each row from input(row), and passes the row's 64
// sums to epilogue(row, sums). `next` is the panel that will probably be read next, for
// prefetching. The panel is checked against its `known` answers, if it has any.
template <class W>
NO_INLINE void gemm_panel(i64 count, const Callback<const Operand<W>*, i64> input,
                          const PackedWeight weight, i64 panel, i64 next,
                          const KnownAnswers<Operand<W>>& known,
                          const Callback<void, i64, float*> epilogue) {
    constexpr bool INTEGER = std::is_same_v<W, Integer>;
    if (known.answers) __builtin_prefetch(known.answers + 2 * next);
#if defined(__AVX512BF16__)
    if constexpr (std::is_same_v<W, bf16>)
        if (is_compact(weight[panel]))
            return compact_panel(count, input, weight, panel, next, known, epilogue);
#endif
#if defined(BUILT_WITH_AMX)
    if constexpr (INTEGER || std::is_same_v<W, bf16>)
        // Integer sums are the same either way.
        if (use_amx() && (!INTEGER || amx_pays_for_integers(count, weight))) {
            const TilesInUse in_use(INTEGER ? InputGroup::size(weight) : AMX_ROW_BYTES);
            const Strips<AMX_VECTORS> strips(weight, panel, next, 0);
            auto run = [&](Tile<Operand<W>> tile, int height, i64 num_tiles) {
                tile.stride = prefetch_stride(AMX_VECTORS, num_tiles);
                if constexpr (INTEGER)
                    with_integer_decoder(Format(weight.format_code), [&](auto decoder) {
                        using Products = AmxProducts<decltype(decoder)>;
                        quantized_tile<Products, AMX_ROWS, AMX_VECTORS>(tile, strips, weight);
                    });
                else amx_bf16_tile(tile, height, strips, weight.in_features);
            };
            return for_tiles<AMX_ROWS>(count, input, panel, weight[next], known, epilogue, run);
        }
#endif
    // Integer products need more registers beside their sums.
    constexpr int MAX_ROWS = INTEGER && LANES < 16 ? 4 : TILE_ROWS;
    auto run = [&](Tile<Operand<W>>&& tile, int height, i64 num_tiles) {
        with_constant<MAX_ROWS>(height, [&](auto constant) {
            constexpr int R = decltype(constant)::value;
            constexpr int V = LANES == 16 ? 4 : R == 1 ? 8 : R == 2 ? 4 : 2;
            uint64_t* const panel_sum = tile.bytes_sum;
            tile.stride = prefetch_stride(V, num_tiles);
            for (; tile.column < PANEL; tile.column += V * LANES) {
                tile.bytes_sum = tile.column % STRIP == 0 ? panel_sum : nullptr;
                run_tile<W, R, V>(tile, Strips<V>(weight, panel, next, tile.column), weight);
            }
        });
    };
    for_tiles<MAX_ROWS>(count, input, panel, weight[next], known, epilogue, run);
}
