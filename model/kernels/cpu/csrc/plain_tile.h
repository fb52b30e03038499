// The GEMM micro-kernel for unquantised weights.
#pragma once

#include "operands.h"

// Stops the compiler from reordering across this point. A full AVX2 tile needs all 16 registers,
// and reordering makes the compiler spill an accumulator.
INLINE void pin_registers(Floats& a, Floats& b) {
#if defined(__AVX2__)
    asm volatile("" : "+x"(a), "+x"(b) : : "memory");
#endif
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
            UNROLL for (int v = 0; v < V; ++v) sums[r][v] = madd(weights[v], input, sums[r][v]);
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
                UNROLL for (int v = 0; v < V; ++v) sums[r][v] = madd(weights[v], input, sums[r][v]);
                if constexpr (LANES == 8 && R == TILE_ROWS) pin_registers(sums[r][0], sums[r][1]);
            }
        }
#endif
    }
}

// Computes one tile over all input features.
template <class T, int R, int V>
void plain_tile(const Tile<FloatOperand<T>> tile, const Strips<V> strips, i64 lines) {
    Floats sums[R][V] = {};
    Checksum checksum;
    const FloatOperand<T>* rows[R];
    UNROLL for (int r = 0; r < R; ++r) rows[r] = tile.rows[r];
    const char* ahead = tile.ahead;
    if (tile.template streams<V>()) {
        for (i64 line = 0; line < lines; ++line) {
            strips.template prefetch<LINE_BYTES>(line * LINE_BYTES);
            if (tile.bytes_sum) strips.template add_to<LINE_BYTES>(checksum, line * LINE_BYTES);
            add_line<T, R, V>(sums, rows, line, strips);
        }
    } else if (STRIP < PANEL && tile.bytes_sum) {
        // This is a loop of its own, so that the usual one keeps all its registers.
        for (i64 line = 0; line < lines; ++line, ahead += tile.stride) {
            __builtin_prefetch(ahead, 0, 2);
            strips.template add_to<LINE_BYTES>(checksum, line * LINE_BYTES);
            add_line<T, R, V>(sums, rows, line, strips);
        }
    } else {
        for (i64 line = 0; line < lines; ++line, ahead += tile.stride) {
            __builtin_prefetch(ahead, 0, 2);
            add_line<T, R, V>(sums, rows, line, strips);
        }
    }
    tile.ahead = ahead;
    UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < V; ++v)
            store(tile.sums[r] + tile.column + v * LANES, sums[r][v]);
    if (tile.bytes_sum) *tile.bytes_sum += checksum.total();
}
