// GEMMs over packed weights: `linear`, `gate_up` and `batched_gemm`. See `Kernels` for each.
//
// Each kernel's last arguments are the fields of `PackedWeight`, and then those of `AnswerTensors`.
#pragma once

#include "checked_gemm.h"
#include "guards.h"
#include "pack.h"

constexpr i64 ROW_BLOCK = 192;

// Workspace tags. They are declared here so that all instances of a template share one workspace.
struct Inputs;
struct DownInputs;
struct Activations;
struct Totals;

// A whole panel's results are copied without a call.
template <class T>
INLINE void copy_panel(T* to, const T* from, i64 count) {
    if (count < PANEL) return (void)std::copy_n(from, count, to);
    UNROLL for (size_t i = 0; i < PANEL; i += sizeof(Words) / sizeof(T))
        store(to + i, load<Words>(from + i));
}

// Mirrors Python's `Activation`.
struct Activation {
    bool gated;
    float limit, alpha, up_offset;

    i64 panel_outputs() const { return gated ? SWIGLU_COLUMNS : PANEL; }

    // Applies itself to the sums of one panel, and writes the results to their place in `out`.
    template <class T>
    NO_INLINE void apply(T* out, const float* sums, i64 panel, i64 row_size, const Alarm alarm,
                         i64 row) const {
        const i64 first = panel * panel_outputs();
        const i64 count = std::min(row_size - first, panel_outputs());
        for (i64 at = 0; at < count; at += SWIGLU_COLUMNS) {
            Narrowed<T> results[N];
            twice_in_registers<T>(alarm, row, results, [&](auto& to) ALWAYS_INLINE {
                if (gated) gate<T>(to, sums);
                else square<T>(to, sums + at);
            });
            UNROLL for (int i = 0; i < N; ++i)
                store_lanes(out + first + at + i * LANES, results[i], count - at - i * LANES);
        }
    }

  private:
    static constexpr int N = SWIGLU_COLUMNS / LANES;

    template <class T>
    INLINE void gate(Narrowed<T> (&out)[N], const float* sums) const {
        const Floats bound = splat(limit);
        auto gate_of = [&](int i) ALWAYS_INLINE {
            const Floats value = load<Floats>(sums + i * LANES);
            return value > bound ? bound : value;
        };
        Floats powers[N];
        UNROLL for (int i = 0; i < N; ++i) powers[i] = -alpha * gate_of(i);
        exponentiate(powers);
        UNROLL for (int i = 0; i < N; ++i) {
            Floats up = load<Floats>(sums + SWIGLU_COLUMNS + i * LANES);
            up = up > bound ? bound : up < -bound ? -bound : up;
            out[i] = narrowed<T>(gate_of(i) / (1.0f + powers[i]) * (up + up_offset));
        }
    }

    template <class T>
    static INLINE void square(Narrowed<T> (&out)[N], const float* sums) {
        UNROLL for (int i = 0; i < N; ++i) {
            const Floats up = load<Floats>(sums + i * LANES);
            out[i] = narrowed<T>(up < 0 ? Floats{} : up * up);
        }
    }
};

// Multiplies `x` by `num_matrices` matrices of `num_panels` panels each, and passes every result to
// epilogue(row, matrix, panel, sums). A row of `x` holds the matrices' inputs end to end. One task
// is one block of rows times one panel.
template <class T, class Epilogue>
void gemm(const T* x, const PackedWeight weight, i64 rows, i64 num_matrices, i64 num_panels,
          const Epilogue& epilogue, const AnswerTensors<T> answers) {
    with_weight_type<T>(weight.format_code, [&](auto type) {
        using W = decltype(type);
        const i64 blocks = ceil_div(rows, ROW_BLOCK);
        const auto operand = as_operand<Inputs, W>(x, rows * num_matrices, weight, answers.alarm,
                                                   [=](i64 i) { return i / num_matrices; });
        auto product = [=](i64 i) {
            const i64 matrix = num_matrices > 1 ? i / rows : 0, row = i - matrix * rows;
            return Product<Operand<W>>{operand[row * num_matrices + matrix], row, matrix};
        };
        const i64 all_panels = num_matrices * num_panels;
        pool().read_ahead.reading(weight.data, all_panels, weight[1] - weight[0],
                                  used_bytes<W>(weight));
        const CheckedGemm checked(type, weight, answers, num_panels, all_panels,
                                  rows * num_matrices, product);
        pool().run(blocks * all_panels, [&](i64 task) {
            const i64 block = task / all_panels, at = task % all_panels;
            const i64 first = rows * block / blocks, end = rows * (block + 1) / blocks;
            const i64 matrix = at / num_panels, panel = at % num_panels;
            checked.multiply(
                matrix * rows + first, end - first, panel, at + 1,
                [&](i64 i, float* sums) { epilogue(i - matrix * rows, matrix, panel, sums); });
        });
        checked.check();
    });
}

