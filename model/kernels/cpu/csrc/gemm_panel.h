// The product of some rows with one panel of packed weights.
//
// A panel holds 64 output columns, as strips that are each contiguous. Each line of a strip has,
// for every column, one float32 input or a pair of bf16 inputs. Every output is one chain of
// multiply-adds in input order, so its bits do not depend on how many rows or columns are computed
// beside it.
//
// A strip of codes has, for each group of inputs, its columns' scales and then their lines.
#pragma once

#include <algorithm>

#include "dequantize.h"

constexpr int PANEL = 64;
// Narrow vectors leave registers for only 16 columns of a tall tile. One row then reads four strips
// at once, which the processor's own prefetchers fetch a third faster than any one stream.
constexpr int STRIP = LANES == 16 ? PANEL : 16;
constexpr int LINE = 4 * STRIP;
constexpr int TILE_ROWS = 6;
constexpr i64 AHEAD_BYTES = 4096;  // Shared between the strips that are read at once.

#if defined(__AVX512BF16__)
template <class W>
using Operand = std::conditional_t<std::is_same_v<W, bf16>, bf16, float>;
#else
// Without a bf16 dot product, rows are widened once rather than once for every panel.
template <class T>
using Operand = float;
#endif

template <class T>
INLINE i64 lines_of(i64 inputs) {
    return inputs * sizeof(T) / 4;
}

// A matrix's panels, or those of several matrices end to end. It mirrors `Format.row_bytes`.
struct Panels {
    const char* data;
    i64 inputs, code, group, row_bytes;

    const char* operator[](i64 panel) const { return data + panel * PANEL * row_bytes; }
    i64 strip_bytes() const { return STRIP * row_bytes; }
};

// Calls body(W{}) with the type of the weights, where T is that of unquantised ones.
template <class T, class Body>
void with_weights(i64 code, const Body& body) {
    if (code == Int8::CODE) body(Int8{});
    else if (code == Fp8::CODE) body(Fp8{});
    else if (code == Fp4::CODE) body(Fp4{});
    else body(T{});
}

// The strips that hold V vectors of a panel's columns.
template <int V>
struct Strips {
    static constexpr int COUNT = (V * LANES + STRIP - 1) / STRIP;
    const char* starts[COUNT];
    int within;
    i64 bytes, onward;  // A strip's size, and the way from this panel to the next.

    Strips(const Panels panels, i64 panel, i64 next, int column)
        : within(COUNT > 1 ? 0 : column % STRIP), bytes(panels.strip_bytes()),
          onward(panels[next] - panels[panel]) {
        UNROLL for (int i = 0; i < COUNT; ++i) starts[i] = panels[panel] + (column / STRIP + i) * bytes;
    }

    // Prefetches SIZE bytes of each strip, some way past `at`. A strip ends too soon for the
    // processor's own prefetchers to get up to speed, so this runs on into the next panel.
    template <int SIZE>
    INLINE void fetch(i64 at) const {
        i64 far = at + AHEAD_BYTES / COUNT;
        if (COUNT * STRIP == PANEL && far >= bytes) far += onward - bytes;
        for (int i = 0; i < COUNT; ++i)
            for (int part = 0; part < SIZE; part += 64) __builtin_prefetch(starts[i] + far + part);
    }

    // Of vector v, in a first line that has `size` bytes for a column.
    INLINE const char* at(int v, int size) const {
        return starts[v * LANES / STRIP] + (within + v * LANES % STRIP) * size;
    }
};

// A full tile needs all 16 registers. Left free to reorder it, the compiler spills a sum.
INLINE void settle(Floats& a, Floats& b) {
#if defined(__AVX2__)
    asm volatile("" : "+x"(a), "+x"(b) : : "memory");
#endif
}

template <class T, int R, int V>
INLINE void add_line(Floats (&sums)[R][V], const Operand<T>* const* rows, i64 line,
                     const Strips<V>& strips) {
    auto at = [&](int v) { return strips.at(v, 4) + line * LINE; };
    if constexpr (std::is_same_v<T, float>) {
        Floats weights[V];
        UNROLL for (int v = 0; v < V; ++v) weights[v] = load<Floats>(at(v));
        UNROLL for (int r = 0; r < R; ++r) {
            Floats input = splat(rows[r][line]);
            UNROLL for (int v = 0; v < V; ++v) sums[r][v] = madd(weights[v], input, sums[r][v]);
        }
    } else {
#if defined(__AVX512BF16__)
        __m512i weights[V];
        UNROLL for (int v = 0; v < V; ++v) weights[v] = load<__m512i>(at(v));
        UNROLL for (int r = 0; r < R; ++r) {
            __m512i pair = _mm512_set1_epi32(load<int32_t>(rows[r] + 2 * line));
            UNROLL for (int v = 0; v < V; ++v)
                sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)weights[v], (__m512bh)pair);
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
                if constexpr (LANES == 8 && R == TILE_ROWS) settle(sums[r][0], sums[r][1]);
            }
        }
#endif
    }
}

