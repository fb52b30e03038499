// Penalties, sampling and log-probabilities. See `SamplingKernels`. One task is one row.
#pragma once

#include <functional>

#include "verify.h"

// These mirror model/kernels/sampling_types.py.
constexpr float MASS_SCALE = 0x1p40f, SERIES_LIMIT = 1.0f / 32;
struct Settings {
    int32_t slot, first_draft, num_drafts, mask, top_k;
    uint32_t noise_keys[2];
    float inverse_temperature, top_p, min_p;
    float repetition_penalty, presence_penalty, frequency_penalty;
};

inline void process_logits(float* out, const float* logits, const Settings* settings,
                           const int32_t* counts, const float* biases, const int32_t* tokens,
                           const uint32_t* masks, i64 rows, i64 vocab_size) {
    pool().run(rows, [=](i64 row) {
        const Settings own = settings[row];
        const float* from = logits + row * vocab_size;
        float* to = out + row * vocab_size;
        if (own.slot < 0) {
            std::copy_n(from, vocab_size, to);
        } else {
            const int32_t *count = counts + own.slot * vocab_size,
                          *drafts = tokens + own.first_draft;
            const float* bias = biases + own.slot * vocab_size;
            auto penalize = [&](i64 id, int32_t seen) {
                float x = from[id] + bias[id];
                x = x > 0 ? x / own.repetition_penalty : x * own.repetition_penalty;
                to[id] =
                    seen > 1 ? x - (own.presence_penalty + own.frequency_penalty * (seen >> 1)) : x;
            };
            for (i64 id = 0; id < vocab_size; ++id) to[id] = from[id] + bias[id];
            for (i64 id = 0; id < vocab_size; ++id)
                if (__builtin_expect(count[id], 0)) penalize(id, count[id]);
            for (const int32_t* draft = drafts; draft < drafts + own.num_drafts; ++draft)
                penalize(*draft,
                         count[*draft] + 2 * std::count(drafts, drafts + own.num_drafts, *draft));
        }
        if (own.mask < 0) return;
        const uint32_t* mask = masks + own.mask * ceil_div(vocab_size, 32);
        for (i64 first = 0; first < vocab_size; first += 32) {
            const i64 size = std::min<i64>(32, vocab_size - first);
            const uint32_t word = mask[first / 32];
            if (!word) std::fill_n(to + first, size, -INFINITE);
            else if (~word)
                for (int i = 0; i < size; ++i)
                    to[first + i] = word >> i & 1 ? to[first + i] : -INFINITE;
        }
    });
}

// Writes the `k` largest keys of a row to the start of `keys`, in no order. `keys` has room for the
// whole row.
inline void largest_keys(i64* keys, const float* logits, i64 vocab_size, i64 k) {
    i64 size = 0;
    float cut = NAN;  // Nothing compares as below it, so at first every logit is taken.
    for (i64 id = 0; id < vocab_size; ++id) {
        if (__builtin_expect(logits[id] <= cut, 1)) continue;
        keys[size++] = to_key(key_bits(logits[id]), id);
        if (size < 2 * k + 64) continue;
        std::nth_element(keys, keys + k - 1, keys + size, std::greater<>());
        size = k, cut = logits[key_token(keys[k - 1])];
    }
    std::nth_element(keys, keys + k - 1, keys + size, std::greater<>());
}

inline int32_t argmax(const float* logits, i64 vocab_size) {
    i64 top = std::numeric_limits<i64>::min();
    for (i64 id = 0; id < vocab_size; ++id) top = std::max(top, to_key(key_bits(logits[id]), id));
    return key_token(top);
}

// A weight's mass, computed as two 20-bit halves, because only AVX-512 converts floats to int64.
INLINE i64 mass_of(float weight) {
    const float scaled = weight * 0x1p20f;
    const int32_t high = int32_t(scaled), low = int32_t((scaled - high) * (MASS_SCALE / 0x1p20f));
    return (i64(high) << 20) + low;
}

