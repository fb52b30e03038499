// The routed experts of this rank, as two grouped GEMMs. See `Kernels.experts`.
#pragma once

#include <vector>

#include "gemm.h"

// The (row, expert) choices that go to this rank's experts, sorted by expert. Each group is one
// expert's range in the other vectors.
struct SortedChoices {
    struct Group {
        i64 expert, first, count;
    };
    std::vector<Group> groups;
    std::vector<int32_t> rows, experts, places;  // A place is an index into the ids.

    SortedChoices(const int32_t* ids, i64 num_rows, i64 top_k, i64 first_expert,
                  i64 num_local_experts) {
        std::vector<i64> cursor(num_local_experts);
        for (i64 i = 0; i < num_rows * top_k; ++i)
            if (ids[i] >= first_expert && ids[i] < first_expert + num_local_experts)
                ++cursor[ids[i] - first_expert];
        i64 total = 0;
        for (i64 expert = 0; expert < num_local_experts; ++expert) {
            const i64 size = cursor[expert];
            if (size) groups.push_back({expert, total, size});
            cursor[expert] = total;
            total += size;
        }
        rows.resize(total);
        experts.resize(total);
        places.resize(total);
        for (i64 i = 0; i < num_rows * top_k; ++i) {
            if (ids[i] < first_expert || ids[i] >= first_expert + num_local_experts) continue;
            const i64 index = cursor[ids[i] - first_expert]++;
            rows[index] = i / top_k;
            experts[index] = ids[i] - first_expert;
            places[index] = i;
        }
    }

    // Returns the expert whose weights are read after those of `group`, for prefetching.
    i64 next_expert(size_t group) const { return groups[(group + 1) % groups.size()].expert; }
};

// Writes one row of activations for each choice.
template <class W, class T>
void experts_gate_up(T* activations, const T* x, const SortedChoices& choices,
                     const PackedWeight weight, const AnswerTensors<T> answers, i64 rows,
                     i64 intermediate_size, const Activation activation) {
    const auto operand =
        as_operand<Inputs, W>(x, rows, weight, answers.alarm, [](i64 row) { return row; });
    const i64 panels = ceil_div(intermediate_size, activation.panel_outputs());
    auto product = [&](i64 i) {
        return Product<Operand<W>>{operand[choices.rows[i]], choices.rows[i], choices.experts[i]};
    };
    const CheckedGemm checked(W{}, weight, answers, panels, panels, choices.rows.size(), product);
    pool().run(choices.groups.size() * panels, [&](i64 task) {
        const i64 index = task / panels, panel = task % panels;
        const auto& group = choices.groups[index];
        const i64 at = group.expert * panels + panel;
        const i64 next = panel + 1 < panels ? at + 1 : choices.next_expert(index) * panels;
        checked.multiply(group.first, group.count, panel, next, [&](i64 i, float* sums) {
            answers.add_biases(sums, at, choices.rows[i]);
            activation.apply(activations + i * intermediate_size, sums, panel, intermediate_size,
                             answers.alarm, choices.rows[i]);
        });
    });
    checked.check();
}

// Rounds a panel's results to T, weights them, and adds them to `totals` on the grid.
template <class T>
NO_INLINE void add_weighted(double* totals, const float* results, float weight, double grid,
                            const Alarm alarm, i64 row) {
    // Adding this constant and subtracting it again rounds a double to a multiple of `grid`.
    const double rounder = 0x1.8p52 * grid;
    for (int c = 0; c < PANEL; c += 2 * LANES) {
        Doubles updated[4];
        twice_in_registers<double>(alarm, row, updated, [=](auto& to) ALWAYS_INLINE {
            UNROLL for (int i = 0; i < 4; ++i) {
                const Floats term = rounded_to<T>(widen(results + c + i / 2 * LANES)) * weight;
                const Doubles on_grid = (to_doubles(term, i % 2) + rounder) - rounder;
                to[i] = load<Doubles>(totals + c + i * LANES / 2) + on_grid;
            }
        });
        UNROLL for (int i = 0; i < 4; ++i) store(totals + c + i * LANES / 2, updated[i]);
    }
}

