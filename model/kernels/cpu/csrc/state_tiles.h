// A recurrent layer's matrix h, and its products with the rows of a chunk.
//
// The columns of a head's h are independent. It is therefore stored in tiles of [key_dim,
// TILE_COLUMNS], of which the last may be narrower. A tile stays in the L1 cache for a whole chunk.
#pragma once

#include "cache_sums.h"
#include "half.h"
#include "recurrent_rows.h"
#include "thread_pool.h"

constexpr int TILE_VECTORS = 2;
constexpr int TILE_COLUMNS = TILE_VECTORS * LANES;
// The lines of a product that are summed in registers together.
constexpr int BLOCK_LINES = LANES == 16 ? 8 : 6;
constexpr int PREFETCH_LINES = 32;
constexpr int SUMMED_COLUMNS = 8;  // As in types.py.

using TileLine = Floats[TILE_VECTORS];

// Calls body(first, size) for blocks that cover [0, count), with `size` as a constant. The last two
// share their lines evenly, because a small block waits for its own sums.
template <class Body>
INLINE void for_line_blocks(i64 count, const Body& body) {
    for (i64 first = 0; first < count;) {
        const i64 left = count - first;
        const int size = left <= BLOCK_LINES ? left : std::min<i64>(BLOCK_LINES, (left + 1) / 2);
        with_constant<BLOCK_LINES>(size, [&](auto lines) ALWAYS_INLINE { body(first, lines); });
        first += size;
    }
}

// Sets out[n] to vectors[n] . tile, for `count` vectors of `key_dim` values.
inline NO_INLINE void multiply_tile(TileLine* out, const float* const* vectors, int count,
                                    const TileLine* tile, i64 key_dim) {
    for_line_blocks(count, [&](i64 first, auto lines) ALWAYS_INLINE {
        constexpr int LINES = decltype(lines)::value;
        TileLine sums[LINES] = {};
        for (i64 i = 0; i < key_dim; ++i) {
            __builtin_prefetch(tile + i + PREFETCH_LINES);
            if constexpr (sizeof(TileLine) > 64) __builtin_prefetch(tile[i + PREFETCH_LINES] + 1);
            UNROLL for (int n = 0; n < LINES; ++n) {
                const Floats x = splat(vectors[first + n][i]);
                UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
                    sums[n][v] = madd(x, tile[i][v], sums[n][v]);
            }
        }
        UNROLL for (int n = 0; n < LINES; ++n)
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v) out[first + n][v] = sums[n][v];
    });
}

// Sets `out` to decay * tile + the sum over a whole chunk of keys[j] updates[j]^T. The lines' decays
// are `decay_stride` apart, which is 0 if they share one.
inline NO_INLINE void update_tile(TileLine* out, const TileLine* tile, const float* decay,
                                  i64 decay_stride, const float* const* keys,
                                  const TileLine* updates, i64 key_dim) {
    for_line_blocks(key_dim, [&](i64 first, auto lines) ALWAYS_INLINE {
        constexpr int LINES = decltype(lines)::value;
        TileLine sums[LINES];
        UNROLL for (int n = 0; n < LINES; ++n)
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
                sums[n][v] = tile[first + n][v] * decay[(first + n) * decay_stride];
        _Pragma("GCC unroll 1") for (int j = 0; j < CHUNK; ++j) {
            const float* key = keys[j] + first;
            UNROLL for (int n = 0; n < LINES; ++n) {
                const Floats x = splat(key[n]);
                UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
                    sums[n][v] = madd(x, updates[j][v], sums[n][v]);
            }
        }
        UNROLL for (int n = 0; n < LINES; ++n)
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v) out[first + n][v] = sums[n][v];
    });
}

// Some adjacent tiles of one head's h, in float32. Until they change they are read where they are
// stored, if their type and width allow it, and otherwise from the thread's own copy.
class StateTiles {
  public:
    const i64 key_dim, columns, count;

    StateTiles(i64 key_dim, i64 columns)
        : key_dim(key_dim),
          columns(columns),
          count(ceil_div(columns, TILE_COLUMNS)),
          copy_(workspace<TileLine, StateTiles>(count * key_dim)) {}

    const TileLine* operator[](i64 tile) const { return lines_ + tile * key_dim; }

    // Returns where to write a tile's next value. `use_copy` makes those values the current ones.
    TileLine* next(i64 tile) const { return copy_ + tile * key_dim; }
    void use_copy() { lines_ = copy_; }

    template <class State>
    void read(const State* from) {
        const bool is_aligned = reinterpret_cast<uintptr_t>(from) % sizeof(Floats) == 0;
        if (std::is_same_v<State, float> && columns % TILE_COLUMNS == 0 && is_aligned) {
            lines_ = reinterpret_cast<const TileLine*>(from);
            return;
        }
        for_vectors([&](i64 line, int v, i64 at, i64 width) ALWAYS_INLINE {
            __builtin_prefetch(from + at + 2 * PREFETCH_LINES * TILE_COLUMNS);
            copy_[line][v] = width >= LANES ? widen(from + at) : load_masked(from + at, width);
        });
        use_copy();
    }

    template <class State>
    void write(State* to) const {
        for_vectors([&](i64 line, int v, i64 at, i64 width) ALWAYS_INLINE {
            store_masked(to + at, lines_[line][v], width);
        });
    }

    // Each tile has a sum of how it is stored.
    template <class State>
    void take_sums(const State* stored, uint32_t* sums) const {
        for (i64 tile = 0; tile < count; ++tile) sums[tile] = sum_of_tile(stored, tile);
    }

    template <class State>
    bool has_sums(const State* stored, const uint32_t* sums) const {
        for (i64 tile = 0; tile < count; ++tile)
            if (sums[tile] != sum_of_tile(stored, tile)) return false;
        return true;
    }

    void round_to_half() {
        for_vectors([&](i64 line, int v, i64, i64) ALWAYS_INLINE {
            copy_[line][v] = from_half(to_half(lines_[line][v]));
        });
        use_copy();
    }

  private:
    template <class State>
    uint32_t sum_of_tile(const State* stored, i64 tile) const {
        const i64 width = std::min<i64>(TILE_COLUMNS, columns - tile * TILE_COLUMNS);
        return sum_of(stored + tile * TILE_COLUMNS * key_dim, width * key_dim);
    }

    // Calls body(line, vector in the line, its offset as stored, the columns from it to the edge).
    template <class Body>
    INLINE void for_vectors(const Body& body) const {
        for (i64 tile = 0, at = 0; tile < count; ++tile) {
            const i64 width = std::min<i64>(TILE_COLUMNS, columns - tile * TILE_COLUMNS);
            for (i64 i = 0; i < key_dim; ++i, at += width)
                UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
                    body(tile * key_dim + i, v, at + v * LANES, width - v * LANES);
        }
    }

    TileLine* const copy_;
    const TileLine* lines_ = nullptr;
};