// Returns each token's weight, or 0 where that is below `least` or is NaN.
inline float* token_weights(const float* logits, i64 vocab_size, float largest, float factor,
                            float least) {
    float* weights = workspace<float, struct TokenWeights>(vocab_size + LANES);
    for (i64 id = 0; id < vocab_size; id += LANES) {
        const Floats weight =
            exponential((load_masked(logits + id, vocab_size - id) - largest) * factor);
        store(weights + id, weight >= least ? weight : Floats{});
    }
    return weights;
}

inline i64 total_mass(const float* weights, i64 vocab_size) {
    i64 total = 0;
    for (i64 id = 0; id < vocab_size; ++id) total += mass_of(weights[id]);
    return total;
}

// Moves the fewest largest keys whose masses add up to `wanted` to the front, and counts them.
inline i64 nucleus(i64* keys, i64 size, const float* weights, i64 wanted) {
    i64 low = 0, high = size;
    while (high - low > 1) {
        const i64 middle = (low + high) / 2;
        std::nth_element(keys + low, keys + middle, keys + high, std::greater<>());
        i64 mass = 0;
        for (i64 i = low; i < middle; ++i) mass += mass_of(weights[key_token(keys[i])]);
        if (mass >= wanted) high = middle;
        else low = middle, wanted -= mass;
    }
    return high;
}

INLINE Words hash_words(Words words) {
    words = (words ^ words >> 16) * 0x85ebca6bu;
    words = (words ^ words >> 13) * 0xc2b2ae35u;
    return words ^ words >> 16;
}

// Returns each token's noise, -log(1 - u) for a uniform u. It avoids libm, as `softplus` does.
INLINE Floats exponential_noise(Words ids, const Settings& settings) {
    typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
    const Words bits =
        hash_words(hash_words(ids ^ settings.noise_keys[0]) + settings.noise_keys[1]);
    const Floats u = (__builtin_convertvector(bits, Floats) + 0.5f) * 0x1p-32f;
    const Floats rest = 1.0f - u > 0x1p-24f ? 1.0f - u : splat(0x1p-24f);
    // With rest = m * 2^e and m within a factor of sqrt(2) of 1, log(m) is 2 atanh(s).
    const Ints e = ((Ints)rest - 0x3f3504f3) >> 23;
    const Floats m = (Floats)((Ints)rest - e * (1 << 23));
    const Floats s = u < SERIES_LIMIT ? u / (u - 2.0f) : (m - 1.0f) / (m + 1.0f);
    Floats series = {};
    UNROLL for (int odd = 9; odd > 0; odd -= 2) series = madd(series, s * s, splat(2.0f / odd));
    return -madd(series, s, __builtin_convertvector(e, Floats) * 0.693147181f);
}

// Returns the token with the largest weight / noise among id_at(0) to id_at(count - 1), or -1.
template <class IdAt>
int32_t draw(const float* weights, i64 count, const Settings& settings, const IdAt& id_at) {
    Floats best = {};
    Words best_ids = {};
    for (i64 first = 0; first < count; first += LANES) {
        Words ids;
        Floats weight;
        for (int lane = 0; lane < LANES; ++lane) {
            ids[lane] = id_at(std::min(first + lane, count - 1));
            weight[lane] = weights[ids[lane]];
        }
        const Floats ratio = weight / exponential_noise(ids, settings);
        const auto wins = (ratio > best) | ((ratio == best) & (ids < best_ids));
        best = wins ? ratio : best, best_ids = wins ? ids : best_ids;
    }
    i64 top = 0;
    for (int lane = 0; lane < LANES; ++lane)
        top = std::max(top, to_key(key_bits(best[lane]), best_ids[lane]));
    return top >> 32 ? key_token(top) : -1;
}

inline bool has_top_k(const Settings& own, i64 vocab_size) {
    return own.top_k > 0 && own.top_k < vocab_size;
}

// Returns the weights to draw by, which are 0 for the tokens that min_p drops.
inline float* sampling_weights(const float* logits, i64 vocab_size, float largest,
                               const Settings& own) {
    return token_weights(logits, vocab_size, largest, own.inverse_temperature,
                         std::max(own.min_p, 1 / MASS_SCALE));
}

