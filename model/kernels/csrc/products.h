// Matrix products over packed weights: plain, gated, and grouped by expert.
#pragma once

#include <vector>

#include "panel.h"
#include "pool.h"

// A gated panel has 32 gate columns, then their 32 up columns.
constexpr int GATED = PANEL / 2;
constexpr i64 ROW_BLOCK = 192;

// Packs `weight` [outputs, inputs] into `out`; with `up`, packs the two as gated panels.
template <class T>
void pack(char* out, const T* weight, const T* up, i64 outputs, i64 inputs) {
    const i64 lines = lines_of<T>(inputs), width = up ? GATED : PANEL;
    pool().run(ceil_div(outputs, width), [&](i64 panel) {
        uint32_t* words = reinterpret_cast<uint32_t*>(out + panel * lines * LINE);
        for (i64 first = 0; first < lines; first += 16)
            for (int column = 0; column < PANEL; ++column) {
                const i64 output = panel * width + column % width;
                const T* row = (column < width ? weight : up) + output * inputs;
                for (i64 line = first; line < std::min(first + 16, lines); ++line)
                    words[line * PANEL + column] =
                        output < outputs ? load<uint32_t>(row + line * (4 / sizeof(T))) : 0;
            }
    });
}

template <class Purpose, class T>
const Operand<T>* as_operand(const T* x, i64 rows, i64 width) {
    if constexpr (std::is_same_v<Operand<T>, T>) {
        return x;
    } else {
        float* wide = workspace<float, Purpose>(rows * width);
        for_rows(rows, [=](i64 row) {
            for (i64 i = row * width; i < (row + 1) * width; ++i) wide[i] = to_float(x[i]);
        });
        return wide;
    }
}

// silu(gate) * up, from the sums of one gated panel.
template <class T>
INLINE void store_gated(T* __restrict out, float* __restrict sums, i64 count) {
    for (int i = 0; i < GATED; i += LANES) {
        Floats gate = load<Floats>(sums + i), up = load<Floats>(sums + GATED + i);
        store(sums + i, gate / (1.0f + exponential(-gate)) * up);
    }
    for (i64 i = 0; i < std::min<i64>(count, GATED); ++i) out[i] = narrow<T>(sums[i]);
}

// Calls finish(row, panel, sums) for every row of `x` and every panel of `weight`.
template <class T, class Finish>
void multiply(const T* x, const char* weight, i64 rows, i64 inputs, i64 panels,
              const Finish& finish) {
    const Operand<T>* operand = as_operand<struct Inputs>(x, rows, inputs);
    const i64 lines = lines_of<T>(inputs), blocks = ceil_div(rows, ROW_BLOCK);
    pool().run(blocks * panels, [&](i64 task) {
        const i64 block = task / panels, panel = task % panels;
        const i64 first = rows * block / blocks, end = rows * (block + 1) / blocks;
        const char* at = weight + panel * lines * LINE;
        multiply_panel<T>(
            end - first, [&](i64 row) { return operand + (first + row) * inputs; }, at, lines,
            at + lines * LINE, [&](i64 row, float* sums) { finish(first + row, panel, sums); });
    });
}

template <class T>
void linear(float* out, const T* x, const char* weight, const float* bias, i64 rows, i64 inputs,
            i64 outputs) {
    multiply(x, weight, rows, inputs, ceil_div(outputs, PANEL), [=](i64 row, i64 panel, float* sums) {
        const i64 first = panel * PANEL, count = std::min<i64>(PANEL, outputs - first);
        if (bias)
            for (i64 i = 0; i < count; ++i) sums[i] += bias[first + i];
        std::copy_n(sums, count, out + row * outputs + first);
    });
}

template <class T>
void gated(T* out, const T* x, const char* weight, i64 rows, i64 inputs, i64 outputs) {
    multiply(x, weight, rows, inputs, ceil_div(outputs, GATED), [=](i64 row, i64 panel, float* sums) {
        store_gated(out + row * outputs + panel * GATED, sums, outputs - panel * GATED);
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

// out[row] = the sum, over this rank's experts, of their weighted outputs rounded to multiples of
// `grid`. Such sums are exact in float64, so their order does not matter.
template <class T>
void experts(double* out, const T* x, const int32_t* ids, const float* shares, const char* gate_up,
             const char* down, i64 rows, i64 top_k, i64 first, i64 held, i64 width, i64 inner,
             double grid) {
    const Dispatch dispatch(ids, shares, rows, top_k, first, held);
    const i64 choices = dispatch.rows.size();
    const Operand<T>* operand = as_operand<struct Inputs>(x, rows, width);
    T* hidden = workspace<T, struct Hidden>(choices * inner);

    const i64 up_panels = ceil_div(inner, GATED), up_lines = lines_of<T>(width);
    auto up_panel = [=](i64 expert, i64 panel) {
        return gate_up + (expert * up_panels + panel) * up_lines * LINE;
    };
    pool().run(dispatch.groups.size() * up_panels, [&](i64 task) {
        const i64 index = task / up_panels, panel = task % up_panels;
        const auto& group = dispatch.groups[index];
        const char* next = panel + 1 < up_panels ? up_panel(group.expert, panel + 1)
                                                 : up_panel(dispatch.following(index), 0);
        multiply_panel<T>(
            group.count, [&](i64 i) { return operand + dispatch.rows[group.first + i] * width; },
            up_panel(group.expert, panel), up_lines, next, [&](i64 i, float* sums) {
                T* to = hidden + (group.first + i) * inner + panel * GATED;
                store_gated(to, sums, inner - panel * GATED);
            });
    });

    const Operand<T>* activated = as_operand<struct Activated>(hidden, choices, inner);
    const i64 panels = ceil_div(width, PANEL), lines = lines_of<T>(inner);
    auto down_panel = [=](i64 expert, i64 panel) {
        return down + (expert * panels + panel) * lines * LINE;
    };
    const double rounder = 0x1.8p52 * grid;
    pool().run(panels, [&](i64 panel) {
        double* totals = workspace<double, struct Totals>(rows * PANEL);
        std::fill_n(totals, rows * PANEL, 0.0);
        for (size_t index = 0; index < dispatch.groups.size(); ++index) {
            const auto& group = dispatch.groups[index];
            const bool last = index + 1 == dispatch.groups.size();
            multiply_panel<T>(
                group.count, [&](i64 i) { return activated + (group.first + i) * inner; },
                down_panel(group.expert, panel), lines,
                down_panel(dispatch.following(index), panel + last), [&](i64 i, float* sums) {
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
