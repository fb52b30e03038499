// The GEMM micro-kernels for AMX: 16 rows by a whole panel, of bf16 or of integer weights.
//
// A tile register is loaded from rows at equal distances, and an expert's rows are scattered. So
// the inputs are copied together first.
#pragma once

#include <vector>

#include "amx.h"
#include "quantized_tile.h"

#if defined(BUILT_WITH_AMX)
constexpr int AMX_VECTORS = PANEL / LANES;

// By the size of a group of inputs, the rows that vector instructions multiply by integers in the
// time of one tile. Start-up measures it.
inline std::vector<i64> amx_break_even(InputGroup::MAX_SIZE + 1, 12);

inline bool amx_pays_for_integers(i64 rows, const PackedWeight weight) {
    return rows >= ceil_div(rows, AMX_ROWS) * amx_break_even[InputGroup::size(weight)];
}

// Configures this thread's tile registers for as long as it lives. Released, they cost nothing in a
// context switch.
struct TilesInUse {
    explicit TilesInUse(int input_bytes) { configure_tiles(TileConfig(input_bytes)); }
    ~TilesInUse() { release_tiles(); }
};

// `sums` is 16 rows of a panel's columns.
INLINE void load_sums(const void* sums) {
    const char* at = static_cast<const char*>(sums);
    load_tile<0>(at, LINE_BYTES), load_tile<1>(at + 64, LINE_BYTES);
    load_tile<2>(at + 128, LINE_BYTES), load_tile<3>(at + 192, LINE_BYTES);
}

INLINE void store_sums(void* sums) {
    char* at = static_cast<char*>(sums);
    store_tile<0>(at, LINE_BYTES), store_tile<1>(at + 64, LINE_BYTES);
    store_tile<2>(at + 128, LINE_BYTES), store_tile<3>(at + 192, LINE_BYTES);
}

template <bool INTEGER>
INLINE void multiply_lines(const void* inputs, i64 input_stride, const char* lines) {
    load_tile<4>(inputs, input_stride);
    load_tile<5>(lines, LINE_BYTES), multiply_tiles<INTEGER, 0, 4, 5>();
    load_tile<6>(lines + 64, LINE_BYTES), multiply_tiles<INTEGER, 1, 4, 6>();
    load_tile<5>(lines + 128, LINE_BYTES), multiply_tiles<INTEGER, 2, 4, 5>();
    load_tile<6>(lines + 192, LINE_BYTES), multiply_tiles<INTEGER, 3, 4, 6>();
}

// Computes `height` rows with bf16 weights. AMX does not sum in the order that vector instructions
// do, so it must take every batch, however small.
template <class X>
NO_INLINE void amx_bf16_tile(const Tile<X> tile, int height, const Strips<AMX_VECTORS> strips,
                             i64 in_features) {
    // The inputs of one product, and those that are copied at once.
    constexpr i64 STEP = AMX_ROW_BYTES / sizeof(bf16), SEGMENT = 8 * STEP;
    alignas(64) bf16 inputs[AMX_ROWS][SEGMENT] = {};
    alignas(64) char last_lines[STEP / 2 * LINE_BYTES];
    Checksum checksum;
    std::fill_n(tile.sums[0], AMX_ROWS * PANEL, 0.0f);
    load_sums(tile.sums);
    for (i64 first = 0; first < in_features; first += STEP) {
        if (first % SEGMENT == 0)
            for (int r = 0; r < height; ++r) {
                const i64 count = std::min(SEGMENT, in_features - first);
                const X* from = tile.rows[r] + first;
                if constexpr (std::is_same_v<X, bf16>) std::copy_n(from, count, inputs[r]);
                else std::transform(from, from + count, inputs[r], narrow<bf16>);
                std::fill(inputs[r] + count, inputs[r] + SEGMENT, 0);
            }
        const i64 at = first / 2 * LINE_BYTES;
        const i64 bytes = std::min(STEP, in_features - first) / 2 * LINE_BYTES;
        for (i64 line = at; line < at + bytes; line += LINE_BYTES) {
            if (tile.first) strips.prefetch<LINE_BYTES>(line);
            else __builtin_prefetch(std::exchange(tile.ahead, tile.ahead + tile.stride), 0, 2);
            if (tile.bytes_sum) strips.add_to<LINE_BYTES>(checksum, line);
        }
        const char* lines = strips.starts[0] + at;
        // What follows the panel need not be finite, or mapped.
        if (bytes < i64(sizeof last_lines)) {
            std::fill(std::copy_n(lines, bytes, last_lines), std::end(last_lines), 0);
            lines = last_lines;
        }
        multiply_lines<false>(inputs[0] + first % SEGMENT, sizeof inputs[0], lines);
    }
    store_sums(tile.sums);
    if (tile.bytes_sum) *tile.bytes_sum += checksum.total();
}

// Gathers a group's lines as bytes, and multiplies them when it ends. The sums are exact, so they
// are those of `IntegerProducts`. Lines past the end of a row meet inputs that are zero.
template <class W>
struct AmxProducts : IntegerProducts<W, true, AMX_ROWS, AMX_VECTORS> {
    using Sums = SignedWords[AMX_ROWS][AMX_VECTORS];
    struct Staging {
        Words lines[InputGroup::MAX_SIZE / 4][AMX_VECTORS], inputs[AMX_ROWS];
    };

    static INLINE void add_line(Sums&, const char* const*, i64 input,
                                const Strips<AMX_VECTORS>& strips, i64 at, i64, Staging& staging) {
        UNROLL for (int half = 0; half < 8 / W::BITS; ++half)
            UNROLL for (int v = 0; v < AMX_VECTORS; ++v)
                staging.lines[input / 4 + half][v] = W::unsigned_bytes(strips.at(v, 4) + at, half);
    }

    static INLINE void end(Sums& sums, const char* const* rows, Staging& staging) {
        UNROLL for (int r = 0; r < AMX_ROWS; ++r)
            staging.inputs[r] = load<Words>(rows[r] + sizeof(InputGroup));
        load_sums(sums);
        multiply_lines<true>(staging.inputs, sizeof(Words), (const char*)staging.lines);
        store_sums(sums);
    }
};
#endif
