// The paged KV cache of grouped-query attention.
//
// Layout. A page is one KV head's part of one block. Keys are stored [head_dim, block_size] and
// values [block_size, head_dim], so neither QK^T nor PV needs a sum across vector lanes. Loads may
// run past the end of a short block or head, into lanes that are discarded. The cache ends with
// slack for that.
#pragma once

#include "cache_sums.h"
#include "e4m3.h"
#include "rowwise.h"

constexpr float MAX_CACHED_VALUE = 3.3e38f;  // As in reference/ops.py.
constexpr uint32_t VALUES_FACTOR = 0x85ebca6b;  // Of their part in a token's sum.

struct AttentionShape {
    i64 num_heads, num_kv_heads, head_dim, block_size;

    i64 qkv_size() const { return (num_heads + 2 * num_kv_heads) * head_dim; }
    i64 first_sum(i64 block, i64 head) const { return (block * num_kv_heads + head) * block_size; }
    i64 page(i64 block, i64 head) const { return first_sum(block, head) * head_dim; }
};

// Applies the optional RMS norm to one head, and then RoPE to its first 2 * `half` values.
inline void norm_and_rope(float* __restrict x, const float* __restrict norm,
                          const float* __restrict cos_sin, i64 head_dim, i64 half, float eps) {
    if (norm) {
        const float factor = inverse_rms(x, head_dim, eps);
        for (i64 i = 0; i < head_dim; ++i) x[i] = x[i] * factor * norm[i];
    }
    for (i64 i = 0; i < half; ++i) {
        const float a = x[i], b = x[half + i], cos = cos_sin[i], sin = cos_sin[half + i];
        x[i] = a * cos - b * sin;
        x[half + i] = b * cos + a * sin;
    }
}

// Writes one head's key and then its value, as the cache holds them.
template <class C>
void to_cached(C* __restrict out, const float* key, const float* value, i64 head_dim,
               float key_scale, float value_scale) {
    float* scaled = workspace<float, struct Scaled>(2 * head_dim);
    for (i64 d = 0; d < head_dim; d += LANES) {
        const i64 left = head_dim - d;
        const Floats k = load_masked(key + d, left), v = load_masked(value + d, left);
        const auto is_finite = (v < MAX_CACHED_VALUE) & (v > -MAX_CACHED_VALUE);
        store_masked(scaled + d, is_finite ? k / key_scale : splat(NAN), left);
        store_masked(scaled + head_dim + d, is_finite ? v / value_scale : Floats{}, left);
    }
    for (i64 d = 0; d < 2 * head_dim; ++d) out[d] = narrow<C>(scaled[d]);
}

// Normalises and rotates queries and keys in place, and writes keys and values to their cache
// slots. See `Kernels.store_kv`.
template <class T>
void store_kv(Guards* guards, float* qkv, void* keys, void* values, uint32_t* sums, bool is_fp8,
              float key_scale, float value_scale, const float* rotary, const float* q_norm,
              const float* k_norm, const int32_t* positions, const int32_t* slot_mapping, i64 rows,
              i64 num_heads, i64 num_kv_heads, i64 head_dim, i64 block_size, i64 rotary_dim,
              float eps) {
    const AttentionShape shape{num_heads, num_kv_heads, head_dim, block_size};
    Guard& guard = guards->begin({qkv, rows, shape.qkv_size()});
    for_rows(rows, [=, &guard](i64 row) {
        if (positions[row] < 0) return;
        float* x = qkv + row * shape.qkv_size();
        const float* cos_sin = rotary + positions[row] * rotary_dim;
        const i64 rotated = (num_heads + num_kv_heads) * head_dim;
        twice(guards->alarm, row, x, rotated, [&](float* to) {
            if (to != x) std::copy_n(x, rotated, to);
            for (i64 head = 0; head < num_heads + num_kv_heads; ++head)
                norm_and_rope(to + head * head_dim, head < num_heads ? q_norm : k_norm, cos_sin,
                              head_dim, rotary_dim / 2, eps);
        });
        guard.wrote(row);
        const i64 block = slot_mapping[row] / block_size, offset = slot_mapping[row] % block_size;
        for (i64 head = 0; head < num_kv_heads; ++head) {
            const float* key = x + (num_heads + head) * head_dim;
            const float* value = key + num_kv_heads * head_dim;
            const i64 page = shape.page(block, head);
            with_cache_type<T>(is_fp8, [&](auto type) {
                using C = decltype(type);
                C *own_key = workspace<C, struct Converted>(2 * head_dim),
                  *own_value = own_key + head_dim;
                twice(guards->alarm, row, own_key, 2 * head_dim, [&](C* to) {
                    to_cached(to, key, value, head_dim, key_scale, value_scale);
                });
                for (i64 d = 0; d < head_dim; ++d)
                    static_cast<C*>(keys)[page + d * block_size + offset] = own_key[d];
                const i64 first = offset * head_dim;
                std::copy_n(own_value, head_dim, static_cast<C*>(values) + page + first);
                if (!sums) return;
                uint32_t sum = VALUES_FACTOR * sum_of(own_value, head_dim, first);
                for (i64 d = 0; d < head_dim; ++d)
                    sum += term_of(own_key[d], d * block_size + offset);
                sums[shape.first_sum(block, head) + offset] = sum + salt(positions[row]);
            });
        }
    });
}

// One sequence's pages of keys or of values, for one KV head.
template <class T>
struct Pages {
    const T* cache;
    const int32_t* block_table;
    AttentionShape shape;
    i64 head, length;
    i64 first_checked;  // The tokens from this one on are compared with their sums.

    const T* at(i64 index) const { return cache + shape.page(block_table[index], head); }
    const T* prefetch_target(i64 index, i64 distance = 2) const {
        return at(std::min(index + distance, (length - 1) / shape.block_size));
    }

    // Returns the offsets of the tokens to check in a page, as a range that may be empty.
    std::pair<i64, i64> checked(i64 index) const {
        const i64 size = shape.block_size, first = index * size;
        return {std::max<i64>(first_checked - first, 0), std::min(length - first, size)};
    }

    // Adds up those tokens' keys, or their values.
    INLINE uint32_t add_up(i64 index, bool are_keys) const {
        const auto [begin, end] = checked(index);
        if (begin >= end) return 0;
        const i64 size = shape.block_size, dim = shape.head_dim;
        const T* page = at(index);
        uint32_t sum = 0;
        if (end - begin == size) sum = sum_of(page, size * dim);
        else if (!are_keys) sum = sum_of(page + begin * dim, (end - begin) * dim, begin * dim);
        else sum = sum_of_columns(page, dim, size, begin, end);
        return are_keys ? sum : VALUES_FACTOR * sum;
    }

    // Returns what all of that must come to. The first page begins at `first_position`.
    uint32_t expected_sum(const uint32_t* sums, i64 first_position) const {
        const i64 size = shape.block_size;
        uint32_t sum = 0;
        for (i64 index = first_checked / size; index * size < length; ++index) {
            const uint32_t* own = sums + shape.first_sum(block_table[index], head);
            const auto [begin, end] = checked(index);
            const i64 position = first_position + index * size;
            for (i64 i = begin; i < end; ++i) sum += own[i] - salt(position + i);
        }
        return sum;
    }
};
