// The GEMM micro-kernel for unquantised weights.
#pragma once

#include <utility>

#include "compact.h"
#include "operands.h"

// Is `madd`. A full AVX2 tile needs all 16 registers, and left to itself the compiler moves sums
// between them, or reorders the products, and then spills.
INLINE Floats madd_in_place(Floats a, Floats b, Floats sum) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return madd(a, b, sum);
#endif
}

// Adds a line to the checksum. A tall AVX2 tile has no vector register left for that.
template <int R, int V>
INLINE void check_line(Checksum& checksum, i64 line, const Strips<V>& strips) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (R > 4) {
        const auto* words = (const uint64_t*)(strips.starts[0] + line * LINE_BYTES);
        UNROLL for (int i = 0; i < LINE_BYTES / 8; ++i)
            asm("addq %1, %0" : "+r"(checksum.scalar) : "m"(words[i]));
        return;
    }
#endif
    strips.template add_to<LINE_BYTES>(checksum, line * LINE_BYTES);
}

// Accumulates one line of unquantised weights into the tile.
template <class T, int R, int V>
INLINE void add_line(Floats (&sums)[R][V], const FloatOperand<T>* const* rows, i64 line,
                     const Strips<V>& strips) {
    auto at = [&](int v) { return strips.at(v, 4) + line * LINE_BYTES; };
    if constexpr (std::is_same_v<T, float>) {
        Floats weights[V];
        UNROLL for (int v = 0; v < V; ++v) weights[v] = load<Floats>(at(v));
        UNROLL for (int r = 0; r < R; ++r) {
            Floats input = splat(rows[r][line]);
            UNROLL for (int v = 0; v < V; ++v)
                sums[r][v] = madd_in_place(weights[v], input, sums[r][v]);
        }
    } else {
#if defined(__AVX512BF16__)
        Words weights[V];
        UNROLL for (int v = 0; v < V; ++v) weights[v] = load<Words>(at(v));
        UNROLL for (int r = 0; r < R; ++r) {
            const Words pair = Words{} + load<uint32_t>(rows[r] + 2 * line);
            UNROLL for (int v = 0; v < V; ++v)
                sums[r][v] = dot_bf16(sums[r][v], weights[v], pair);
        }
#else
        UNROLL for (int half = 0; half < 2; ++half) {
            Floats weights[V];
            UNROLL for (int v = 0; v < V; ++v) {
                Words pairs = load<Words>(at(v));
                weights[v] = (Floats)(half ? pairs & 0xffff0000u : pairs << 16);
            }
            UNROLL for (int r = 0; r < R; ++r) {
                Floats input = splat(rows[r][2 * line + half]);
                UNROLL for (int v = 0; v < V; ++v)
                    sums[r][v] = madd_in_place(weights[v], input, sums[r][v]);
            }
            if constexpr (LANES == 8 && R > 2) forget_memory();
        }
#endif
    }
}

// Computes one tile over all input features. If it STREAMS, it prefetches its own strips, and if it
// CHECKS, it adds up their bytes. Each kind is a function of its own, to have all the registers.
template <class T, int R, int V, bool STREAMS, bool CHECKS>
NO_INLINE void sum_lines(const Tile<FloatOperand<T>> tile, const Strips<V> strips, i64 lines) {
    Floats sums[R][V];
    Checksum checksum;
    const FloatOperand<T>* rows[R];
    UNROLL for (int r = 0; r < R; ++r) {
        rows[r] = tile.rows[r];
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] = Floats{};
    }
    const char* ahead = tile.ahead;
    i64 line = 0;
    do {
        if constexpr (STREAMS) strips.template prefetch<LINE_BYTES>(line * LINE_BYTES);
        else __builtin_prefetch(std::exchange(ahead, ahead + tile.stride), 0, 2);
        if constexpr (CHECKS) check_line<R>(checksum, line, strips);
        add_line<T, R, V>(sums, rows, line, strips);
    } while (++line < lines);
    tile.ahead = ahead;
    UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < V; ++v)
            store(tile.sums[r] + tile.column + v * LANES, sums[r][v]);
    if constexpr (CHECKS)
        if (tile.bytes_sum) *tile.bytes_sum += checksum.total();
}

#if defined(__AVX512BF16__)
// Does the same for the first tile of a compact panel. If it COPIES, it leaves the others a plain
// one. The checksum is that of the plain panel, so it also covers the decoding.
template <int R, bool COPIES>
NO_INLINE void sum_compact_lines(const Tile<bf16> tile, const char* panel, const char* next,
                                 i64 lines, char* copy) {
    Floats sums[R][4];
    Checksum checksum;
    const bf16* rows[R];
    UNROLL for (int r = 0; r < R; ++r) {
        rows[r] = tile.rows[r];
        UNROLL for (int v = 0; v < 4; ++v) sums[r][v] = Floats{};
    }
    for_compact_lines(panel, next, lines, [&](i64 line, const Line& weights) ALWAYS_INLINE {
        UNROLL for (int v = 0; v < 4; ++v) {
            checksum.wide += (Checksum::Wide)weights[v];
            if constexpr (COPIES) store(copy + line * LINE_BYTES + 64 * v, weights[v]);
        }
        UNROLL for (int r = 0; r < R; ++r) {
            const Words pair = Words{} + load<uint32_t>(rows[r] + 2 * line);
            UNROLL for (int v = 0; v < 4; ++v) sums[r][v] = dot_bf16(sums[r][v], weights[v], pair);
        }
    });
    UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < 4; ++v) store(tile.sums[r] + v * LANES, sums[r][v]);
    if (tile.bytes_sum) *tile.bytes_sum += checksum.total();
}
#endif

template <class T, int R, int V>
INLINE void plain_tile(const Tile<FloatOperand<T>> tile, const Strips<V> strips, i64 lines) {
    if (tile.template streams<V>()) sum_lines<T, R, V, true, true>(tile, strips, lines);
    else if (STRIP < PANEL && tile.bytes_sum) sum_lines<T, R, V, false, true>(tile, strips, lines);
    else sum_lines<T, R, V, false, false>(tile, strips, lines);
}
