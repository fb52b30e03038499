// Runs the panels of one call's GEMM, and checks every row of its results. See `KnownAnswers`.
#pragma once

#include "gemm_panel.h"

// Workspace tags. They are declared here so that all instances of a template share one workspace.
struct Probe;
struct RowSums;

inline NO_INLINE void add_biases(float* sums, const float* biases, i64 count, const Alarm alarm,
                                 i64 row) {
    twice(alarm, row, sums, count, [=](float* to) {
        for (i64 i = 0; i < count; ++i) to[i] = sums[i] + biases[i];
    });
}

// The tensors of Python's `KnownAnswers`. They are null for a weight that has none.
template <class T>
struct AnswerTensors {
    uint64_t* answers;
    const T* probe;
    i64* wrong;
    const float* output_sums;
    Alarm alarm;
    const float* biases = nullptr;  // Of experts: PANEL for each panel.

    INLINE void add_biases(float* sums, i64 panel, i64 row) const {
        if (biases) ::add_biases(sums, biases + panel * PANEL, PANEL, alarm, row);
    }
};

// One row of inputs times one matrix.
template <class X>
struct Product {
    const X* inputs;
    i64 row, matrix;
};

// A sum of results, and a measure of their size.
struct SumAndSquares {
    float sum, squares;
};

INLINE SumAndSquares add_up_panel(const float* results) {
    Floats sum = load<Floats>(results);
    UNROLL for (int c = LANES; c < PANEL; c += LANES) sum += load<Floats>(results + c);
    return {alternating_sum(sum), tree_sum(sum * sum)};
}

// Returns what a row's results must add up to: its product with the matrix's `output_sums`.
template <class X>
SumAndSquares expected_sum(const X* row, const float* output_sums, const PackedWeight weight) {
    constexpr bool INTEGER = std::is_same_v<X, char>;
    const i64 group = INTEGER ? InputGroup::size(weight) : 8 * LANES;
    Floats total = {}, squares = {};
    for (i64 first = 0; first < weight.in_features; first += group, row += group) {
        float scale = 1;
        if constexpr (INTEGER) scale = load<float>(std::exchange(row, row + sizeof(InputGroup)));
        const i64 count = std::min(group, weight.in_features - first);
        auto inputs = [&](i64 i) ALWAYS_INLINE {
            if constexpr (INTEGER) return to_floats(load_signed_bytes(row + i));
            else return widen(row + i);
        };
        Floats sum = {};
        i64 i = 0;
        for (; i + LANES <= count; i += LANES)
            sum = madd(inputs(i), load<Floats>(output_sums + first + i), sum);
        for (; i < count; ++i) {
            if constexpr (INTEGER) sum[0] += int8_t(row[i]) * output_sums[first + i];
            else sum[0] += to_float(row[i]) * output_sums[first + i];
        }
        sum *= scale;
        total += sum;
        squares = madd(sum, sum, squares);
    }
    // Its own terms are rounded far less often than those of a result.
    return {tree_sum(total), tree_sum(madd(total, total, squares)) / 64};
}

// `products(i)` gives the i-th of the call's `count` products. Each matrix has `panels` panels.
template <class W, class T, class Products>
class CheckedGemm {
  public:
    CheckedGemm(W, const PackedWeight weight, const AnswerTensors<T>& tensors, i64 panels,
                i64 panels_per_flag, i64 count, const Products& products)
        : weight_(weight), tensors_(tensors), panels_(panels), count_(count), products_(products) {
        if (!tensors.answers) return;
        known_ = {tensors.answers, nullptr,         tensors.wrong,
                  tensors.biases,  panels_per_flag, next_probe_turn()};
        sums_ = workspace<SumAndSquares, RowSums>((panels + 1) * count);
    }

    // Multiplies `count` products from `first` on, which have one matrix, by a panel of that, and
    // calls epilogue(i, results) for each. `next` is as for `gemm_panel`.
    template <class Epilogue>
    void multiply(i64 first, i64 count, i64 panel, i64 next, const Epilogue& epilogue) const {
        const i64 matrix = products_(first).matrix, size = weight_.in_features;
        // The tasks of different panels share this work.
        const bool expects = sums_ && matrix % panels_ == panel;
        const float* output_sums = expects ? tensors_.output_sums + matrix * size : nullptr;
        for (i64 i = 0; expects && i < size; i += 16) __builtin_prefetch(output_sums + i, 0, 2);
        const i64 at = matrix * panels_ + panel;
        gemm_panel<W>(
            count, [&](i64 i) { return products_(first + i).inputs; }, weight_, at, next,
            known_.is_probe_due(at) ? with_probe() : known_, [&](i64 i, float* results) {
                if (sums_) {
                    const auto product = products_(first + i);
                    tensors_.alarm.strike(results, matrix, product.row, panel * PANEL, PANEL);
                    sum_at(panel, first + i) = add_up_panel(results);
                    if (expects)
                        sum_at(panels_, first + i) =
                            expected_sum(product.inputs, output_sums, weight_);
                }
                epilogue(first + i, results);
            });
    }

    // Call this once every product has met every panel of its matrix.
    void check() const {
        constexpr i64 PRODUCTS_PER_TASK = 256;
        if (!sums_) return;
        pool().run(ceil_div(count_, PRODUCTS_PER_TASK), [&](i64 task) {
            const i64 first = task * PRODUCTS_PER_TASK;
            const i64 count = std::min(PRODUCTS_PER_TASK, count_ - first);
            double errors[PRODUCTS_PER_TASK], squares[PRODUCTS_PER_TASK];
            for (i64 i = 0; i < count; ++i) {
                errors[i] = -sum_at(panels_, first + i).sum;
                squares[i] = sum_at(panels_, first + i).squares;
            }
            for (i64 panel = 0; panel < panels_; ++panel)
                for (i64 i = 0; i < count; ++i) {
                    errors[i] += sum_at(panel, first + i).sum;
                    squares[i] += sum_at(panel, first + i).squares;
                }
            for (i64 i = 0; i < count; ++i)
                if (!is_rounding(errors[i] * errors[i], squares[i], weight_.in_features))
                    recompute(first + i);
        });
    }

  private:
    // After the sums of the last panel come those that are expected.
    SumAndSquares& sum_at(i64 panel, i64 i) const { return sums_[panel * count_ + i]; }

    NO_INLINE KnownAnswers<Operand<W>> with_probe() const {
        auto known = known_;
        known.probe =
            as_operand<Probe, W>(tensors_.probe, 1, weight_, {}, [](i64) { return 0; })[0];
        return known;
    }

    // A row has the same bits alone, so any others are a fault. The probe sees one that repeats.
    NO_INLINE void recompute(i64 i) const {
        const auto product = products_(i);
        const auto known = with_probe();
        tensors_.alarm.count_recomputed(1);
        for (i64 panel = 0, at = product.matrix * panels_; panel < panels_; ++panel, ++at)
            gemm_panel<W>(
                1, [&](i64) { return product.inputs; }, weight_, at, at + 1, known,
                [&](i64, float* results) {
                    if (!are_same(add_up_panel(results).sum, sum_at(panel, i).sum))
                        tensors_.alarm.raise(product.row);
                });
    }

    const PackedWeight weight_;
    const AnswerTensors<T> tensors_;
    const i64 panels_, count_;
    const Products products_;
    KnownAnswers<Operand<W>> known_;
    SumAndSquares* sums_ = nullptr;
};