// Applies the down projections. See `experts` for what goes to `out`.
template <class W, class T>
void experts_down(void* out, Guard& guard, const T* activations, const SortedChoices& choices,
                  const float* routing_weights, const PackedWeight weight,
                  const AnswerTensors<T> answers, i64 rows, i64 top_k, i64 hidden_size,
                  double grid) {
    const i64 panels = ceil_div(hidden_size, PANEL);
    const auto operand = as_operand<DownInputs, W>(activations, choices.rows.size(), weight,
                                                   answers.alarm,
                                                   [&](i64 i) { return choices.rows[i]; });
    auto product = [&](i64 i) {
        return Product<Operand<W>>{operand[i], choices.rows[i], choices.experts[i]};
    };
    const CheckedGemm checked(W{}, weight, answers, panels, panels, choices.rows.size(), product);
    pool().run(panels, [&](i64 panel) {
        const i64 count = std::min<i64>(PANEL, hidden_size - panel * PANEL);
        double* totals = workspace<double, Totals>(rows * PANEL);
        std::fill_n(totals, rows * PANEL, 0.0);
        for (size_t index = 0; index < choices.groups.size(); ++index) {
            const auto& group = choices.groups[index];
            const bool last = index + 1 == choices.groups.size();
            const i64 next = choices.next_expert(index) * panels + panel + last;
            checked.multiply(group.first, group.count, panel, next, [&](i64 i, float* sums) {
                const i64 row = choices.rows[i], place = choices.places[i];
                answers.add_biases(sums, group.expert * panels + panel, row);
                if (routing_weights)
                    return add_weighted<T>(totals + row * PANEL, sums, routing_weights[place], grid,
                                           answers.alarm, row);
                T* output = static_cast<T*>(out) + place * hidden_size + panel * PANEL;
                write_scaled(output, sums, count, 1.0f, answers.alarm, row);
                guard.wrote(row, panel, place % top_k);
            });
        }
        for (i64 row = 0; row < rows && routing_weights; ++row) {
            guard.copied(totals + row * PANEL, row, panel);
            copy_panel(static_cast<double*>(out) + row * hidden_size + panel * PANEL,
                       totals + row * PANEL, count);
        }
    });
    checked.check();
}

// Sets each row of `out` to the sum of this rank's weighted expert outputs. Each term is first
// rounded to a multiple of `grid`. Such sums are exact in float64, so their order does not matter.
// Without `routing_weights`, `out` instead gets each choice's own output, as T.
template <class T>
void experts(Guards* guards, void* out, const T* x, const int32_t* ids,
             const float* routing_weights, i64 rows, i64 top_k, i64 first_expert,
             i64 num_local_experts, bool gated, float limit, float alpha, float up_offset,
             double grid, const char* gate_up, i64 hidden_size, i64 up_code, i64 up_group,
             i64 up_bytes, uint64_t* up_answers, const T* up_probe, i64* up_wrong,
             const float* up_sums, i64* up_alarms, AlarmWords* up_alarm, const float* up_biases,
             const char* down, i64 intermediate_size, i64 down_code, i64 down_group, i64 down_bytes,
             uint64_t* down_answers, const T* down_probe, i64* down_wrong, const float* down_sums,
             i64* down_alarms, AlarmWords* down_alarm, const float* down_biases) {
    const SortedChoices choices(ids, rows, top_k, first_expert, num_local_experts);
    T* activations = workspace<T, Activations>(choices.rows.size() * intermediate_size);
    with_weight_type<T>(up_code, [&](auto type) {
        const PackedWeight weight{gate_up, hidden_size, up_code, up_group, up_bytes};
        experts_gate_up<decltype(type)>(
            activations, x, choices, weight,
            {up_answers, up_probe, up_wrong, up_sums, {up_alarms, up_alarm}, up_biases}, rows,
            intermediate_size, {gated, limit, alpha, up_offset});
    });
    with_weight_type<T>(down_code, [&](auto type) {
        const PackedWeight weight{down, intermediate_size, down_code, down_group, down_bytes};
        const Alarm alarm{down_alarms, down_alarm};
        const Extent sums(static_cast<double*>(out), rows, hidden_size, PANEL),
            outputs(static_cast<T*>(out), rows, hidden_size, PANEL, top_k * hidden_size, top_k,
                    hidden_size);
        experts_down<decltype(type)>(
            out, guards->begin(routing_weights ? sums : outputs, alarm), activations, choices,
            routing_weights, weight,
            {down_answers, down_probe, down_wrong, down_sums, alarm, down_biases}, rows, top_k,
            hidden_size, grid);
    });
}

// Gives the sums that `experts` would on one rank, from the outputs of all of each row's choices.
template <class T>
void weigh_outputs(Guards* guards, double* out, const T* outputs, const int32_t* ids,
                   const float* routing_weights, i64 rows, i64 top_k, i64 hidden_size,
                   double grid) {
    Guard& guard = guards->begin({out, rows, hidden_size, PANEL});
    for_rows(rows, [=, &guard](i64 row) {
        for (i64 first = 0; first < hidden_size; first += PANEL) {
            const i64 count = std::min<i64>(PANEL, hidden_size - first);
            double totals[PANEL] = {};
            float results[PANEL] = {};
            for (i64 place = row * top_k; place < (row + 1) * top_k; ++place) {
                if (ids[place] < 0) continue;
                const T* output = outputs + place * hidden_size + first;
                for (i64 c = 0; c < count; ++c) results[c] = to_float(output[c]);
                add_weighted<T>(totals, results, routing_weights[place], grid, guards->alarm, row);
            }
            guard.copied(totals, row, first / PANEL);
            copy_panel(out + row * hidden_size + first, totals, count);
        }
    });
}
