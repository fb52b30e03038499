// What latent attention does before it attends: norm and RoPE, and the compression of recent rows
// into cache entries. See `MLAKernels` for each operation.
#pragma once

#include "cache_sums.h"
#include "e4m3.h"
#include "recurrent_metadata.h"
#include "rowwise.h"

// Mirrors Python's `Norm`. Without a weight it does nothing.
struct Norm {
    const float *weight, *bias;
    float eps;

    void apply(float* x, i64 dim) const {
        if (!weight) return;
        if (bias) {
            const float mean = std::accumulate(x, x + dim, 0.0f) / dim;
            for (i64 i = 0; i < dim; ++i) x[i] -= mean;
        }
        const float factor = inverse_rms(x, dim, eps);
        for (i64 i = 0; i < dim; ++i) x[i] = x[i] * factor * weight[i];
        if (bias)
            for (i64 i = 0; i < dim; ++i) x[i] += bias[i];
    }
};

struct RoPE {
    const float* frequencies;
    i64 half;
    float magnitude;
    bool interleaved;

    // Returns a position's cosines, followed by its sines. The angles are rounded to float32, as
    // they were in training.
    const float* at(i64 position, const Alarm alarm, i64 row) const {
        float* cos_sin = workspace<float, RoPE>(2 * half);
        twice(alarm, row, cos_sin, 2 * half, [&](float* to) {
            for (i64 i = 0; i < half; ++i) {
                const double angle = float(position) * frequencies[i];
                to[i] = float(std::cos(angle)) * magnitude;
                to[half + i] = float(std::sin(angle)) * magnitude;
            }
        });
        return cos_sin;
    }

    // Normalises `x`, rotates its last 2 * `half` values, and writes it to `out`.
    template <class T>
    void norm_and_rotate(T* out, float* x, i64 dim, const Norm norm, const float* cos_sin) const {
        norm.apply(x, dim);
        float* rotated = x + dim - 2 * half;
        for (i64 i = 0; i < half; ++i) {
            float &first = rotated[interleaved ? 2 * i : i],
                  &second = rotated[interleaved ? 2 * i + 1 : half + i];
            const float a = first, b = second;
            first = a * cos_sin[i] - b * cos_sin[half + i];
            second = b * cos_sin[i] + a * cos_sin[half + i];
        }
        for (i64 i = 0; i < dim; ++i) out[i] = narrow<T>(x[i]);
    }
};

// Normalises and rotates every head of every row. `x` is float32 or has the type of `out`.
template <class T>
void norm_and_rope(Guards* guards, T* out, const void* x, bool x_is_fp32, const float* weight,
                   const float* bias, float eps, const int32_t* positions, i64 sign, i64 rows,
                   i64 heads, i64 dim, i64 out_row_stride, i64 out_head_stride, i64 x_row_stride,
                   i64 x_head_stride, const float* frequencies, i64 half, float magnitude,
                   bool interleaved) {
    const RoPE rope{frequencies, half, magnitude, interleaved};
    Guard& guard = guards->begin({out, rows, dim, 0, out_row_stride, heads, out_head_stride});
    for_rows(rows, [=, &guard](i64 row) {
        const float* cos_sin = rope.at(sign * positions[row], guards->alarm, row);
        float* values = workspace<float, struct HeadValues>(dim);
        for (i64 head = 0; head < heads; ++head) {
            const i64 at = row * x_row_stride + head * x_head_stride;
            T* own = out + row * out_row_stride + head * out_head_stride;
            twice(guards->alarm, row, own, dim, [&](T* to) {
                if (x_is_fp32) std::copy_n(static_cast<const float*>(x) + at, dim, values);
                else
                    for (i64 i = 0; i < dim; ++i)
                        values[i] = to_float(static_cast<const T*>(x)[at + i]);
                rope.norm_and_rotate(to, values, dim, {weight, bias, eps}, cos_sin);
            });
            guard.wrote(row, 0, head);
        }
    });
}

// Looks up a sequence's rows by position: in this step's rows, or for earlier ones in its ring.
template <class T>
struct RecentRows {
    // `step_rows` points at the sequence's first row of this step, whose position is `start`.
    const T *step_rows, *ring;
    i64 start, ring_size, row_size, stride;

