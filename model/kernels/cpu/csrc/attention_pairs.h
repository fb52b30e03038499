// Attention's products in pairs of bf16, which is twice as fast on AMD's processors.
//
// Queries and weights are rounded to bf16, as on a GPU. A score is a chain over pairs of
// dimensions, and an output one over pairs of positions, of which the first is even. The checks
// stay in float32.
#pragma once

#include "attention_tile.h"

#if defined(__AVX512BF16__)

constexpr int PAIRED_VALUES = 2 * LANES;  // In a vector.

INLINE Words to_pairs(Floats first, Floats second) {
    return (Words)_mm512_cvtne2ps_pbh(second, first);
}

INLINE __mmask32 first_of_32(i64 count) { return (1ull << std::clamp<i64>(count, 0, 32)) - 1; }

// Pairs each value in one half of `a` with the same one of `b`.
INLINE Words interleave(__m512i a, __m512i b, int half) {
    Words indexes;
    UNROLL for (int i = 0; i < LANES; ++i) indexes[i] = (half * LANES + i) * 0x10001 + 0x200000;
    return (Words)_mm512_permutex2var_epi16(a, (__m512i)indexes, b);
}

// Is `add_outer_product` for pairs. factor(r) points at one, and `even` and `odd` are their sums.
template <bool CHECKS, int R, int V, class Factor>
INLINE void add_outer_pairs(Floats (&sums)[R][V], Floats (&expected)[2], const Words (&values)[V],
                            const Factor& factor, const float& even, const float& odd) {
    UNROLL for (int r = 0; r < R; ++r) {
        const Words pair = Words{} + load<uint32_t>(factor(r));
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] = dot_bf16(sums[r][v], values[v], pair);
    }
    if constexpr (!CHECKS) return;
    Floats firsts = (Floats)(values[0] << 16), seconds = (Floats)(values[0] & 0xffff0000u);
    UNROLL for (int v = 1; v < V; ++v)
        firsts += (Floats)(values[v] << 16), seconds += (Floats)(values[v] & 0xffff0000u);
    expected[0] = madd(firsts, splat(even), expected[0]);
    expected[1] = madd(seconds, splat(odd), expected[1]);
}

// Is `query_key_scores`, for two tiles of keys at a time.
template <bool CHECKS, int R>
void paired_scores(float* scores, i64 stride, const QueryTile<bf16>& tile, const Pages<bf16>& keys,
                   const Alarm alarm, TileEvidence& evidence) {
    const i64 size = keys.shape.block_size, head_dim = keys.shape.head_dim;
    struct Chunk {
        uint32_t pairs[R][LANES];
        float even[LANES], odd[LANES];
    };
    auto* const chunks = reinterpret_cast<Chunk*>(
        workspace<float, Queries>(ceil_div(head_dim, PAIRED_VALUES) * (R + 2) * LANES));
    for (i64 d = 0; d < head_dim; d += PAIRED_VALUES) {
        auto rounded = [&](int r) ALWAYS_INLINE {
            const float* from = tile.queries[r] + d;
            return to_pairs(load_masked(from, head_dim - d),
                            load_masked(from + LANES, head_dim - d - LANES));
        };
        Chunk& chunk = chunks[d / PAIRED_VALUES];
        for (int r = 0; r < R; ++r) store(chunk.pairs[r], rounded(r));
        forget_memory();  // The sums round again, so that they check that too.
        Floats even = {}, odd = {};
        for (int r = 0; CHECKS && r < R; ++r)
            even += (Floats)(rounded(r) << 16), odd += (Floats)(rounded(r) & 0xffff0000u);
        store(chunk.even, even), store(chunk.odd, odd);
    }
    Residue residue;
    for (i64 index = 0, offset = 0; index * size + offset < keys.length;) {
        const i64 first_index = index;
        const bf16 *from[2], *ahead[2];
        i64 positions[2];
        __mmask16 masks[2];
        UNROLL for (int v = 0; v < 2; ++v) {
            positions[v] = std::min(index * size + offset, keys.length);
            const i64 left = std::min(size - offset, keys.length - positions[v]);
            masks[v] = first_of_32(std::min<i64>(left, TILE_KEYS));
            from[v] = keys.at(left ? index : first_index) + offset;
            ahead[v] = keys.prefetch_target(index) + offset;
            if (left && left <= TILE_KEYS) ++index, offset = 0;
            else if (left) offset += TILE_KEYS;
        }
        Floats sums[R][2] = {}, expected[2] = {};
        for (i64 d = 0, at = 0; d < head_dim; d += PAIRED_VALUES) {
            const Chunk& chunk = chunks[d / PAIRED_VALUES];
            const i64 count = std::min<i64>(LANES, (head_dim - d) / 2);
            _Pragma("GCC unroll 1") for (i64 i = 0; i < count; ++i, at += 2 * size) {
                Words values[2];
                UNROLL for (int v = 0; v < 2; ++v) {
                    __builtin_prefetch(ahead[v] + at);
                    auto row = [&](i64 place) ALWAYS_INLINE {
                        const __m256i own = _mm256_maskz_loadu_epi16(masks[v], from[v] + place);
                        return _mm512_castsi256_si512(own);
                    };
                    values[v] = interleave(row(at), row(at + size), 0);
                }
                add_outer_pairs<CHECKS>(
                    sums, expected, values, [&](int r) ALWAYS_INLINE { return &chunk.pairs[r][i]; },
                    chunk.even[i], chunk.odd[i]);
            }
        }
        UNROLL for (int v = 0; v < 2; ++v)
            keep_results<CHECKS>(scores, stride, positions[v], sums, v, tile, 0, alarm, residue);
        residue.expect(expected[0] + expected[1]);
        for (i64 done = first_index; CHECKS && done < index; ++done)
            evidence.cache_sum += keys.add_up(done, true);
    }
    evidence.is_doubtful |= CHECKS && residue.is_doubtful(head_dim);
}

