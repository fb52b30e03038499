// Attention in which all heads share each cached row, as both key and value. See `Latent`.
//
// Heads run along the lanes, so no sum crosses them. A row's keys are taken in fixed chunks of its
// own list, and so its bits do not depend on the batch.
#pragma once

#include "mla_cache.h"

constexpr int HEAD_TILE = 2 * LANES;
constexpr int HEIGHT = 6;
constexpr int CHUNK = 4 * HEIGHT;

struct ByHead {
    Floats half[2];
};

// sums[r] += the sum over i of a[i] * b[i * step + r * apart].
INLINE void accumulate(ByHead* sums, const ByHead* a, i64 count, const float* b, i64 step, i64 apart) {
    Floats low[HEIGHT], high[HEIGHT];
    UNROLL for (int r = 0; r < HEIGHT; ++r) low[r] = sums[r].half[0], high[r] = sums[r].half[1];
    for (i64 i = 0; i < count; ++i, b += step)
        UNROLL for (int r = 0; r < HEIGHT; ++r) {
            const Floats factor = splat(b[r * apart]);
            low[r] = madd(a[i].half[0], factor, low[r]);
            high[r] = madd(a[i].half[1], factor, high[r]);
        }
    UNROLL for (int r = 0; r < HEIGHT; ++r) sums[r] = {low[r], high[r]};
}

// Lays out `count` heads of `dim` values along the lanes, with zeros beside them.
template <class T>
void transpose(ByHead* out, const T* heads, i64 count, i64 dim) {
    std::fill_n(out, dim, ByHead{});
    for (i64 head = 0; head < std::min<i64>(count, HEAD_TILE); ++head)
        for (i64 d = 0; d < dim; ++d)
            reinterpret_cast<float*>(out + d)[head] = to_float(heads[head * dim + d]);
}

// Up to CHUNK cached rows in float32, and zeros after them.
struct Chunk {
    i64 dim, stride;
    float* keys;

    explicit Chunk(i64 dim)
        : dim(dim), stride(dim + LANES + HEIGHT), keys(workspace<float, Chunk>(CHUNK * stride)) {}

    template <class Row>
    void read(i64 count, const Row& row) const {
        for (i64 k = 0; k < CHUNK; ++k) {
            float* to = keys + k * stride;
            if (k < count) {
                const auto* from = row(k);
                for (i64 d = 0; d < dim; ++d) to[d] = to_float(from[d]);
            }
            std::fill(to + (k < count ? dim : 0), to + stride, 0.0f);
        }
    }

    void score(ByHead* scores, const ByHead* queries, i64 count) const {
        std::fill_n(scores, CHUNK, ByHead{});
        for (i64 k = 0; k < count; k += HEIGHT)
            accumulate(scores + k, queries, dim, keys + k * stride, 1, stride);
    }
};

template <class T>
struct Paged {
    const T* pages;
    const int32_t* blocks;
    i64 dim, ratio, block_size;

    const T* operator[](i64 entry) const {
        const i64 last = (entry + 1) * ratio - 1;
        return pages + page_row(blocks[last / block_size], last, block_size, ratio) * dim;
    }
};

// Workspaces.
struct Attending;
struct Indexing;
struct Ranked;

