// Matrix products over packed weights: plain, gated, block-diagonal, and grouped by expert.
//
// Each takes its weights as the five fields of `Panels`.
#pragma once

#include <vector>

#include "pack.h"

constexpr i64 ROW_BLOCK = 192;

// Declared here, so that every instance of a template means the same workspace.
struct Inputs;
struct Activated;
struct Hidden;
struct Totals;

template <class Purpose, class W, class T>
const Operand<W>* as_operand(const T* x, i64 rows, i64 width) {
    if constexpr (std::is_same_v<Operand<W>, T>) {
        return x;
    } else {
        float* wide = workspace<float, Purpose>(rows * width);
        for_rows(rows, [=](i64 row) {
            for (i64 i = row * width; i < (row + 1) * width; ++i) wide[i] = to_float(x[i]);
        });
        return wide;
    }
}

// silu(gate) * up, from the sums of one gated panel, with both held within `limit`.
template <class T>
INLINE void store_gated(T* __restrict out, float* __restrict sums, i64 count, float limit) {
    const Floats most = splat(limit);
    for (int i = 0; i < GATED; i += LANES) {
        Floats gate = load<Floats>(sums + i), up = load<Floats>(sums + GATED + i);
        gate = gate > most ? most : gate;
        up = up > most ? most : up < -most ? -most : up;
        store(sums + i, gate / (1.0f + exponential(-gate)) * up);
    }
    for (i64 i = 0; i < std::min<i64>(count, GATED); ++i) out[i] = narrow<T>(sums[i]);
}

// Calls finish(row, part, panel, sums) for every row of `x` and each of `count` panels of each of
// `parts` matrices. A row holds the parts' inputs end to end.
template <class T, class Finish>
void multiply(const T* x, const Panels weight, i64 rows, i64 parts, i64 count,
              const Finish& finish) {
    with_weights<T>(weight.code, [&](auto type) {
        using W = decltype(type);
        const i64 width = parts * weight.inputs, blocks = ceil_div(rows, ROW_BLOCK);
        const Operand<W>* operand = as_operand<Inputs, W>(x, rows, width);
        pool().run(blocks * parts * count, [&](i64 task) {
            const i64 block = task / (parts * count), panel = task % (parts * count);
            const i64 first = rows * block / blocks, end = rows * (block + 1) / blocks;
            const Operand<W>* from = operand + first * width + panel / count * weight.inputs;
            multiply_panel<W>(
                end - first, [&](i64 row) { return from + row * width; }, weight, panel, panel + 1,
                [&](i64 row, float* sums) { finish(first + row, panel / count, panel % count, sums); });
        });
    });
}

template <class T>
void linear(float* out, const T* x, const float* bias, i64 rows, i64 outputs, i64 stride,
            const char* data, i64 inputs, i64 code, i64 group, i64 row_bytes) {
    const Panels weight{data, inputs, code, group, row_bytes};
    multiply(x, weight, rows, 1, ceil_div(outputs, PANEL), [=](i64 row, i64, i64 panel, float* sums) {
        const i64 first = panel * PANEL, count = std::min<i64>(PANEL, outputs - first);
        if (bias)
            for (i64 i = 0; i < count; ++i) sums[i] += bias[first + i];
        std::copy_n(sums, count, out + row * stride + first);
    });
}

template <class T>
void gated(T* out, const T* x, i64 rows, i64 outputs, float limit, const char* data, i64 inputs,
           i64 code, i64 group, i64 row_bytes) {
    const Panels weight{data, inputs, code, group, row_bytes};
    multiply(x, weight, rows, 1, ceil_div(outputs, GATED), [=](i64 row, i64, i64 panel, float* sums) {
        store_gated(out + row * outputs + panel * GATED, sums, outputs - panel * GATED, limit);
    });
}

// Each part's outputs begin `stride` values after those of the one before.
template <class T>
void diagonal(T* out, const T* x, i64 rows, i64 parts, i64 outputs, i64 stride, const char* data,
              i64 inputs, i64 code, i64 group, i64 row_bytes) {
    const Panels weight{data, inputs, code, group, row_bytes};
    multiply(x, weight, rows, parts, ceil_div(outputs, PANEL),
             [=](i64 row, i64 part, i64 panel, float* sums) {
                 T* to = out + (row * parts + part) * stride + panel * PANEL;
                 for (i64 i = 0; i < std::min<i64>(PANEL, outputs - panel * PANEL); ++i)
                     to[i] = narrow<T>(sums[i]);
             });
}

// The (row, expert) choices that fall to this rank, sorted by expert.
struct Dispatch {
    struct Group {
        i64 expert, first, count;
    };
    std::vector<Group> groups;
    std::vector<i64> rows;
    std::vector<float> weights;

