// The GEMM micro-kernel for quantised weights.
//
// It sums each group of inputs alone, multiplies that by the group's scale, and adds it to the
// total. A `Products` type does the sums, in floats or in integers.
#pragma once

#include <utility>

#include "operands.h"

// Sums in float32, with weights of type W that every tile dequantises again.
template <class W, class X, int R, int V>
struct FloatProducts {
    using Decoder = W;
    using Operand = X;

    const X* rows[R];
    Floats sums[R][V], zero_points[V];

    static i64 group_size(const PackedWeight weight) { return weight.group_size; }

    INLINE void start_group(const Strips<V>& strips, i64 zero_points_at) {
        UNROLL for (int v = 0; v < V; ++v) {
            UNROLL for (int r = 0; r < R; ++r) sums[r][v] = Floats{};
            zero_points[v] = Floats{};
            if (zero_points_at) zero_points[v] = load_signed_bytes(strips.at(v, 1) + zero_points_at);
        }
    }

    INLINE void add_line(const Strips<V>& strips, i64 at, i64 input) {
        UNROLL for (int v = 0; v < V; v += 2) {
            auto use = [&](int offset, Floats a, Floats b) ALWAYS_INLINE {
                if constexpr (std::is_same_v<X, float>)
                    UNROLL for (int r = 0; r < R; ++r) {
                        const Floats x = splat(rows[r][input + offset]);
                        sums[r][v] = madd(a, x, sums[r][v]);
                        sums[r][v + 1] = madd(b, x, sums[r][v + 1]);
                    }
            };
            const char* from = strips.at(v, W::COLUMN_BYTES) + at;
            if constexpr (W::HAS_BF16) {
                W::to_bf16(from, [&](int offset, Words a, Words b) ALWAYS_INLINE {
                    if constexpr (std::is_same_v<X, float>) {
                        use(offset, (Floats)(a << 16), (Floats)(b << 16));
                        use(offset + 1, (Floats)(a & 0xffff0000u), (Floats)(b & 0xffff0000u));
                    } else {
                        UNROLL for (int r = 0; r < R; ++r) {
                            const Words x = Words{} + load<uint32_t>(rows[r] + input + offset);
                            sums[r][v] = dot_bf16(sums[r][v], a, x);
                            sums[r][v + 1] = dot_bf16(sums[r][v + 1], b, x);
                        }
                    }
                });
            } else if constexpr (std::is_same_v<W, Fp8>) {
                W::dequantize(from, use);
            } else {
                W::dequantize(from, [&](int offset, Floats a, Floats b) ALWAYS_INLINE {
                    use(offset, a - zero_points[v], b - zero_points[v + 1]);
                });
            }
        }
    }

    INLINE Floats group_sum(const Strips<V>&, i64, int r, int v) const { return sums[r][v]; }

    INLINE void next_group(i64 size) {
        UNROLL for (int r = 0; r < R; ++r) rows[r] += size;
    }
};

template <class Products, int R, int V>
__attribute__((noinline)) void quantized_tile(const Tile<typename Products::Operand> tile,
                                              const Strips<V> strips, const PackedWeight weight) {
    using W = typename Products::Decoder;
    constexpr int STRIP_LINE_BYTES = STRIP * W::COLUMN_BYTES;
    const Format format(weight.format_code);
    const int scale_bytes = format.scale_bytes();
    const i64 group_size = Products::group_size(weight);
    const bool streams = R <= 2 || tile.template streams<V>();
    Products products;
    UNROLL for (int r = 0; r < R; ++r) {
        products.rows[r] = tile.rows[r];
        std::fill_n(tile.sums[r] + tile.column, V * LANES, 0.0f);
    }
    const char* ahead = tile.ahead;
    i64 at = STRIP * format.global_scale_bytes(), scales = 0, zero_points = 0;
    Checksum checksum;
    if (tile.bytes_sum) strips.add_to(checksum, 0, at);
    for (i64 first = 0, next_scales = 0; first < weight.in_features; first += group_size) {
        if (first == next_scales) {  // A whole row's scales may serve for several groups.
            next_scales += weight.group_size;
            scales = at;
            at += STRIP * scale_bytes;
            if (format.zero_points) zero_points = std::exchange(at, at + STRIP);
            for (i64 part = scales; streams && part < at; part += 64)
                strips.template prefetch<64>(part);
            if (tile.bytes_sum) strips.add_to(checksum, scales, at);
        }
        products.start_group(strips, zero_points);
        const i64 count = std::min(group_size, weight.in_features - first);
        if (streams || tile.bytes_sum) {
            for (i64 input = 0; input < count; input += W::INPUTS_PER_LINE) {
                strips.template prefetch<STRIP_LINE_BYTES>(at);
                if (tile.bytes_sum) strips.template add_to<STRIP_LINE_BYTES>(checksum, at);
                products.add_line(strips, at, input);
                at += STRIP_LINE_BYTES;
            }
        } else {
            for (i64 input = 0; input < count; input += W::INPUTS_PER_LINE, ahead += tile.stride) {
                __builtin_prefetch(ahead, 0, 2);
                products.add_line(strips, at, input);
                at += STRIP_LINE_BYTES;
            }
        }
        UNROLL for (int v = 0; v < V; ++v) {
            Floats scale = W::scales(strips.at(v, scale_bytes) + scales, format.scales);
            if (std::is_same_v<W, Fp4> && format.global_scale_bytes())
                scale *= load<Floats>(strips.at(v, sizeof(float)));
            UNROLL for (int r = 0; r < R; ++r) {
                float* total = tile.sums[r] + tile.column + v * LANES;
                const Floats sum = products.group_sum(strips, zero_points, r, v);
                store(total, madd(sum, scale, load<Floats>(total)));
            }
        }
        products.next_group(group_size);
    }
    tile.ahead = ahead;
    if (tile.bytes_sum) {
        strips.add_to(checksum, at, strips.bytes);
        *tile.bytes_sum += checksum.total();
    }
}
