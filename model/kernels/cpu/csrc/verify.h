// Greedy verification: the argmax over a sharded LM head, and the acceptance of drafts.
#pragma once

#include "rowwise.h"

// Packs a value and a token id into one key. The high 32 bits sort as the value does, and the low
// 32 bits are larger for a lower id.
INLINE i64 to_key(int32_t bits, i64 id) {
    const i64 sortable = bits ^ ((bits >> 31) & 0x7fffffff);
    return sortable * (i64(1) << 32) + (0x7fffffff - id);
}

// Returns a value's bits for `to_key`. Adding zero turns -0 into +0, so that the two tie.
INLINE int32_t key_bits(float value) {
    value += 0.0f;
    return load<int32_t>(&value);
}

INLINE int32_t key_token(i64 key) { return 0x7fffffff - (key & 0x7fffffff); }

// Finds each row's largest key. See `Kernels.local_argmax`.
inline void local_argmax(i64* out, const float* logits, i64 rows, i64 num_logits, i64 first_id) {
    pool().run(rows, [=](i64 row) {
        const float* logit = logits + row * num_logits;
        i64 max_key = std::numeric_limits<i64>::min();
        for (i64 i = 0; i < num_logits; ++i) {
            int32_t bits = key_bits(logit[i]);
            bits = (bits & 0x7fffffff) >= 0x7f800000 ? 0x7f800000 : bits;
            max_key = std::max(max_key, to_key(bits, first_id + i));
        }
        out[row] = max_key;
    });
}

// Finds each row's token in `keys` [num_ranks, rows]. See `Kernels.global_argmax`.
inline void global_argmax(int32_t* out, const i64* keys, i64 num_ranks, i64 rows, i64 vocab_size) {
    for (i64 row = 0; row < rows; ++row) {
        i64 max_key = keys[row];
        for (i64 rank = 1; rank < num_ranks; ++rank)
            max_key = std::max(max_key, keys[rank * rows + row]);
        const int32_t token = key_token(max_key);
        out[row] = max_key >> 32 < 0x7f800000 && token < vocab_size ? token : -1;
    }
}

// Counts each sequence's accepted drafts. `out` is [3, num_sequences], with one row for each field
// of `Verdicts`.
inline void accept_drafts(int32_t* out, const int32_t* sampled_tokens, const int32_t* tokens,
                          const int32_t* positions, const int32_t* last_known_row,
                          const int32_t* first_logits_index, const int32_t* next_prompt_token,
                          const int32_t* num_drafts, i64 num_sequences) {
    for (i64 i = 0; i < num_sequences; ++i) {
        int32_t accepted = 0;
        while (accepted < num_drafts[i] && sampled_tokens[first_logits_index[i] + accepted] ==
                                               tokens[last_known_row[i] + 1 + accepted])
            ++accepted;
        out[i] = accepted;
        out[num_sequences + i] = first_logits_index[i] < 0
                                     ? next_prompt_token[i]
                                     : sampled_tokens[first_logits_index[i] + accepted];
        out[2 * num_sequences + i] = positions[last_known_row[i]] + 1 + accepted;
    }
}
