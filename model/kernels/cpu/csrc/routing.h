// Expert routing: from a router's logits to expert ids and routing weights.
#pragma once

#include "rowwise.h"

// Writes the indices of the `k` largest values, largest first. Ties go to the lowest index.
inline void top_k_indices(const float* values, i64 count, i64 k, int32_t* indices) {
    i64 found = 0;
    for (i64 i = 0; i < count; ++i) {
        if (found == k && !(values[i] > values[indices[found - 1]])) continue;
        i64 at = found < k ? found++ : found - 1;
        for (; at > 0 && values[i] > values[indices[at - 1]]; --at) indices[at] = indices[at - 1];
        indices[at] = i;
    }
}

// Sets the scores of all experts outside the top groups to -inf. A group's score is the sum of its
// two highest expert scores.
inline void mask_other_groups(float* biased_scores, i64 num_experts, i64 num_groups,
                              i64 top_k_groups) {
    const i64 group_size = num_experts / num_groups;
    float* group_scores = workspace<float, struct GroupScores>(num_groups);
    int32_t* top_groups = workspace<int32_t, struct TopGroups>(num_groups);
    for (i64 group = 0; group < num_groups; ++group) {
        int32_t top_two[2] = {};
        top_k_indices(biased_scores + group * group_size, group_size, 2, top_two);
        group_scores[group] = biased_scores[group * group_size + top_two[0]] +
                              biased_scores[group * group_size + top_two[1]];
    }
    top_k_indices(group_scores, num_groups, top_k_groups, top_groups);
    for (i64 group = 0; group < num_groups; ++group)
        if (std::find(top_groups, top_groups + top_k_groups, group) == top_groups + top_k_groups)
            std::fill_n(biased_scores + group * group_size, group_size, -INFINITE);
}

// Selects each row's experts, in the way that `Routing` describes. A masked row gets ids of -1.
inline void route(Guards* guards, int32_t* ids, float* routing_weights, const float* logits,
                  const float* bias, const int32_t* hash_table, i64* expert_load,
                  const int32_t* expert_map, const int32_t* tokens, const int32_t* positions,
                  i64 rows, i64 num_experts, i64 top_k, i64 num_groups, i64 top_k_groups,
                  bool sqrt_softplus, bool normalize, float scale, i64 map_columns) {
    auto exp = [](float x) { return exponential(splat(x))[0]; };
    auto score_of = [=](float x) {
        return sqrt_softplus ? std::sqrt(softplus(splat(x))[0]) : 1.0f / (1.0f + exp(-x));
    };
    Guard &chosen = guards->begin({ids, rows, top_k}),
          &weighted = guards->begin({routing_weights, rows, top_k});
    auto choose = [=](i64 row, int32_t* id, float* weights) {
        const float* logit = logits + row * num_experts;
        float divisor = 1;
        if (hash_table) {
            for (i64 k = 0; k < top_k; ++k) {
                // A damaged table must give a wrong expert, which the cross-check sees, and no
                // crash.
                id[k] = std::clamp<i64>(hash_table[tokens[row] * top_k + k], 0, num_experts - 1);
                weights[k] = score_of(logit[id[k]]);
            }
        } else if (bias) {
            float* score = workspace<float, struct Score>(2 * num_experts);
            float* biased_scores = score + num_experts;
            for (i64 e = 0; e < num_experts; ++e) {
                score[e] = score_of(logit[e]);
                biased_scores[e] = score[e] + bias[e];
            }
            if (top_k_groups < num_groups)
                mask_other_groups(biased_scores, num_experts, num_groups, top_k_groups);
            top_k_indices(biased_scores, num_experts, top_k, id);
            for (i64 k = 0; k < top_k; ++k) weights[k] = score[id[k]];
        } else {
            top_k_indices(logit, num_experts, top_k, id);
            for (i64 k = 0; k < top_k; ++k) weights[k] = exp(logit[id[k]] - logit[id[0]]);
            for (i64 e = 0; e < num_experts && !normalize; ++e)
                if (e != id[0]) divisor += exp(logit[e] - logit[id[0]]);
        }
        if (normalize) divisor = std::accumulate(weights, weights + top_k, 1e-20f);
        for (i64 k = 0; k < top_k; ++k) weights[k] = weights[k] / divisor * scale;
    };
    for_rows(rows, [=, &weighted](i64 row) {
        if (positions[row] < 0) {
            std::fill_n(ids + row * top_k, top_k, -1);
            std::fill_n(routing_weights + row * top_k, top_k, 0.0f);
            return;
        }
        int32_t* both = workspace<int32_t, struct Choices>(2 * top_k);
        twice(guards->alarm, row, both, 2 * top_k,
              [&](int32_t* to) { choose(row, to, reinterpret_cast<float*>(to + top_k)); });
        for (i64 k = 0; k < top_k; ++k)  // A wrong id has raised the alarm, and must not crash.
            ids[row * top_k + k] = std::clamp<i64>(both[k], 0, num_experts - 1);
        std::memcpy(routing_weights + row * top_k, both + top_k, top_k * sizeof(float));
        weighted.wrote(row);
    });
    for (i64 i = 0; i < rows * top_k; ++i) {
        if (ids[i] < 0) continue;
        if (expert_load) ++expert_load[ids[i]];
        if (!expert_map) continue;
        const uint32_t turn = tokens[i / top_k] + positions[i / top_k];
        ids[i] = expert_map[ids[i] * map_columns + turn % map_columns];
    }
    for (i64 row = 0; row < rows; ++row) chosen.wrote(row);
}
