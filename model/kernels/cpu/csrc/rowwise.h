// Norms and gates. Each row is computed alone, so the batch cannot affect its bits.
#pragma once

#include <limits>
#include <numeric>

#include "guards.h"

constexpr float INFINITE = std::numeric_limits<float>::infinity();

INLINE float inverse_rms(const float* x, i64 dim, float eps) {
    Floats squares = {};
    i64 i = 0;
    for (; i + LANES <= dim; i += LANES) squares = madd(widen(x + i), widen(x + i), squares);
    float sum = lane_sum(squares);
    for (; i < dim; ++i) sum += x[i] * x[i];
    return 1.0f / std::sqrt(sum / dim + eps);
}

// Computes residual += scale * (delta + delta_fp64 + shared), and then out = rms_norm(residual) *
// weight. At most one of the first two is given, and `shared` only with one of them.
template <class T>
void add_norm(Guards* guards, T* out, float* residual, const float* delta, const double* delta_fp64,
              const float* shared, const float* weight, i64 rows, i64 hidden_size, float scale,
              float eps) {
    Guard &updated = guards->begin({residual, rows, hidden_size}),
          &normed = guards->begin({out, rows, hidden_size});
    for_rows(rows, [=, &updated, &normed](i64 row) {
        const i64 first = row * hidden_size;
        float* x = residual + first;
        auto add = [&](const auto* values) {
            for (i64 i = 0; i < hidden_size; ++i)
                x[i] += scale * float(shared ? values[i] + shared[first + i] : values[i]);
        };
        if (delta) add(delta + first);
        if (delta_fp64) add(delta_fp64 + first);
        updated.wrote(row);
        const float factor = inverse_rms(x, hidden_size, eps);
        for (i64 i = 0; i < hidden_size; ++i) out[first + i] = narrow<T>(x[i] * factor * weight[i]);
        normed.wrote(row);
    });
}

// Computes x *= sigmoid(gates). A row has one gate for each value, or a single gate.
template <class T>
void sigmoid_gate(Guards* guards, T* x, const float* gates, i64 rows, i64 dim, i64 num_gates) {
    Guard& guard = guards->begin({x, rows, dim});
    for_rows(rows, [=, &guard](i64 row) {
        float* factors = workspace<float, struct Factors>(num_gates);
        for (i64 i = 0; i < num_gates; i += LANES)
            store_masked(factors + i,
                         sigmoid(load_masked(gates + row * num_gates + i, num_gates - i)),
                         num_gates - i);
        if (num_gates == 1)
            for (i64 i = row * dim; i < (row + 1) * dim; ++i)
                x[i] = narrow<T>(to_float(x[i]) * factors[0]);
        else
            for (i64 i = 0; i < dim; ++i)
                x[row * dim + i] = narrow<T>(to_float(x[row * dim + i]) * factors[i]);
        guard.wrote(row);
    });
}

// Multiplies `x` by silu(gates), and normalises it in groups. See `Kernels.gated_norm`.
template <class T>
void gated_norm(Guards* guards, T* out, const float* x, const float* gates, const float* weight,
                i64 rows, i64 dim, i64 gates_stride, i64 group_size, bool gate_first, float eps) {
    Guard& guard = guards->begin({out, rows, dim});
    for_rows(rows, [=, &guard](i64 row) {
        float* gated = workspace<float, struct Gated>(group_size);
        for (i64 first = 0; first < dim; first += group_size) {
            const float *values = x + row * dim + first, *z = gates + row * gates_stride + first;
            for (i64 i = 0; i < group_size; i += LANES) {
                const Floats g = load_masked(z + i, group_size - i);
                store_masked(gated + i, load_masked(values + i, group_size - i) * (g * sigmoid(g)),
                             group_size - i);
            }
            const float factor = inverse_rms(gate_first ? gated : values, group_size, eps);
            for (i64 i = 0; i < group_size; ++i)
                out[row * dim + first + i] = narrow<T>(gated[i] * factor * weight[first + i]);
        }
        guard.wrote(row);
    });
}
