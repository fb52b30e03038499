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

template <class T>
void rms_norm(T* out, const float* x, const float* weight, i64 dim, float eps) {
    const float factor = inverse_rms(x, dim, eps);
    for (i64 i = 0; i < dim; i += LANES) {
        const Floats scaled = load_masked(x + i, dim - i) * factor;
        store_narrowed(out + i, scaled * load_masked(weight + i, dim - i), dim - i);
    }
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
            twice(guards->alarm, row, x, hidden_size, [&](float* to) {
                for (i64 i = 0; i < hidden_size; ++i)
                    to[i] =
                        x[i] + scale * float(shared ? values[i] + shared[first + i] : values[i]);
            });
        };
        if (delta) add(delta + first);
        if (delta_fp64) add(delta_fp64 + first);
        updated.wrote(row);
        twice(guards->alarm, row, out + first, hidden_size,
              [&](T* to) { rms_norm(to, x, weight, hidden_size, eps); });
        normed.wrote(row);
    });
}

// Computes x *= sigmoid(gates). A row has one gate for each value, or a single gate.
template <class T>
void sigmoid_gate(Guards* guards, T* x, const float* gates, i64 rows, i64 dim, i64 num_gates) {
    Guard& guard = guards->begin({x, rows, dim});
    for_rows(rows, [=, &guard](i64 row) {
        float* factors = workspace<float, struct Factors>(num_gates);
        T* values = x + row * dim;
        twice(guards->alarm, row, values, dim, [&](T* to) {
            for (i64 i = 0; i < num_gates; i += LANES)
                store_masked(factors + i,
                             sigmoid(load_masked(gates + row * num_gates + i, num_gates - i)),
                             num_gates - i);
            if (num_gates == 1)
                for (i64 i = 0; i < dim; ++i) to[i] = narrow<T>(to_float(values[i]) * factors[0]);
            else
                for (i64 i = 0; i < dim; ++i) to[i] = narrow<T>(to_float(values[i]) * factors[i]);
        });
        guard.wrote(row);
    });
}

// Scales `count` columns from `first` on. See `RowScale`.
inline void scale_columns(Guards* guards, float* x, const int32_t* positions, i64 rows, i64 dim,
                          i64 first, i64 count, float base, float growth, i64 period) {
    Guard& guard = guards->begin({x, rows, dim});
    for_rows(rows, [=, &guard](i64 row) {
        float* values = x + row * dim + first;
        twice(guards->alarm, row, values, count, [&](float* to) {
            const i64 periods = std::max(positions[row], 0) / period;
            const float factor = base + growth * float(std::log1p(double(periods)));
            for (i64 i = 0; i < count; ++i) to[i] = values[i] * factor;
        });
        guard.wrote(row);
    });
}

// Multiplies `x` by its gates, and normalises it in groups. See `Kernels.gated_norm`.
template <class T>
void gated_norm(Guards* guards, T* out, const float* x, const float* gates, const float* weight,
                i64 rows, i64 dim, i64 gates_stride, i64 group_size, bool gate_first, bool silu,
                float eps) {
    Guard& guard = guards->begin({out, rows, dim});
    for_rows(rows, [=, &guard](i64 row) {
        float* gated = workspace<float, struct Gated>(group_size);
        for (i64 first = 0; first < dim; first += group_size) {
            const float *values = x + row * dim + first, *z = gates + row * gates_stride + first;
            twice(guards->alarm, row, out + row * dim + first, group_size, [&](T* to) {
                for (i64 i = 0; i < group_size; i += LANES) {
                    const i64 left = group_size - i;
                    const Floats g = load_masked(z + i, left);
                    const Floats gate = silu ? g * sigmoid(g) : sigmoid(g);
                    store_masked(gated + i, load_masked(values + i, left) * gate, left);
                }
                const float factor = inverse_rms(gate_first ? gated : values, group_size, eps);
                for (i64 i = 0; i < group_size; ++i)
                    to[i] = narrow<T>(gated[i] * factor * weight[first + i]);
            });
        }
        guard.wrote(row);
    });
}