    Dispatch(const int32_t* ids, const float* shares, i64 count, i64 top_k, i64 first, i64 held) {
        std::vector<i64> cursor(held);
        for (i64 i = 0; i < count * top_k; ++i)
            if (ids[i] >= first && ids[i] < first + held) ++cursor[ids[i] - first];
        i64 total = 0;
        for (i64 expert = 0; expert < held; ++expert) {
            const i64 size = cursor[expert];
            if (size) groups.push_back({expert, total, size});
            cursor[expert] = total;
            total += size;
        }
        rows.resize(total);
        weights.resize(total);
        for (i64 i = 0; i < count * top_k; ++i) {
            if (ids[i] < first || ids[i] >= first + held) continue;
            const i64 place = cursor[ids[i] - first]++;
            rows[place] = i / top_k;
            weights[place] = shares[i];
        }
    }

    // The expert whose weights are read after those of `group`.
    i64 following(size_t group) const { return groups[(group + 1) % groups.size()].expert; }
};

template <class W, class T>
void experts_up(T* hidden, const T* x, const Dispatch& dispatch, const Panels weight, i64 rows,
                i64 inner, float limit) {
    const Operand<W>* operand = as_operand<Inputs, W>(x, rows, weight.inputs);
    const i64 panels = ceil_div(inner, GATED);
    pool().run(dispatch.groups.size() * panels, [&](i64 task) {
        const i64 index = task / panels, panel = task % panels;
        const auto& group = dispatch.groups[index];
        const i64 mine = group.expert * panels + panel;
        multiply_panel<W>(
            group.count,
            [&](i64 i) { return operand + dispatch.rows[group.first + i] * weight.inputs; }, weight,
            mine, panel + 1 < panels ? mine + 1 : dispatch.following(index) * panels,
            [&](i64 i, float* sums) {
                T* to = hidden + (group.first + i) * inner + panel * GATED;
                store_gated(to, sums, inner - panel * GATED, limit);
            });
    });
}

template <class W, class T>
void experts_down(double* out, const T* hidden, const Dispatch& dispatch, const Panels weight,
                  i64 rows, i64 width, double grid) {
    const i64 inner = weight.inputs, panels = ceil_div(width, PANEL);
    const Operand<W>* activated = as_operand<Activated, W>(hidden, dispatch.rows.size(), inner);
    const double rounder = 0x1.8p52 * grid;
    pool().run(panels, [&](i64 panel) {
        double* totals = workspace<double, Totals>(rows * PANEL);
        std::fill_n(totals, rows * PANEL, 0.0);
        for (size_t index = 0; index < dispatch.groups.size(); ++index) {
            const auto& group = dispatch.groups[index];
            const bool last = index + 1 == dispatch.groups.size();
            multiply_panel<W>(
                group.count, [&](i64 i) { return activated + (group.first + i) * inner; }, weight,
                group.expert * panels + panel, dispatch.following(index) * panels + panel + last,
                [&](i64 i, float* sums) {
                    double* total = totals + dispatch.rows[group.first + i] * PANEL;
                    const float share = dispatch.weights[group.first + i];
                    for (int c = 0; c < PANEL; ++c)
                        total[c] += (double(sums[c] * share) + rounder) - rounder;
                });
        }
        const i64 count = std::min<i64>(PANEL, width - panel * PANEL);
        for (i64 row = 0; row < rows; ++row)
            std::copy_n(totals + row * PANEL, count, out + row * width + panel * PANEL);
    });
}

// out[row] = the sum, over this rank's experts, of their weighted outputs rounded to multiples of
// `grid`. Such sums are exact in float64, so their order does not matter.
template <class T>
void experts(double* out, const T* x, const int32_t* ids, const float* shares, i64 rows, i64 top_k,
             i64 first, i64 held, float limit, double grid,
             const char* gate_up, i64 width, i64 up_code, i64 up_group, i64 up_bytes,
             const char* down, i64 inner, i64 down_code, i64 down_group, i64 down_bytes) {
    const Dispatch dispatch(ids, shares, rows, top_k, first, held);
    T* hidden = workspace<T, Hidden>(dispatch.rows.size() * inner);
    with_weights<T>(up_code, [&](auto type) {
        const Panels weight{gate_up, width, up_code, up_group, up_bytes};
        experts_up<decltype(type)>(hidden, x, dispatch, weight, rows, inner, limit);
    });
    with_weights<T>(down_code, [&](auto type) {
        const Panels weight{down, inner, down_code, down_group, down_bytes};
        experts_down<decltype(type)>(out, hidden, dispatch, weight, rows, width, grid);
    });
}