template <class T>
void linear(Guards* guards, float* out, const T* x, const float* bias, i64 rows, i64 out_features,
            i64 out_stride, const char* data, i64 in_features, i64 format_code, i64 group_size,
            i64 row_bytes, uint64_t* answers, const T* probe, i64* wrong, const float* output_sums,
            i64* alarms, AlarmWords* alarm) {
    const PackedWeight weight{data, in_features, format_code, group_size, row_bytes};
    Guard& guard = guards->begin({out, rows, out_features, PANEL, out_stride});
    gemm(x, weight, rows, 1, ceil_div(out_features, PANEL),
         [=, &guard](i64 row, i64, i64 panel, float* sums) {
             const i64 first = panel * PANEL, count = std::min<i64>(PANEL, out_features - first);
             if (bias) add_biases(sums, bias + first, count, {alarms, alarm}, row);
             guard.copied(sums, row, panel);
             copy_panel(out + row * out_stride + first, sums, count);
         },
         AnswerTensors<T>{answers, probe, wrong, output_sums, {alarms, alarm}});
}

template <class T>
void gate_up(Guards* guards, T* out, const T* x, i64 rows, i64 out_features, bool gated,
             float limit, float alpha, float up_offset, const char* data, i64 in_features,
             i64 format_code, i64 group_size, i64 row_bytes, uint64_t* answers, const T* probe,
             i64* wrong, const float* output_sums, i64* alarms, AlarmWords* alarm) {
    const PackedWeight weight{data, in_features, format_code, group_size, row_bytes};
    const Activation activation{gated, limit, alpha, up_offset};
    Guard& guard = guards->begin({out, rows, out_features, activation.panel_outputs()});
    gemm(x, weight, rows, 1, ceil_div(out_features, activation.panel_outputs()),
         [=, &guard](i64 row, i64, i64 panel, float* sums) {
             activation.apply(out + row * out_features, sums, panel, out_features, {alarms, alarm},
                              row);
             guard.wrote(row, panel);
         },
         AnswerTensors<T>{answers, probe, wrong, output_sums, {alarms, alarm}});
}

// In `out`, each matrix's outputs begin `out_stride` values after those of the matrix before.
template <class T>
void batched_gemm(Guards* guards, T* out, const T* x, i64 rows, i64 num_matrices, i64 out_features,
                  i64 out_stride, const char* data, i64 in_features, i64 format_code,
                  i64 group_size, i64 row_bytes, uint64_t* answers, const T* probe, i64* wrong,
                  const float* output_sums, i64* alarms, AlarmWords* alarm) {
    const PackedWeight weight{data, in_features, format_code, group_size, row_bytes};
    Guard& guard = guards->begin(
        {out, rows, out_features, PANEL, num_matrices * out_stride, num_matrices, out_stride});
    gemm(x, weight, rows, num_matrices, ceil_div(out_features, PANEL),
         [=, &guard](i64 row, i64 matrix, i64 panel, float* sums) {
             T* to = out + (row * num_matrices + matrix) * out_stride + panel * PANEL;
             const i64 count = std::min<i64>(PANEL, out_features - panel * PANEL);
             write_scaled(to, sums, count, 1, {alarms, alarm}, row);
             guard.wrote(row, panel, matrix);
         },
         AnswerTensors<T>{answers, probe, wrong, output_sums, {alarms, alarm}});
}