template <class T>
void attend_latent(T* out, const T* q, const float* sinks, const int32_t* positions,
                   const int32_t* tables, const int32_t* blocks, i64 rows, i64 heads, i64 dim,
                   i64 value_dim, float scale,
                   const T* pages, i64 ratio, i64 block_size, const int32_t* chosen, i64 most,
                   const T* fresh, const T* rings, i64 window, const int32_t* owners,
                   const Walk* walks, const int32_t* sources) {
    const i64 tiles = ceil_div(heads, HEAD_TILE);
    pool().run(rows * tiles, [=](i64 task) {
        const i64 row = task / tiles, head = task % tiles * HEAD_TILE, position = positions[row];
        const i64 mine = std::min<i64>(HEAD_TILE, heads - head);
        T* to = out + (row * heads + head) * value_dim;
        if (position < 0) return (void)std::fill_n(to, mine * value_dim, T{});
        const i64 near = std::min(window, position + 1), all = pages ? (position + 1) / ratio : 0;
        const i64 far = std::min(all, most);
        const Paged<T> paged{pages, blocks + tables[row], dim, ratio, block_size};
        auto key = [&](i64 index) {
            if (index >= near)
                return paged[chosen ? chosen[row * most + index - near] : all - far + index - near];
            const Recent<T> recent(fresh, rings, walks[owners[row]], sources[owners[row]], window, dim, dim);
            return recent[position + 1 - near + index];
        };

        ByHead* queries = workspace<ByHead, Attending>(dim + value_dim + HEIGHT);
        ByHead *totals = queries + dim, scores[CHUNK], top, weight;
        transpose(queries, q + (row * heads + head) * dim, mine, dim);
        std::fill_n(totals, value_dim + HEIGHT, ByHead{});
        for (int h = 0; h < 2; ++h) {
            top.half[h] = sinks ? load_some(sinks + head + h * LANES, mine - h * LANES) : splat(-INFINITE);
            weight.half[h] = splat(sinks ? 1 : 0);
        }
        const Chunk chunk(dim);
        for (i64 first = 0; first < near + far; first += CHUNK) {
            const i64 count = std::min<i64>(CHUNK, near + far - first);
            chunk.read(count, [&](i64 k) { return key(first + k); });
            chunk.score(scores, queries, count);
            for (int h = 0; h < 2; ++h) {
                Floats best = top.half[h];
                for (i64 k = 0; k < count; ++k) {
                    const Floats score = scores[k].half[h] *= scale;
                    best = score > best ? score : best;
                }
                const Floats shrink = exponential(top.half[h] - best);
                top.half[h] = best;
                weight.half[h] *= shrink;
                for (i64 k = 0; k < count; ++k)
                    weight.half[h] += scores[k].half[h] = exponential(scores[k].half[h] - best);
                for (i64 d = 0; d < value_dim; ++d) totals[d].half[h] *= shrink;
            }
            for (i64 d = 0; d < value_dim; d += HEIGHT)
                accumulate(totals + d, scores, count, chunk.keys + d, chunk.stride, 1);
        }
        for (i64 d = 0; d < value_dim; ++d) {
            const ByHead mixed = {totals[d].half[0] / weight.half[0], totals[d].half[1] / weight.half[1]};
            for (i64 h = 0; h < mine; ++h)
                to[h * value_dim + d] = narrow<T>(mixed.half[h / LANES][h % LANES]);
        }
    });
}

// Writes, in order, the entries with the `most` best scores, the earlier among equals.
template <class T>
void choose(int32_t* chosen, const T* q, const float* weights, const T* pages,
            const int32_t* positions, const int32_t* tables, const int32_t* blocks, i64 rows,
            i64 heads, i64 dim, i64 stride, i64 ratio, i64 block_size, i64 most) {
    const i64 tiles = ceil_div(heads, HEAD_TILE);
    for (i64 row = 0; row < rows; ++row, chosen += most) {
        const i64 all = (positions[row] + 1) / ratio;
        if (all <= most) {
            std::iota(chosen, chosen + all, 0);
            continue;
        }
        const Paged<T> paged{pages, blocks + tables[row], dim, ratio, block_size};
        ByHead* queries = workspace<ByHead, Indexing>(tiles * dim);
        for (i64 head = 0; head < heads; head += HEAD_TILE)
            transpose(queries + head / HEAD_TILE * dim, q + (row * heads + head) * dim, heads - head, dim);
        i64* ranked = workspace<i64, Ranked>(all);
        pool().run(ceil_div(all, CHUNK), [&](i64 task) {
            const i64 first = task * CHUNK, count = std::min<i64>(CHUNK, all - first);
            const Chunk chunk(dim);
            chunk.read(count, [&](i64 k) { return paged[first + k]; });
            ByHead scores[CHUNK];
            Floats sums[CHUNK] = {};
            for (i64 head = 0; head < heads; head += LANES) {
                const int h = head / LANES % 2;
                if (!h) chunk.score(scores, queries + head / HEAD_TILE * dim, count);
                const Floats weight = load_some(weights + row * stride + head, heads - head);
                for (i64 k = 0; k < count; ++k)
                    sums[k] = madd(scores[k].half[h] < 0 ? Floats{} : scores[k].half[h], weight, sums[k]);
            }
            for (i64 k = 0; k < count; ++k) {
                const float score = lane_sum(sums[k]) + 0.0f;
                const int32_t bits = load<int32_t>(&score);
                ranked[first + k] = ~i64(bits ^ ((bits >> 31) & 0x7fffffff)) * (i64(1) << 32) + first + k;
            }
        });
        std::nth_element(ranked, ranked + most, ranked + all);
        for (i64 k = 0; k < most; ++k) chosen[k] = int32_t(ranked[k] & 0x7fffffff);
        std::sort(chosen, chosen + most);
    }
}
