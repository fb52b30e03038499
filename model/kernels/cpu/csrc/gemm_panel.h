// The GEMM micro-kernel: some input rows times one panel of packed weights.
//
// Layout. A weight matrix is cut into panels of 64 output columns. A panel is cut into strips of
// STRIP columns, and each strip is contiguous. A strip is a series of lines along the input
// features: a line holds, for each column, one float32 weight or two bf16 weights. In a quantised
// strip each group of input features has its columns' scales first, then any zero points, and then
// its lines. Any global scales come before the first group, and padding after the last.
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

// Operand<W> is the type in which input rows are multiplied with weights of type W.
#if defined(__AVX512BF16__)
template <class W>
using Operand = std::conditional_t<std::is_same_v<W, bf16>, bf16, float>;
#else
// Without a bf16 dot product, rows are converted to float32 once, and not again for every panel.
template <class T>
using Operand = float;
#endif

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

// Calls body(W{}), where W is `Quantized`, or T for unquantised weights.
template <class T, class Body>
void with_weight_type(i64 format_code, const Body& body) {
    if (format_code) body(Quantized{});
    else body(T{});
}

// The strips that hold V vectors of a panel's columns.
template <int V>
struct Strips {
    static constexpr int COUNT = (V * LANES + STRIP - 1) / STRIP;
    const char* starts[COUNT];
    int first_column;
    // The size of a strip, and the distance in bytes from this panel to the next one to be read.
    i64 bytes, next_panel_offset;

    Strips(const PackedWeight weight, i64 panel, i64 next, int column)
        : first_column(COUNT > 1 ? 0 : column % STRIP),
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
                __builtin_prefetch(starts[i] + target + part);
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
        return starts[v * LANES / STRIP] + (first_column + v * LANES % STRIP) * size;
    }
};

// Stops the compiler from reordering across this point. A full AVX2 tile needs all 16 registers,
// and reordering makes the compiler spill an accumulator.
INLINE void pin_registers(Floats& a, Floats& b) {
#if defined(__AVX2__)
    asm volatile("" : "+x"(a), "+x"(b) : : "memory");
#endif
}

// Accumulates one line of unquantised weights into the tile.
template <class T, int R, int V>
INLINE void add_line(Floats (&sums)[R][V], const Operand<T>* const* rows, i64 line,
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
                if constexpr (LANES == 8 && R == TILE_ROWS) pin_registers(sums[r][0], sums[r][1]);
            }
        }
#endif
    }
}

// Computes one tile over all input features, for unquantised weights.
//
// A tile that reads several strips, or is the `first` to read a whole panel, prefetches just ahead
// of itself. Any other tile finds its strip in cache. It prefetches the next panel instead:
// `stride` bytes for each line, from `ahead` on.
//
// If `bytes_sum` is given, the checksum of the tile's strips is added to it.
template <class T, int R, int V>
void gemm_tile(const Operand<T>* const* input_rows, const Strips<V> strips, i64 lines, bool first,
               const char*& ahead, i64 stride, float (*out)[PANEL], int column,
               uint64_t* bytes_sum) {
    Floats sums[R][V] = {};
    Checksum checksum;
    const Operand<T>* rows[R];
    UNROLL for (int r = 0; r < R; ++r) rows[r] = input_rows[r];
    if (Strips<V>::COUNT > 1 || (STRIP == PANEL && first)) {
        for (i64 line = 0; line < lines; ++line) {
            strips.template prefetch<LINE_BYTES>(line * LINE_BYTES);
            if (bytes_sum) strips.template add_to<LINE_BYTES>(checksum, line * LINE_BYTES);
            add_line<T, R, V>(sums, rows, line, strips);
        }
    } else if (STRIP < PANEL && bytes_sum) {
        // This is a loop of its own, so that the usual one keeps all its registers.
        const char* target = ahead;
        for (i64 line = 0; line < lines; ++line, target += stride) {
            __builtin_prefetch(target, 0, 2);
            strips.template add_to<LINE_BYTES>(checksum, line * LINE_BYTES);
            add_line<T, R, V>(sums, rows, line, strips);
        }
        ahead = target;
    } else {
        const char* target = ahead;
        for (i64 line = 0; line < lines; ++line, target += stride) {
            __builtin_prefetch(target, 0, 2);
            add_line<T, R, V>(sums, rows, line, strips);
        }
        ahead = target;
    }
    UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < V; ++v) store(out[r] + column + v * LANES, sums[r][v]);
    if (bytes_sum) *bytes_sum += checksum.total();
}

template <class W, int R, int V>
INLINE void add_quantized_line(Floats (&sums)[R][V], const float* const* rows, i64 input,
                               const Strips<V>& strips, i64 at, const Floats (&zero_points)[V]) {
    UNROLL for (int v = 0; v < V; v += 2) {
        auto use = [&](int offset, Floats a, Floats b) __attribute__((always_inline)) {
            if constexpr (W::ZERO_POINTS) {
                a -= zero_points[v];
                b -= zero_points[v + 1];
            }
            UNROLL for (int r = 0; r < R; ++r) {
                const Floats x = splat(rows[r][input + offset]);
                sums[r][v] = madd(a, x, sums[r][v]);
                sums[r][v + 1] = madd(b, x, sums[r][v + 1]);
            }
        };
        W::dequantize(strips.at(v, W::COLUMN_BYTES) + at, use);
    }
}

