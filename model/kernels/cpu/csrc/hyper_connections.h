// Several residual streams, mixed before and after each layer. See `Latent.connect`.
#pragma once

#include "rowwise.h"

constexpr int MOST_STREAMS = 8;

// Four chains, so that the sum does not wait on its own additions.
inline float dot(const float* a, const float* b, i64 count) {
    Floats sums[4] = {};
    for (i64 i = 0; i < count; i += 4 * LANES)
        UNROLL for (int c = 0; c < 4; ++c) {
            const i64 at = i + c * LANES;
            sums[c] = madd(load_some(a + at, count - at), load_some(b + at, count - at), sums[c]);
        }
    return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// From logits to a matrix whose rows and columns all sum to about 1.
inline void sinkhorn(float* matrix, i64 n, i64 rounds, float eps) {
    auto normalise = [=](i64 apart, i64 step, float extra) {
        for (float* line = matrix; line < matrix + n * apart; line += apart) {
            float sum = 0;
            for (i64 i = 0; i < n; ++i) sum += line[i * step];
            for (i64 i = 0; i < n; ++i) line[i * step] /= sum + extra;
        }
    };
    for (float* line = matrix; line < matrix + n * n; line += n) {
        const float top = *std::max_element(line, line + n);
        for (i64 i = 0; i < n; ++i) line[i] = exponential(splat(line[i] - top))[0];
    }
    normalise(n, 1, 0);
    for (i64 i = 0; i < n * n; ++i) matrix[i] += eps;
    for (i64 round = 0; round < rounds; ++round) {
        if (round) normalise(n, 1, eps);
        normalise(1, n, eps);
    }
}

template <class T>
void connect(T* out, float* stream, const float* delta, const double* wide_delta, float* mix,
             const float* projection, const float* base, const float* scales, const float* weight,
             i64 rows, i64 n, i64 width, i64 outputs, i64 rounds, float eps, float norm_eps) {
    for_rows(rows, [=](i64 row) {
        float *x = stream + row * n * width, *shares = mix + row * (n + n * n);
        float* old = workspace<float, struct Streams>((n + 1) * width);
        float* one = old + n * width;
        if (delta || wide_delta) {
            std::copy_n(x, n * width, old);
            if (delta) std::copy_n(delta + row * width, width, one);
            else std::copy_n(wide_delta + row * width, width, one);
            for (i64 to = 0; to < n; ++to) {
                float* __restrict line = x + to * width;
                const float own = shares[to];
                for (i64 i = 0; i < width; ++i) line[i] = own * one[i];
                for (i64 from = 0; from < n; ++from) {
                    const float share = shares[n + from * n + to];
                    for (i64 i = 0; i < width; ++i) line[i] += share * old[from * width + i];
                }
            }
        }
        float logits[MOST_STREAMS * (MOST_STREAMS + 2)];
        const float factor = inverse_rms(x, n * width, norm_eps);
        for (i64 o = 0; o < outputs; ++o) {
            const float raw = dot(x, projection + o * n * width, n * width) * factor;
            logits[o] = raw * scales[std::min<i64>(o / n, 2)] + base[o];
        }
        std::fill_n(one, width, 0.0f);
        for (i64 from = 0; from < n; ++from) {
            const float share = sigmoid(splat(logits[from]))[0] + eps;
            for (i64 i = 0; i < width; ++i) one[i] += share * x[from * width + i];
        }
        const float scale = inverse_rms(one, width, norm_eps);
        for (i64 i = 0; i < width; ++i) out[row * width + i] = narrow<T>(one[i] * scale * weight[i]);
        if (outputs == n) return;
        for (i64 to = 0; to < n; ++to) shares[to] = 2 * sigmoid(splat(logits[n + to]))[0];
        std::copy_n(logits + 2 * n, n * n, shares + n);
        sinkhorn(shares + n, n, rounds, eps);
    });
}
