// How weights are laid out for the GEMMs.
//
// Layout. A weight matrix is cut into panels of 64 output columns. A panel is cut into strips of
// STRIP columns, and each strip is contiguous. A strip is a series of lines along the input
// features: a line holds, for each column, one float32 weight or two bf16 weights. In a quantised
// strip each group of input features has its columns' scales first, then any zero points, and then
// its lines. Any global scales come before the first group, and padding after the last.
//
// With AVX-512 BF16, a panel of bf16 may be stored in fewer bytes: see compact.h.
//
// Batch invariance. Vector lanes run across output columns, and the input features are never split
// between lanes or threads. So each output is one chain of multiply-adds in input order, and its
// bits do not depend on how many rows or columns are computed beside it.
//
// In the templates, a tile is R rows by V vectors of columns, and W is the type of the weights.
#pragma once

#include <algorithm>

#include "dequantize.h"
#include "known_answers.h"

constexpr int PANEL = 64;
// Without AVX-512 there are registers for only 16 columns of a full-height tile. A single row then
// reads four strips at once, which the hardware prefetchers fetch a third faster than one stream.
constexpr int STRIP = LANES == 16 ? PANEL : 16;
constexpr int LINE_BYTES = 4 * STRIP;
constexpr int TILE_ROWS = 6;
// The prefetch distance, which is divided between the strips that are read at once.
constexpr i64 PREFETCH_BYTES = 4096;

#if defined(__AVX2__)
inline const bool IS_AMD = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
constexpr bool IS_AMD = false;
#endif

// Fetches weights that will be read once. AMD's processors can keep those out of the last cache,
// where the step's Python then stays. On Intel's, the same hint would bypass the second cache too.
// With AVX2 it gains in int4 what it loses in FP8.
INLINE void prefetch(const char* at) {
    if (LANES == 16 && IS_AMD) __builtin_prefetch(at, 0, 0);
    else __builtin_prefetch(at);
}

template <class T>
INLINE i64 num_lines(i64 in_features) {
    return in_features * sizeof(T) / 4;
}

// The panels of one matrix, or of several matrices end to end. `row_bytes` is the size of one
// output's weights, and equals `WeightFormat.row_bytes` for quantised ones.
struct PackedWeight {
    const char* data;
    i64 in_features, format_code, group_size, row_bytes;

    const char* operator[](i64 panel) const { return data + panel * PANEL * row_bytes; }
    i64 strip_bytes() const { return STRIP * row_bytes; }
};

// The strips that hold V vectors of a panel's columns.
template <int V>
struct Strips {
    static constexpr int COUNT = (V * LANES + STRIP - 1) / STRIP;
    const char* starts[COUNT];
    int first_column;
    // The size of a strip, and the distance in bytes from this panel to the next one to be read.
    i64 bytes, next_panel_offset;

    Strips(const PackedWeight weight, i64 panel, i64 next, int column)
        : first_column(column % STRIP),
          bytes(weight.strip_bytes()),
          next_panel_offset(weight[next] - weight[panel]) {
        UNROLL for (int i = 0; i < COUNT; ++i)
            starts[i] = weight[panel] + (column / STRIP + i) * bytes;
    }

    // Prefetches SIZE bytes of each strip, some way past offset `at`. A strip ends too soon for the
    // hardware prefetchers to get up to speed, so this continues into the next panel.
    template <int SIZE>
    INLINE void prefetch(i64 at) const {
        i64 target = at + PREFETCH_BYTES / COUNT;
        if (COUNT * STRIP == PANEL && target >= bytes) target += next_panel_offset - bytes;
        for (int i = 0; i < COUNT; ++i)
            for (int part = 0; part < SIZE; part += 64)
                ::prefetch(starts[i] + target + part);
    }

    // Adds SIZE bytes of each strip, from offset `at` on, to the checksum.
    template <int SIZE>
    INLINE void add_to(Checksum& checksum, i64 at) const {
        UNROLL for (int i = 0; i < COUNT; ++i) checksum.add<SIZE>(starts[i] + at);
    }

    // Does the same for the bytes from `at` to `end`, which are whole bytes of each column.
    INLINE void add_to(Checksum& checksum, i64 at, i64 end) const {
        for (; at < end; at += STRIP) add_to<STRIP>(checksum, at);
    }

    // Returns the address of vector v in the strip's first line, if a column takes `size` bytes.
    INLINE const char* at(int v, int size) const {
        const int column = (V * LANES < STRIP ? first_column : 0) + v * LANES % STRIP;
        return starts[v * LANES / STRIP] + column * size;
    }
};

// What a tile reads, and where it leaves its sums.
template <class Operand>
struct Tile {
    const Operand* const* rows;
    float (*sums)[PANEL];
    int column;
    // A tile that reads several strips, or is the `first` to read a whole panel, prefetches just
    // ahead of itself. Any other tile finds its strip in cache. It prefetches the next panel
    // instead: `stride` bytes for each line, from `ahead` on.
    bool first;
    const char*& ahead;
    i64 stride;
    uint64_t* bytes_sum;  // If it is given, the checksum of the tile's strips is added to it.

    template <int V>
    INLINE bool streams() const {
        return Strips<V>::COUNT > 1 || (STRIP == PANEL && first);
    }
};