// Computes one tile over all input features, for quantised weights, which every tile dequantises
// again. Each group's sum is multiplied by the group's scale, and then added to the total.
template <class W, int R, int V>
__attribute__((noinline)) void quantized_gemm_tile(const float* const* input_rows,
                                                   const Strips<V> strips,
                                                   const PackedWeight weight, float (*out)[PANEL],
                                                   int column, uint64_t* bytes_sum) {
    constexpr int STRIP_LINE_BYTES = STRIP * W::COLUMN_BYTES;
    constexpr int LINES_PER_PREFETCH = R <= 2 ? std::max(64 / STRIP_LINE_BYTES, 1) : 1;
    const float* rows[R];
    UNROLL for (int r = 0; r < R; ++r) {
        rows[r] = input_rows[r];
        std::fill_n(out[r] + column, V * LANES, 0.0f);
    }
    const Format format(weight.format_code);
    const int scale_bytes = format.scale_bytes();
    const bool has_global_scale = std::is_same_v<W, Fp4> && format.global_scale_bytes();
    i64 at = STRIP * format.global_scale_bytes();
    Checksum checksum;
    if (bytes_sum) strips.add_to(checksum, 0, at);
    for (i64 first = 0; first < weight.in_features; first += weight.group_size) {
        const i64 scales = at, last = std::min(first + weight.group_size, weight.in_features);
        at += STRIP * scale_bytes;
        Floats sums[R][V] = {}, zero_points[V] = {};
        if constexpr (W::ZERO_POINTS) {
            UNROLL for (int v = 0; v < V; ++v)
                zero_points[v] = load_signed_bytes(strips.at(v, 1) + at);
            at += STRIP;
        }
        if (bytes_sum) strips.add_to(checksum, scales, at);
        i64 input = first;
        for (; input + LINES_PER_PREFETCH * W::INPUTS_PER_LINE <= last;
             input += LINES_PER_PREFETCH * W::INPUTS_PER_LINE,
             at += LINES_PER_PREFETCH * STRIP_LINE_BYTES) {
            strips.template prefetch<LINES_PER_PREFETCH * STRIP_LINE_BYTES>(at);
            if (bytes_sum)
                strips.template add_to<LINES_PER_PREFETCH * STRIP_LINE_BYTES>(checksum, at);
            for (int line = 0; line < LINES_PER_PREFETCH; ++line)
                add_quantized_line<W, R, V>(sums, rows, input + line * W::INPUTS_PER_LINE, strips,
                                            at + line * STRIP_LINE_BYTES, zero_points);
        }
        for (; LINES_PER_PREFETCH > 1 && input < last;
             input += W::INPUTS_PER_LINE, at += STRIP_LINE_BYTES) {
            if (bytes_sum) strips.template add_to<STRIP_LINE_BYTES>(checksum, at);
            add_quantized_line<W, R, V>(sums, rows, input, strips, at, zero_points);
        }
        UNROLL for (int v = 0; v < V; ++v) {
            Floats scale = W::scales(strips.at(v, scale_bytes) + scales, format.scales);
            if (has_global_scale) scale *= load<Floats>(strips.at(v, sizeof(float)));
            UNROLL for (int r = 0; r < R; ++r) {
                float* total = out[r] + column + v * LANES;
                store(total, madd(sums[r][v], scale, load<Floats>(total)));
            }
        }
    }
    if (bytes_sum) {
        strips.add_to(checksum, at, strips.bytes);
        *bytes_sum += checksum.total();
    }
}

// Multiplies `count` rows by one panel. It reads each row from input(row), and passes the row's 64
// sums to epilogue(row, sums). `next` is the panel that will probably be read next, for
// prefetching. The panel is checked against its `known` answers, if it has any.
template <class W, class Input, class Epilogue>
void gemm_panel(i64 count, const Input& input, const PackedWeight weight, i64 panel, i64 next,
                const KnownAnswers<Operand<W>>& known, const Epilogue& epilogue) {
    alignas(64) float sums[TILE_ROWS][PANEL];
    const i64 all_rows = count + known.probes(panel);  // The probe row comes last.
    const i64 num_tiles = ceil_div(all_rows, TILE_ROWS), lines = num_lines<W>(weight.in_features);
    const char* ahead = weight[next];
    uint64_t panel_sum = 0;
    for (i64 first = 0, tiles_left = num_tiles; tiles_left > 0; --tiles_left) {
        // The rows are spread evenly over the tiles, because a last tile of one row would be bound
        // by the latency of its own additions.
        const int height = ceil_div(all_rows - first, tiles_left);
        const Operand<W>* rows[TILE_ROWS];
        for (int r = 0; r < height; ++r)
            rows[r] = first + r < count ? input(first + r) : known.probe;
        with_constant<TILE_ROWS>(height, [&](auto constant) {
            constexpr int R = decltype(constant)::value;
            constexpr int V = LANES == 16 ? 4 : R == 1 ? 8 : R == 2 ? 4 : 2;
            for (int column = 0; column < PANEL; column += V * LANES) {
                const Strips<V> strips(weight, panel, next, column);
                // The first tile to read a strip adds up its bytes.
                uint64_t* sum =
                    known.answers && !first && column % STRIP == 0 ? &panel_sum : nullptr;
                if constexpr (std::is_same_v<W, Quantized>) {
                    with_decoder(Format(weight.format_code), [&](auto decoder) {
                        quantized_gemm_tile<decltype(decoder), R, V>(rows, strips, weight, sums,
                                                                     column, sum);
                    });
                } else {
                    const i64 stride = std::min<i64>(ceil_div(V * LANES * 4, num_tiles), 64);
                    gemm_tile<W, R, V>(rows, strips, lines, !first, ahead, stride, sums, column,
                                       sum);
                }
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