// A pass over several strips, or the `first` over a whole panel, prefetches just ahead of itself.
// Any other finds its strip in cache, and meanwhile fetches `stride` bytes of the next panel for
// each line, from `ahead` on.
template <class T, int R, int V>
void pass(const Operand<T>* const* inputs, const Strips<V> strips, i64 lines, bool first,
          const char*& ahead, i64 stride, float (*out)[PANEL], int column) {
    Floats sums[R][V] = {};
    const Operand<T>* rows[R];
    UNROLL for (int r = 0; r < R; ++r) rows[r] = inputs[r];
    if (Strips<V>::COUNT > 1 || (STRIP == PANEL && first)) {
        for (i64 line = 0; line < lines; ++line) {
            strips.template fetch<LINE>(line * LINE);
            add_line<T, R, V>(sums, rows, line, strips);
        }
    } else {
        const char* far = ahead;
        for (i64 line = 0; line < lines; ++line, far += stride) {
            __builtin_prefetch(far, 0, 2);
            add_line<T, R, V>(sums, rows, line, strips);
        }
        ahead = far;
    }
    UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < V; ++v) store(out[r] + column + v * LANES, sums[r][v]);
}

template <class W, int R, int V>
INLINE void add_codes(Floats (&sums)[R][V], const float* const* rows, i64 input,
                      const Strips<V>& strips, i64 at) {
    UNROLL for (int v = 0; v < V; v += 2) {
        auto use = [&](int offset, Floats a, Floats b) __attribute__((always_inline)) {
            UNROLL for (int r = 0; r < R; ++r) {
                const Floats x = splat(rows[r][input + offset]);
                sums[r][v] = madd(a, x, sums[r][v]);
                sums[r][v + 1] = madd(b, x, sums[r][v + 1]);
            }
        };
        W::expand(strips.at(v, W::COLUMN_BYTES) + at, use);
    }
}

// The same for codes, which every pass expands. Each group's sum is scaled, and joins the total.
template <class W, int R, int V>
void coded_pass(const float* const* inputs, const Strips<V> strips, const Panels shape,
                float (*out)[PANEL], int column) {
    constexpr int WIDTH = STRIP * W::COLUMN_BYTES;
    constexpr int TURN = R <= 2 ? std::max(64 / WIDTH, 1) : 1;  // Lines to a prefetch.
    const float* rows[R];
    UNROLL for (int r = 0; r < R; ++r) {
        rows[r] = inputs[r];
        std::fill_n(out[r] + column, V * LANES, 0.0f);
    }
    i64 at = 0;
    for (i64 first = 0; first < shape.inputs; first += shape.group) {
        const i64 scales = at, last = std::min(first + shape.group, shape.inputs);
        at += STRIP * W::SCALE_BYTES;
        Floats sums[R][V] = {};
        i64 input = first;
        for (; input + TURN * W::STEP <= last; input += TURN * W::STEP, at += TURN * WIDTH) {
            strips.template fetch<TURN * WIDTH>(at);
            for (int line = 0; line < TURN; ++line)
                add_codes<W, R, V>(sums, rows, input + line * W::STEP, strips, at + line * WIDTH);
        }
        for (; TURN > 1 && input < last; input += W::STEP, at += WIDTH)
            add_codes<W, R, V>(sums, rows, input, strips, at);
        UNROLL for (int v = 0; v < V; ++v) {
            const Floats scale = W::scales(strips.at(v, W::SCALE_BYTES) + scales);
            UNROLL for (int r = 0; r < R; ++r) {
                float* total = out[r] + column + v * LANES;
                store(total, madd(sums[r][v], scale, load<Floats>(total)));
            }
        }
    }
}

// Calls finish(row, sums) with a panel's 64 sums for each of `count` rows, read from input(row).
// `next` is the panel that will probably be read after it.
template <class W, class Input, class Finish>
void multiply_panel(i64 count, const Input& input, const Panels panels, i64 panel, i64 next,
                    const Finish& finish) {
    alignas(64) float sums[TILE_ROWS][PANEL];
    const i64 all_tiles = ceil_div(count, TILE_ROWS), lines = lines_of<W>(panels.inputs);
    const char* ahead = panels[next];
    for (i64 first = 0, tiles = all_tiles; tiles > 0; --tiles) {
        // Tiles of even height: a last tile of one row would wait on its own additions.
        const int height = ceil_div(count - first, tiles);
        const Operand<W>* rows[TILE_ROWS];
        for (int r = 0; r < height; ++r) rows[r] = input(first + r);
        with_count<TILE_ROWS>(height, [&](auto constant) {
            constexpr int R = decltype(constant)::value;
            constexpr int V = LANES == 16 ? 4 : R == 1 ? 8 : R == 2 ? 4 : 2;
            for (int column = 0; column < PANEL; column += V * LANES) {
                const Strips<V> strips(panels, panel, next, column);
                if constexpr (CODED<W>) {
                    coded_pass<W, R, V>(rows, strips, panels, sums, column);
                } else {
                    const i64 stride = std::min<i64>(ceil_div(V * LANES * 4, all_tiles), 64);
                    pass<W, R, V>(rows, strips, lines, !first, ahead, stride, sums, column);
                }
            }
        });
        for (int r = 0; r < height; ++r) finish(first + r, sums[r]);
        first += height;
    }
}