// Returns 2^x for x <= 0, within 4e-6 of itself, which is far below the step of a bf16.
INLINE Floats rough_power_of_two(Floats x) {
    const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    Floats series = splat(0.013581f);
    for (const float term : {0.051951f, 0.241445f, 0.693018f, 1.0f})
        series = madd(series, fraction, splat(term));
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-125), _CMP_NLT_UQ), series, x);
}

// Is `softmax`, but leaves the weights as bf16, from the start of `scores` on.
inline NO_INLINE float paired_softmax(float* scores, i64 first_visible, i64 num_visible, i64 length,
                                      float scale, const float* sink, const Alarm alarm, i64 row) {
    const i64 padded = ceil_div(length, PAIRED_VALUES) * PAIRED_VALUES;
    mask_scores(scores, first_visible, num_visible, padded);
    float factor;
    int turns_left = alarm ? 2 : 1;
    twice(alarm, row, &factor, 1, [&, scores, padded](float* to) {
        const float largest = largest_score(scores, padded), to_bits = scale * 1.44269504f;
        const bool is_last = !--turns_left;
        auto weights = [=](i64 i) ALWAYS_INLINE {
            return rough_power_of_two((widen(scores + i) - largest) * to_bits);
        };
        Floats even = {}, odd = {};
        for (i64 i = 0; i < padded; i += PAIRED_VALUES) {
            const Words pairs = to_pairs(weights(i), weights(i + LANES));
            if (is_last) store(scores + i / 2, pairs);
            even += (Floats)(pairs << 16), odd += (Floats)(pairs & 0xffff0000u);
        }
        *to = normalizer(tree_sum(even + odd), sink, largest * scale);
    });
    return factor;
}

// Is `weighted_sum`, for the weights of `paired_softmax`.
template <bool CHECKS, int R>
void paired_weighted_sum(const QueryTile<bf16>& tile, float* rows, i64 stride, const float* factors,
                         const Pages<bf16>& values, const Alarm alarm, TileEvidence& evidence) {
    constexpr int V = 2 * R <= TILE_QUERIES ? 4 : 2;
    const i64 size = values.shape.block_size, head_dim = values.shape.head_dim;
    auto weights = [=](int r) ALWAYS_INLINE { return reinterpret_cast<bf16*>(rows + r * stride); };
    float* const summed = rows + R * stride;
    for (i64 t = 0; CHECKS && t < values.length; t += LANES) {
        Floats sum = {};
        UNROLL for (int r = 0; r < R; ++r) sum += widen(weights(r) + t);
        store(summed + t, sum);
    }
    const i64 width = ceil_div(head_dim, V * LANES) * V * LANES;
    float* totals = workspace<float, WeightedSums>(R * width);
    Residue residue;
    for (i64 d = 0; d < head_dim; d += V * LANES) {
        Floats sums[R][V] = {}, expected[2] = {};
        __mmask32 masks[V / 2];
        UNROLL for (int i = 0; i < V / 2; ++i) masks[i] = first_of_32(head_dim - d - 32 * i);
        // Adds the tokens at t and after it. One past the last has a weight of 0.
        auto add = [&](i64 t, const bf16* first, const bf16* second) ALWAYS_INLINE {
            Words pairs[V];
            UNROLL for (int v = 0; v < V; ++v)
                pairs[v] = interleave(_mm512_maskz_loadu_epi16(masks[v / 2], first + v / 2 * 32),
                                      _mm512_maskz_loadu_epi16(masks[v / 2], second + v / 2 * 32),
                                      v % 2);
            add_outer_pairs<CHECKS>(
                sums, expected, pairs, [&](int r) ALWAYS_INLINE { return weights(r) + t; },
                summed[t], summed[t + 1]);
        };
        const bf16* unpaired = nullptr;
        for (i64 index = 0, t = 0; index * size < values.length; ++index) {
            const i64 end = std::min((index + 1) * size, values.length);
            const bf16* at = values.at(index) + d;
            const i64 ahead = values.prefetch_target(index) + d - at;
            if (unpaired) add(t, unpaired, at), t += 2, at += head_dim;
            _Pragma("GCC unroll 1") for (; t + 1 < end; t += 2, at += 2 * head_dim) {
                UNROLL for (int v = 0; v < V; ++v)
                    __builtin_prefetch(at + ahead + v % 2 * head_dim + v / 2 * 32);
                add(t, at, at + head_dim);
            }
            unpaired = t < end ? at : nullptr;
            if (CHECKS && d + V * LANES >= head_dim)
                evidence.cache_sum += values.add_up(index, false);
        }
        if (unpaired) add(values.length - 1, unpaired, unpaired);
        UNROLL for (int v = 0; v < V; ++v)
            keep_results<CHECKS>(totals, width, d + v * LANES, sums, v, tile, 1, alarm, residue);
        residue.expect(expected[0] + expected[1]);
    }
    write_outputs<CHECKS>(tile, totals, width, factors, values, alarm, residue, evidence);
}

#endif