    RecentRows(const T* x, const T* rings, const SequenceInfo& info, i64 source, i64 ring_size,
               i64 row_size, i64 stride)
        : step_rows(x + info.first_row * stride),
          ring(rings + source * ring_size * row_size),
          start(info.first_position),
          ring_size(ring_size),
          row_size(row_size),
          stride(stride) {}

    const T* operator[](i64 position) const {
        return position >= start ? step_rows + (position - start) * stride
                                 : ring + (position + ring_size) % ring_size * row_size;
    }
};

// Returns the cache index of the entry for the group of tokens that ends at `position`. The entry
// is in the block that holds that position.
INLINE i64 entry_index(i64 block, i64 position, i64 block_size, i64 ratio) {
    return block * ceil_div(block_size, ratio) + position % block_size / ratio;
}

// Writes each row's entry to a cache that has one for each token.
template <class T>
void store_entries(Guards* guards, void* entries, uint32_t* sums, bool is_fp8, const T* x,
                   const int32_t* positions, const int32_t* slot_mapping, i64 rows, i64 dim,
                   i64 stride) {
    for_rows(rows, [=](i64 row) {
        if (positions[row] < 0) return;
        with_cache_type<T>(is_fp8, [&](auto type) {
            using C = decltype(type);
            C* entry = static_cast<C*>(entries) + slot_mapping[row] * dim;
            twice(guards->alarm, row, entry, dim, [&](C* to) {
                for (i64 d = 0; d < dim; ++d) to[d] = narrow<C>(to_float(x[row * stride + d]));
            });
            if (sums) sums[slot_mapping[row]] = sum_of(entry, dim) + salt(positions[row]);
        });
    });
}

// Writes a cache entry for each row that ends a group of `ratio` tokens. The entry pools the last
// `ring_size` rows: one group, or two if groups overlap. See `Compressor`.
template <class T>
void compress(Guards* guards, void* entries, uint32_t* sums, bool is_fp8, const float* x,
              const float* rings, const float* bias, const float* norm_weight,
              const float* norm_bias, float eps, const int32_t* positions,
              const int32_t* slot_mapping, const int32_t* sequence_ids,
              const SequenceInfo* sequences, const int32_t* initial_states, i64 rows, i64 stride,
              i64 dim, i64 ratio, i64 ring_size, i64 block_size, const float* frequencies, i64 half,
              float magnitude, bool interleaved) {
    const RoPE rope{frequencies, half, magnitude, interleaved};
    const i64 values_size = ring_size / ratio * dim;
    for_rows(rows, [=](i64 row) {
        const i64 position = positions[row], sequence = sequence_ids[row];
        if (position < 0 || (position + 1) % ratio) return;
        const RecentRows<float> recent(x, rings, sequences[sequence], initial_states[sequence],
                                       ring_size, 2 * values_size, stride);
        float* pooled = workspace<float, struct Pooled>(dim);
        auto pool_columns = [&](i64 d) {
            auto value = [&](i64 j) {
                return recent[position + 1 - ring_size + j] + j / ratio * dim + d;
            };
            auto score = [&](i64 j) {
                return load_masked(value(j) + values_size, dim - d) +
                       load_masked(bias + j % ratio * values_size + j / ratio * dim + d, dim - d);
            };
            Floats max_score = splat(-INFINITE), denominator = {}, total = {};
            for (i64 j = 0; j < ring_size; ++j)
                max_score = score(j) > max_score ? score(j) : max_score;
            for (i64 j = 0; j < ring_size; ++j) {
                const Floats probability = exponential(score(j) - max_score);
                denominator += probability;
                total = madd(probability, load_masked(value(j), dim - d), total);
            }
            store_masked(pooled + d, total / denominator, dim - d);
        };
        const float* cos_sin = rope.at(position + 1 - ratio, guards->alarm, row);
        const i64 entry = entry_index(slot_mapping[row] / block_size, position, block_size, ratio);
        with_cache_type<T>(is_fp8, [&](auto type) {
            auto* own = static_cast<decltype(type)*>(entries) + entry * dim;
            twice(guards->alarm, row, own, dim, [&](auto* to) {
                for (i64 d = 0; d < dim; d += LANES) pool_columns(d);
                rope.norm_and_rotate(to, pooled, dim, {norm_weight, norm_bias, eps}, cos_sin);
            });
            if (sums) sums[entry] = sum_of(own, dim) + salt(position / ratio);
        });
    });
}
