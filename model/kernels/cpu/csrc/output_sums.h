// Sums a packed matrix over its outputs. See `KnownAnswers.output_sums`.
#pragma once

#include <vector>

#include "compact.h"
#include "operands.h"

// Calls add(input, weights) for every vector of a strip's unquantised weights.
template <class T, class Add>
void for_plain_weights(const char* strip, i64 in_features, const Add& add) {
#if defined(__AVX512BF16__)
    if constexpr (std::is_same_v<T, bf16>) strip = as_plain(strip, num_lines<T>(in_features));
#endif
    for (i64 line = 0; line < num_lines<T>(in_features); ++line)
        UNROLL for (int column = 0; column < STRIP; column += LANES) {
            const Words words = load<Words>(strip + line * LINE_BYTES + 4 * column);
            if constexpr (std::is_same_v<T, float>) {
                add(line, (Floats)words);
            } else {
                add(2 * line, (Floats)(words << 16));
                add(2 * line + 1, (Floats)(words & 0xffff0000u));
            }
        }
}

// Does the same for quantised ones. The last line may have inputs past the matrix's.
template <class W, class Add>
void for_quantized_weights(const char* strip, const PackedWeight weight, const Add& add) {
    const Format format(weight.format_code);
    for (int column = 0; column < STRIP; column += 2 * LANES) {
        const char* at = strip + STRIP * format.global_scale_bytes();
        for (i64 first = 0; first < weight.in_features; first += weight.group_size) {
            const char* zero_points = at + STRIP * format.scale_bytes();
            Floats scales[2], zeros[2] = {};
            UNROLL for (int v = 0; v < 2; ++v) {
                const int own = column + v * LANES;
                scales[v] = W::scales(at + own * format.scale_bytes(), format.scales);
                if constexpr (std::is_same_v<W, Fp4>)
                    scales[v] *= W::row_factors(strip + own * sizeof(float), format.scales);
                if (format.zero_points)
                    zeros[v] = to_floats(load_signed_bytes(zero_points + own));
            }
            at = zero_points + STRIP * format.zero_points;
            const i64 end = std::min(first + weight.group_size, weight.in_features);
            for (i64 input = first; input < end; input += W::INPUTS_PER_LINE) {
                auto use = [&](int offset, Floats a, Floats b) ALWAYS_INLINE {
                    add(input + offset, madd(a - zeros[0], scales[0], (b - zeros[1]) * scales[1]));
                };
                if constexpr (W::HAS_BF16)
                    W::to_bf16(at + column * W::COLUMN_BYTES, [&](int, Words a, Words b) {
                        use(0, (Floats)(a << 16), (Floats)(b << 16));
                        use(1, (Floats)(a & 0xffff0000u), (Floats)(b & 0xffff0000u));
                    });
                else W::dequantize(at + column * W::COLUMN_BYTES, use);
                at += STRIP * W::COLUMN_BYTES;
            }
        }
    }
}

// Writes a row of `out` for each matrix.
template <class T>
void sum_outputs(float* out, i64 num_matrices, i64 num_panels, const char* data, i64 in_features,
                 i64 format_code, i64 group_size, i64 row_bytes) {
    constexpr i64 PANELS_IN_FLOAT32 = 16;
    const PackedWeight weight{data, in_features, format_code, group_size, row_bytes};
    pool().run(num_matrices, [&](i64 matrix) {
        std::vector<double> totals(in_features);
        Floats* sums = workspace<Floats, struct OutputSums>(in_features + 8);
        auto add = [=](i64 input, Floats weights) ALWAYS_INLINE { sums[input] += weights; };
        for (i64 first = 0; first < num_panels; first += PANELS_IN_FLOAT32) {
            std::fill_n(sums, in_features + 8, Floats{});
            const i64 end = std::min(first + PANELS_IN_FLOAT32, num_panels);
            const char* strip = weight[matrix * num_panels + first];
            for (; strip < weight[matrix * num_panels + end]; strip += weight.strip_bytes())
                if (!format_code) for_plain_weights<T>(strip, in_features, add);
                else
                    with_decoder(Format(format_code), [&](auto decoder) {
                        for_quantized_weights<decltype(decoder)>(strip, weight, add);
                    });
            for (i64 i = 0; i < in_features; ++i) totals[i] += alternating_sum(sums[i]);
        }
        std::copy(totals.begin(), totals.end(), out + matrix * in_features);
    });
}