// Writes the keys that top_k and top_p keep to `keys`, and counts them. One of the two must be set.
inline i64 kept_keys(i64* keys, const float* logits, const float* weights, i64 vocab_size,
                     const Settings& own) {
    i64 size = 0, total = 0;
    if (has_top_k(own, vocab_size)) {
        largest_keys(keys, logits, vocab_size, size = own.top_k);
        for (i64 i = 0; i < size; ++i) total += mass_of(weights[key_token(keys[i])]);
    } else {
        // All the weights below `cut` together are at most half of what top_p leaves out.
        total = total_mass(weights, vocab_size);
        const float cut = (1 - own.top_p) * (total / MASS_SCALE) / (2 * vocab_size);
        for (i64 id = 0; id < vocab_size; ++id)
            if (__builtin_expect(weights[id] > cut, 0))
                keys[size++] = to_key(key_bits(logits[id]), id);
    }
    if (own.top_p == 1) return size;
    return nucleus(keys, size, weights, std::max(std::ceil(double(total) * own.top_p), 1.0));
}

inline int32_t sample_row(const float* logits, i64 vocab_size, const Settings& own) {
    const int32_t top = argmax(logits, vocab_size);
    if (own.inverse_temperature == 0) return top;
    const float* weights = sampling_weights(logits, vocab_size, logits[top], own);
    if (!has_top_k(own, vocab_size) && own.top_p == 1)
        return draw(weights, vocab_size, own, [](i64 i) { return i; });
    i64* keys = workspace<i64, struct Keys>(vocab_size);
    const i64 size = kept_keys(keys, logits, weights, vocab_size, own);
    return draw(weights, size, own, [=](i64 i) { return key_token(keys[i]); });
}

inline void temper_row(float* out, const float* logits, i64 vocab_size, const Settings& own) {
    const float largest = logits[argmax(logits, vocab_size)], factor = own.inverse_temperature;
    const bool cuts_by_rank = has_top_k(own, vocab_size) || own.top_p < 1;
    if (factor == 0 || !(cuts_by_rank || own.min_p > 0)) {
        for (i64 id = 0; id < vocab_size; ++id)
            out[id] = (logits[id] - largest) * (factor == 0 ? 1 : factor);
        return;
    }
    const float* weights = sampling_weights(logits, vocab_size, largest, own);
    i64* keys = workspace<i64, struct Keys>(vocab_size);
    const i64 size = cuts_by_rank ? kept_keys(keys, logits, weights, vocab_size, own) : vocab_size;
    std::fill_n(out, vocab_size, -INFINITE);
    for (i64 i = 0; i < size; ++i)
        if (const i64 id = cuts_by_rank ? key_token(keys[i]) : i; weights[id] > 0)
            out[id] = (logits[id] - largest) * factor;
}

inline void temper(float* out, const float* logits, const Settings* settings, i64 rows,
                   i64 vocab_size) {
    pool().run(rows, [=](i64 row) {
        temper_row(out + row * vocab_size, logits + row * vocab_size, vocab_size, settings[row]);
    });
}

inline void sample(int32_t* out, const float* logits, const Settings* settings, i64 rows,
                   i64 vocab_size) {
    pool().run(rows, [=](i64 row) {
        out[row] = sample_row(logits + row * vocab_size, vocab_size, settings[row]);
    });
}

// Each row of `out` has the values of `Score`.
inline void score_tokens(i64* out, const float* logits, const int32_t* tokens, i64 rows,
                         i64 vocab_size, i64 num_top) {
    pool().run(rows, [=](i64 row) {
        const float* logit = logits + row * vocab_size;
        const int32_t token = std::max(tokens[row], 0);
        i64 *keys = workspace<i64, struct Keys>(vocab_size), *score = out + row * (3 + num_top);
        largest_keys(keys, logit, vocab_size, num_top);
        std::partial_sort_copy(keys, keys + num_top, score + 3, score + 3 + num_top,
                               std::greater<>());
        const float largest = logit[key_token(score[3])], own = logit[token];
        score[0] = total_mass(token_weights(logit, vocab_size, largest, 1, 0), vocab_size);
        score[1] = 1 + std::count_if(logit, logit + vocab_size, [=](float x) { return x > own; });
        score[2] = to_key(key_bits(own), token);
    });
}
