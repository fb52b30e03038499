// Operations that look at one row at a time.
#pragma once

#include <limits>
#include <numeric>

#include "thread_pool.h"

constexpr float INFINITE = std::numeric_limits<float>::infinity();

INLINE float inverse_rms(const float* x, i64 width, float eps) {
    Floats squares = {};
    i64 i = 0;
    for (; i + LANES <= width; i += LANES) squares = madd(widen(x + i), widen(x + i), squares);
    float sum = lane_sum(squares);
    for (; i < width; ++i) sum += x[i] * x[i];
    return 1.0f / std::sqrt(sum / width + eps);
}

// stream += scale * (whichever delta is given); out = norm(stream) * weight.
template <class T>
void add_norm(T* out, float* stream, const float* delta, const double* wide_delta,
              const float* weight, i64 rows, i64 width, float scale, float eps) {
    for_rows(rows, [=](i64 row) {
        const i64 first = row * width;
        float* x = stream + first;
        if (delta)
            for (i64 i = 0; i < width; ++i) x[i] += scale * delta[first + i];
        if (wide_delta)
            for (i64 i = 0; i < width; ++i) x[i] += scale * float(wide_delta[first + i]);
        const float factor = inverse_rms(x, width, eps);
        for (i64 i = 0; i < width; ++i) out[first + i] = narrow<T>(x[i] * factor * weight[i]);
    });
}

// x *= sigmoid(gates), where a row has a gate for each value, or just one.
template <class T>
void gate(T* x, const float* gates, i64 rows, i64 width, i64 count) {
    for_rows(rows, [=](i64 row) {
        float* factors = workspace<float, struct Factors>(count);
        for (i64 i = 0; i < count; i += LANES)
            store_some(factors + i, sigmoid(load_some(gates + row * count + i, count - i)), count - i);
        if (count == 1)
            for (i64 i = row * width; i < (row + 1) * width; ++i)
                x[i] = narrow<T>(to_float(x[i]) * factors[0]);
        else
            for (i64 i = 0; i < width; ++i)
                x[row * width + i] = narrow<T>(to_float(x[row * width + i]) * factors[i]);
    });
}

// See `Kernels.gated_norm`. `gates` has `stride` values to a row.
template <class T>
void gated_norm(T* out, const float* x, const float* gates, const float* weight, i64 rows,
                i64 width, i64 stride, i64 size, bool gate_first, float eps) {
    for_rows(rows, [=](i64 row) {
        float* gated = workspace<float, struct Gated>(size);
        for (i64 first = 0; first < width; first += size) {
            const float *values = x + row * width + first, *z = gates + row * stride + first;
            for (i64 i = 0; i < size; i += LANES) {
                const Floats g = load_some(z + i, size - i);
                store_some(gated + i, load_some(values + i, size - i) * (g * sigmoid(g)), size - i);
            }
            const float factor = inverse_rms(gate_first ? gated : values, size, eps);
            for (i64 i = 0; i < size; ++i)
                out[row * width + first + i] = narrow<T>(gated[i] * factor * weight[first + i]);
        }
    });
}

// Writes the places of the `wanted` largest values, lowest place first among equals.
inline void take_largest(const float* values, i64 count, i64 wanted, int32_t* places) {
    i64 have = 0;
    for (i64 i = 0; i < count; ++i) {
        if (have == wanted && !(values[i] > values[places[have - 1]])) continue;
        i64 at = have < wanted ? have++ : have - 1;
        for (; at > 0 && values[i] > values[places[at - 1]]; --at) places[at] = places[at - 1];
        places[at] = i;
    }
}

// Sets to -inf the experts outside the `kept` groups whose two best experts score most.
inline void keep_best_groups(float* choice, i64 experts, i64 groups, i64 kept) {
    const i64 size = experts / groups;
    float* strength = workspace<float, struct Strength>(groups);
    int32_t* best = workspace<int32_t, struct Best>(groups);
    for (i64 group = 0; group < groups; ++group) {
        int32_t two[2] = {};
        take_largest(choice + group * size, size, 2, two);
        strength[group] = choice[group * size + two[0]] + choice[group * size + two[1]];
    }
    take_largest(strength, groups, kept, best);
    for (i64 group = 0; group < groups; ++group)
        if (std::find(best, best + kept, group) == best + kept)
            std::fill_n(choice + group * size, size, -INFINITE);
}

