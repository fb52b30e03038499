// What latent attention does to single rows, and keeps of a sequence's last ones. See `Latent`.
#pragma once

#include "rowwise.h"
#include "recurrent_metadata.h"

struct Rotation {
    const float* frequencies;
    i64 half;
    float magnitude;
    bool paired;

    // Cosines, then sines. The angles round to float32, as they did in training.
    const float* at(i64 position) const {
        float* factors = workspace<float, Rotation>(2 * half);
        for (i64 i = 0; i < half; ++i) {
            const double angle = float(position) * frequencies[i];
            factors[i] = float(std::cos(angle)) * magnitude;
            factors[half + i] = float(std::sin(angle)) * magnitude;
        }
        return factors;
    }

    // Normalises `x` if there is a weight, rotates its last values, and narrows it into `out`.
    template <class T>
    void finish(T* out, float* x, i64 dim, const float* weight, float eps, const float* factors) const {
        if (weight) {
            const float factor = inverse_rms(x, dim, eps);
            for (i64 i = 0; i < dim; ++i) x[i] = x[i] * factor * weight[i];
        }
        float* turned = x + dim - 2 * half;
        for (i64 i = 0; i < half; ++i) {
            float &first = turned[paired ? 2 * i : i], &second = turned[paired ? 2 * i + 1 : half + i];
            const float a = first, b = second;
            first = a * factors[i] - b * factors[half + i];
            second = b * factors[i] + a * factors[half + i];
        }
        for (i64 i = 0; i < dim; ++i) out[i] = narrow<T>(x[i]);
    }
};

// `x` is float32 if `wide`, and otherwise has the type of `out`.
template <class T>
void turn(T* out, const void* x, bool wide, const float* weight, float eps,
          const int32_t* positions, i64 sign, i64 rows, i64 heads, i64 dim, i64 out_row,
          i64 out_head, i64 x_row, i64 x_head, const float* frequencies, i64 half, float magnitude,
          bool paired) {
    const Rotation rotation{frequencies, half, magnitude, paired};
    for_rows(rows, [=](i64 row) {
        const float* factors = rotation.at(sign * positions[row]);
        float* values = workspace<float, struct Turned>(dim);
        for (i64 head = 0; head < heads; ++head) {
            const i64 at = row * x_row + head * x_head;
            if (wide) std::copy_n(static_cast<const float*>(x) + at, dim, values);
            else for (i64 i = 0; i < dim; ++i) values[i] = to_float(static_cast<const T*>(x)[at + i]);
            rotation.finish(out + row * out_row + head * out_head, values, dim, weight, eps, factors);
        }
    });
}

// A ring holds position p at p mod `size`. Sizes and strides are in bytes.
inline void keep(char* rings, const char* x, i64 size, i64 width, i64 stride, const Walk* walks,
                 const int32_t* sources, const int32_t* counts, const Stop* stops, i64 sequences) {
    pool().run(sequences, [=](i64 sequence) {
        const Walk& walk = walks[sequence];
        i64 first = walk.first_row, source = sources[sequence];
        for (i64 index = 0; index < counts[sequence]; ++index) {
            const Stop& stop = stops[walk.first_stop + index];
            if (stop.state < 0) continue;
            char* ring = rings + stop.state * size * width;
            if (stop.state != source) std::memcpy(ring, rings + source * size * width, size * width);
            for (i64 row = std::max(first, stop.end - size); row < stop.end; ++row) {
                const i64 position = walk.position + row - walk.first_row;
                std::memcpy(ring + position % size * width, x + row * stride, width);
            }
            first = stop.end;
            source = stop.state;
        }
    });
}

// A sequence's rows by position: this step's, and before them those in its ring.
template <class T>
struct Recent {
    const T *fresh, *ring;  // The first is at the walk's first row.
    i64 start, size, width, stride;

    Recent(const T* x, const T* rings, const Walk& walk, i64 source, i64 size, i64 width, i64 stride)
        : fresh(x + walk.first_row * stride), ring(rings + source * size * width),
          start(walk.position), size(size), width(width), stride(stride) {}

    const T* operator[](i64 position) const {
        return position >= start ? fresh + (position - start) * stride
                                 : ring + (position + size) % size * width;
    }
};

// The cached row of the group that ends at `position`, within the block that holds that position.
INLINE i64 page_row(i64 block, i64 position, i64 block_size, i64 ratio) {
    return block * ceil_div(block_size, ratio) + position % block_size / ratio;
}

template <class T>
void compress(T* pages, const float* x, const float* rings, const float* bias, const float* weight,
              float eps, const int32_t* positions, const int32_t* slots, const int32_t* owners,
              const Walk* walks, const int32_t* sources, i64 rows, i64 stride, i64 dim, i64 ratio,
              i64 span, i64 block_size, const float* frequencies, i64 half, float magnitude,
              bool paired) {
    const Rotation rotation{frequencies, half, magnitude, paired};
    const i64 width = span / ratio * dim;
    for_rows(rows, [=](i64 row) {
        const i64 position = positions[row], owner = owners[row];
        if (position < 0 || (position + 1) % ratio) return;
        const Recent<float> recent(x, rings, walks[owner], sources[owner], span, 2 * width, stride);
        float* pooled = workspace<float, struct Pooled>(dim);
        for (i64 d = 0; d < dim; d += LANES) {
            auto value = [&](i64 j) { return recent[position + 1 - span + j] + j / ratio * dim + d; };
            auto score = [&](i64 j) {
                return load_some(value(j) + width, dim - d) +
                       load_some(bias + j % ratio * width + j / ratio * dim + d, dim - d);
            };
            Floats top = splat(-INFINITE), weights = {}, total = {};
            for (i64 j = 0; j < span; ++j) top = score(j) > top ? score(j) : top;
            for (i64 j = 0; j < span; ++j) {
                const Floats share = exponential(score(j) - top);
                weights += share;
                total = madd(share, load_some(value(j), dim - d), total);
            }
            store_some(pooled + d, total / weights, dim - d);
        }
        T* out = pages + page_row(slots[row] / block_size, position, block_size, ratio) * dim;
        rotation.finish(out, pooled, dim, weight, eps, rotation.at(position + 1 - ratio));
    });
}
