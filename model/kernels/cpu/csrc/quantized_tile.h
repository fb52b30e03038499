// The GEMM micro-kernel for quantised weights.
//
// It sums each group of inputs alone, multiplies that by the group's scale, and adds it to the
// total. A `Products` type does the sums, in floats or in integers: `start`, `add_line` for each
// line, and `end`. It has only static functions, because the compiler would keep sums that are
// members of a struct in memory. What does belong in memory is its `Staging`.
#pragma once

#include <utility>

#include "integer_products.h"

// Sums in float32, with weights of type W that every tile dequantises again.
template <class W, class X, int R, int V>
struct FloatProducts {
    using Decoder = W;
    using Operand = X;
    using Sum = Floats;
    struct Staging {};
    static constexpr i64 GROUP_HEADER = 0;
    static constexpr bool DEFERS_ZERO_POINTS = false;  // To `finish`.

    static i64 group_size(const PackedWeight weight) { return weight.group_size; }

    static INLINE void start(Floats (&sums)[R][V], const X* const*) {
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) sums[r][v] = Floats{};
    }

    static INLINE void add_line(Floats (&sums)[R][V], const X* const* rows, i64 input,
                                const Strips<V>& strips, i64 at, i64 zero_points, Staging&) {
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
                        if constexpr (R > 2) forget_memory();
                    }
                });
            } else if constexpr (std::is_same_v<W, Fp8>) {
                W::dequantize(from, use);
            } else {
                Floats zeros[2] = {};
                if (zero_points)
                    UNROLL for (int i = 0; i < 2; ++i)
                        zeros[i] = to_floats(load_signed_bytes(strips.at(v + i, 1) + zero_points));
                W::dequantize(from, [&](int offset, Floats a, Floats b) ALWAYS_INLINE {
                    use(offset, a - zeros[0], b - zeros[1]);
                });
            }
        }
    }

    static INLINE void end(Floats (&)[R][V], const X* const*, Staging&) {}
    static INLINE Floats finish(Floats sum, const X*, const char*) { return sum; }
};

// A tile that STREAMS its strips from memory also adds up their bytes.
template <class Products, bool STREAMS, int R, int V>
INLINE void sum_groups(const Tile<typename Products::Operand> tile, const Strips<V> strips,
                       const PackedWeight weight) {
    using W = typename Products::Decoder;
    constexpr int STRIP_LINE_BYTES = STRIP * W::COLUMN_BYTES;
    const Format format(weight.format_code);
    const int scale_bytes = format.scale_bytes();
    const i64 group_size = Products::group_size(weight);
    float* const totals = tile.sums[0] + tile.column;
    const typename Products::Operand* rows[R];
    UNROLL for (int r = 0; r < R; ++r) {
        rows[r] = tile.rows[r];
        std::fill_n(totals + r * PANEL, V * LANES, 0.0f);
    }
    const char* ahead = tile.ahead;
    i64 at = STRIP * format.global_scale_bytes(), scales_at = 0, zero_points = 0;
    typename Products::Staging staging = {};
    Floats row_factors[V];
    if constexpr (std::is_same_v<W, Fp4>)
        UNROLL for (int v = 0; v < V; ++v)
            row_factors[v] = W::row_factors(strips.at(v, sizeof(float)), format.scales);
    Checksum checksum;
    if (STREAMS) strips.add_to(checksum, 0, at);
    for (i64 first = 0, next_scales = 0; first < weight.in_features; first += group_size) {
        if (first == next_scales) {  // A whole row's scales may serve for several groups.
            next_scales += weight.group_size;
            scales_at = at;
            at += STRIP * scale_bytes;
            if (format.zero_points) zero_points = std::exchange(at, at + STRIP);
            for (i64 part = scales_at; STREAMS && part < at; part += STRIP) {
                strips.template prefetch<STRIP>(part);
                strips.template add_to<STRIP>(checksum, part);
            }
        }
        typename Products::Sum sums[R][V];
        Products::start(sums, rows);
        const i64 count = std::min(group_size, weight.in_features - first);
        i64 input = 0;
        do {
            if constexpr (STREAMS) {
                strips.template prefetch<STRIP_LINE_BYTES>(at);
                strips.template add_to<STRIP_LINE_BYTES>(checksum, at);
            } else {
                __builtin_prefetch(std::exchange(ahead, ahead + tile.stride), 0, 2);
            }
            Products::add_line(sums, rows, input, strips, at, zero_points, staging);
            at += STRIP_LINE_BYTES;
        } while ((input += W::INPUTS_PER_LINE) < count);
        Products::end(sums, rows, staging);

        forget_memory();
        Floats scales[V];
        UNROLL for (int v = 0; v < V; ++v) {
            scales[v] = W::scales(strips.at(v, scale_bytes) + scales_at, format.scales);
            if constexpr (std::is_same_v<W, Fp4>) scales[v] *= row_factors[v];
        }
        auto add_to_totals = [&](bool has_zero_points) ALWAYS_INLINE {
            UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) {
                float* total = totals + r * PANEL + v * LANES;
                const char* zeros = has_zero_points ? strips.at(v, 1) + zero_points : nullptr;
                const Floats sum = Products::finish(sums[r][v], rows[r], zeros);
                store(total, madd(sum, scales[v], load<Floats>(total)));
            }
        };
        if (Products::DEFERS_ZERO_POINTS && __builtin_expect(zero_points, 0)) add_to_totals(true);
        else add_to_totals(false);
        UNROLL for (int r = 0; r < R; ++r) rows[r] += Products::GROUP_HEADER + group_size;
    }
    tile.ahead = ahead;
    if (STREAMS && tile.bytes_sum) {
        strips.add_to(checksum, at, strips.bytes);
        *tile.bytes_sum += checksum.total();
    }
}

// Each kind of tile is a function of its own, so that it has all the registers to itself.
template <class Products, bool STREAMS, int R, int V, class... Arguments>
NO_INLINE void outlined_tile(const Arguments... arguments) {
    sum_groups<Products, STREAMS, R, V>(arguments...);
}

template <class Products, bool STREAMS, int R, int V, class... Arguments>
NO_INLINE WITH_VNNI void outlined_vnni_tile(const Arguments... arguments) {
    sum_groups<Products, STREAMS, R, V>(arguments...);
}

template <class Products, int R, int V, bool VNNI = false>
INLINE void quantized_tile(const Tile<typename Products::Operand> tile, const Strips<V> strips,
                           const PackedWeight weight) {
    auto run = [&](auto streams) {
        constexpr bool STREAMS = decltype(streams)::value;
        if constexpr (VNNI) outlined_vnni_tile<Products, STREAMS, R, V>(tile, strips, weight);
        else outlined_tile<Products, STREAMS, R, V>(tile, strips, weight);
    };
    // Rows are spread evenly over the tiles, so a low tile is the only one.
    if constexpr (R > 2)
        if (!tile.bytes_sum && !tile.template streams<V>()) return run(std::false_type{});
    run(std::true_type{});
}