// See `Routing`.
inline void route(int32_t* ids, float* shares, const float* logits, const float* bias,
                  const int32_t* table, i64* load, const int32_t* places, const int32_t* tokens,
                  const int32_t* positions, i64 rows, i64 experts, i64 top_k, i64 groups,
                  i64 kept_groups, bool rooted, bool normalize, float scale) {
    auto exp = [](float x) { return exponential(splat(x))[0]; };
    auto score_of = [=](float x) {
        return rooted ? std::sqrt(softplus(splat(x))[0]) : 1.0f / (1.0f + exp(-x));
    };
    for_rows(rows, [=](i64 row) {
        int32_t* id = ids + row * top_k;
        float* share = shares + row * top_k;
        const float* logit = logits + row * experts;
        if (positions[row] < 0) {
            std::fill_n(id, top_k, -1);
            std::fill_n(share, top_k, 0.0f);
            return;
        }
        float divisor = 1;
        if (table) {
            std::copy_n(table + tokens[row] * top_k, top_k, id);
            for (i64 k = 0; k < top_k; ++k) share[k] = score_of(logit[id[k]]);
        } else if (bias) {
            float* score = workspace<float, struct Score>(2 * experts);
            float* choice = score + experts;
            for (i64 e = 0; e < experts; ++e) {
                score[e] = score_of(logit[e]);
                choice[e] = score[e] + bias[e];
            }
            if (kept_groups < groups) keep_best_groups(choice, experts, groups, kept_groups);
            take_largest(choice, experts, top_k, id);
            for (i64 k = 0; k < top_k; ++k) share[k] = score[id[k]];
        } else {
            take_largest(logit, experts, top_k, id);
            for (i64 k = 0; k < top_k; ++k) share[k] = exp(logit[id[k]] - logit[id[0]]);
            for (i64 e = 0; e < experts && !normalize; ++e)
                if (e != id[0]) divisor += exp(logit[e] - logit[id[0]]);
        }
        if (normalize) divisor = std::accumulate(share, share + top_k, 1e-20f);
        for (i64 k = 0; k < top_k; ++k) share[k] = share[k] / divisor * scale;
    });
    for (i64 i = 0; i < rows * top_k; ++i) {
        if (ids[i] < 0) continue;
        if (load) ++load[ids[i]];
        if (places) ids[i] = places[ids[i]];
    }
}

// Each row's best logit and its token id as one key: see `Kernels.best`.
inline void best(i64* out, const float* logits, i64 rows, i64 width, i64 first_id) {
    pool().run(rows, [=](i64 row) {
        const float* logit = logits + row * width;
        i64 top = std::numeric_limits<i64>::min();
        for (i64 i = 0; i < width; ++i) {
            const float value = logit[i] + 0.0f;
            int32_t bits = load<int32_t>(&value);
            bits = (bits & 0x7fffffff) >= 0x7f800000 ? 0x7f800000 : bits;
            const i64 order = bits ^ ((bits >> 31) & 0x7fffffff);
            top = std::max(top, order * (i64(1) << 32) + (0x7fffffff - first_id - i));
        }
        out[row] = top;
    });
}

// See `Kernels.token_of`.
inline void token_of(int32_t* out, const i64* keys, i64 ranks, i64 rows) {
    for (i64 row = 0; row < rows; ++row) {
        i64 top = keys[row];
        for (i64 rank = 1; rank < ranks; ++rank) top = std::max(top, keys[rank * rows + row]);
        out[row] = top >> 32 < 0x7f800000 ? 0x7fffffff - (top & 0x7fffffff) : -1;
    }
}

// See `Kernels.judge`. `out` is each field of `Verdicts` in turn.
inline void judge(int32_t* out, const int32_t* picks, const int32_t* tokens, const int32_t* positions,
                  const int32_t* last_known, const int32_t* first_pick, const int32_t* following,
                  const int32_t* drafts, i64 count) {
    for (i64 i = 0; i < count; ++i) {
        int32_t accepted = 0;
        while (accepted < drafts[i] &&
               picks[first_pick[i] + accepted] == tokens[last_known[i] + 1 + accepted])
            ++accepted;
        out[i] = accepted;
        out[count + i] = first_pick[i] < 0 ? following[i] : picks[first_pick[i] + accepted];
        out[2 * count + i] = positions[last_known[i]] + 1 + accepted;
    }
}

// See `Kernels.fingerprint`.
inline void fingerprint(i64* out, const uint32_t* bits, i64 rows, i64 width) {
    for_rows(rows, [=](i64 row) {
        uint64_t sum = 0;
        uint32_t largest = 0;
        for (i64 i = 0; i < width; ++i) {
            const uint32_t word = bits[row * width + i];
            sum += uint64_t(word) * (uint32_t(2 * i + 1) * 0x9e3779b1u & 0x7fffffff);
            largest = std::max(largest, word & 0x7fffffff);
        }
        out[row] = largest >= 0x7f800000 ? -1 : i64(sum & ~(uint64_t(1) << 63));
    });
}
