// Hyper-connections: n residual streams, which are mixed before and after each layer. See
// `MLAKernels.hyper_connect`.
#pragma once

#include "rowwise.h"

constexpr int MAX_RESIDUALS = 8;

// A dot product with four accumulators, so that it is not bound by the latency of additions.
inline float dot(const float* a, const float* b, i64 count) {
    Floats sums[4] = {};
    for (i64 i = 0; i < count; i += 4 * LANES)
        UNROLL for (int c = 0; c < 4; ++c) {
            const i64 at = i + c * LANES;
            sums[c] =
                madd(load_masked(a + at, count - at), load_masked(b + at, count - at), sums[c]);
        }
    return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Turns n x n logits, in place, into a matrix whose rows and columns all sum to about 1.
inline void sinkhorn(float* matrix, i64 n, i64 iterations, float eps) {
    auto normalise = [=](i64 line_stride, i64 stride, float extra) {
        for (float* line = matrix; line < matrix + n * line_stride; line += line_stride) {
            float sum = 0;
            for (i64 i = 0; i < n; ++i) sum += line[i * stride];
            for (i64 i = 0; i < n; ++i) line[i * stride] /= sum + extra;
        }
    };
    for (float* line = matrix; line < matrix + n * n; line += n) {
        const float max_logit = *std::max_element(line, line + n);
        for (i64 i = 0; i < n; ++i) line[i] = exponential(splat(line[i] - max_logit))[0];
    }
    normalise(n, 1, 0);
    for (i64 i = 0; i < n * n; ++i) matrix[i] += eps;
    for (i64 iteration = 0; iteration < iterations; ++iteration) {
        if (iteration) normalise(n, 1, eps);
        normalise(1, n, eps);
    }
}

// A row of `mix` holds n weights with which the layer's output is added to each stream, and then
// the n x n matrix [from, to] that mixes the streams.
inline void mix_residuals(float* out, const float* residuals, const float* delta, const float* mix,
                          i64 n, i64 hidden_size) {
    for (i64 to = 0; to < n; ++to) {
        float* __restrict line = out + to * hidden_size;
        for (i64 i = 0; i < hidden_size; ++i) line[i] = mix[to] * delta[i];
        for (i64 from = 0; from < n; ++from) {
            const float coefficient = mix[n + from * n + to];
            for (i64 i = 0; i < hidden_size; ++i)
                line[i] += coefficient * residuals[from * hidden_size + i];
        }
    }
}

template <class T>
void hyper_connect(Guards* guards, T* out, float* residual, const float* delta,
                   const double* delta_fp64, float* mix, const float* projection, const float* base,
                   const float* scales, const float* weight, i64 rows, i64 n, i64 hidden_size,
                   i64 num_logits, i64 iterations, float magnitude, float eps, float norm_eps) {
    Guard &updated = guards->begin({residual, rows, n * hidden_size}),
          &normed = guards->begin({out, rows, hidden_size}),
          &mixed = guards->begin({mix, rows, n + n * n});
    for_rows(rows, [=, &updated, &normed, &mixed](i64 row) {
        float *x = residual + row * n * hidden_size, *row_mix = mix + row * (n + n * n);
        float* previous = workspace<float, struct Residuals>((n + 1) * hidden_size);
        // One stream's worth of scratch: first for the layer's output, then for the next one's
        // input.
        float* single = previous + n * hidden_size;
        const Alarm alarm = guards->alarm;
        if (delta || delta_fp64) {
            std::copy_n(x, n * hidden_size, previous);
            twice(alarm, row, x, n * hidden_size, [&](float* lines) {
                if (delta) std::copy_n(delta + row * hidden_size, hidden_size, single);
                else std::copy_n(delta_fp64 + row * hidden_size, hidden_size, single);
                mix_residuals(lines, previous, single, row_mix, n, hidden_size);
            });
        }
        updated.wrote(row);
        float logits[MAX_RESIDUALS * (MAX_RESIDUALS + 2)];
        twice(alarm, row, logits, num_logits, [&](float* to) {
            const float factor = inverse_rms(x, n * hidden_size, norm_eps);
            for (i64 o = 0; o < num_logits; ++o) {
                const float raw = dot(x, projection + o * n * hidden_size, n * hidden_size);
                to[o] = raw * factor * scales[std::min<i64>(o / n, 2)] + base[o];
            }
        });
        twice(alarm, row, out + row * hidden_size, hidden_size, [&](T* to) {
            std::fill_n(single, hidden_size, 0.0f);
            for (i64 from = 0; from < n; ++from) {
                const float coefficient = sigmoid(splat(logits[from]))[0] + eps;
                for (i64 i = 0; i < hidden_size; ++i)
                    single[i] += coefficient * x[from * hidden_size + i];
            }
            rms_norm(to, single, weight, hidden_size, norm_eps);
        });
        normed.wrote(row);
        // The connection after the last layer only reads the streams.
        if (num_logits == n) return;
        twice(alarm, row, row_mix, n + n * n, [&](float* to) {
            for (i64 i = 0; i < n; ++i) to[i] = magnitude * sigmoid(splat(logits[n + i]))[0];
            if (num_logits == 2 * n) {
                for (i64 i = 0; i < n; ++i) to[i] += eps;
                for (i64 i = 0; i < n * n; ++i) to[n + i] = i % (n + 1) == 0;
                return;
            }
            std::copy_n(logits + 2 * n, n * n, to + n);
            sinkhorn(to + n, n, iterations, eps);
        });
        mixed.wrote(row);
    });
}
