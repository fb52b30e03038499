// The chunked scan of recurrent layers (Mamba-2 and the gated delta rule). See
// `Kernels.recurrent_scan` for its formulas.
//
// Each sum has one order, and takes in only the row's own inputs and earlier ones. So a row has the
// same bits whichever rows of its chunk are computed with it. The scan replaces each row's values
// with its updates, and the open chunk keeps those.
#pragma once

#include "channel_decays.h"
#include "guards.h"
#include "ring.h"
#include "state_tiles.h"

constexpr int TASKS_PER_THREAD = 4;

// What one head's rows of a chunk take from h, and from each row j up to themselves.
struct ChunkWeights {
    float of_state[CHUNK];          // The decay from the chunk's start through row t.
    float in_output[CHUNK][CHUNK];  // decay(j -> t) * (q_t . k_j)
    float in_update[CHUNK][CHUNK];  // -decay(j -> t) * (k_t . k_j), for the delta rule
    float to_end[CHUNK];            // decay(j -> the last row)

    void compute(const ChunkRows& chunk, i64 decay_at, const KeyProducts* products,
                 const RecurrentShape& shape, bool delta_rule) {
        *this = {};
        constexpr int VECTORS = CHUNK / LANES;
        Floats lanes, decays[VECTORS] = {};
        UNROLL for (int lane = 0; lane < LANES; ++lane) lanes[lane] = lane;
        float total = 1;
        for (int t = 0; t < chunk.end; ++t) {
            const float decay = shape.decays_by_channel() ? 1 : chunk.rows[t][decay_at];
            total *= decay;
            of_state[t] = total = total < MIN_DECAY ? 0 : total;
            UNROLL for (int v = 0; v < VECTORS; ++v) {
                decays[v] = lanes == float(t - v * LANES) ? splat(1) : flushed(decays[v] * decay);
                if (t < chunk.begin) continue;
                const KeyProducts& row = products[(chunk.origin + t) * shape.key_heads];
                store(in_output[t] + v * LANES, decays[v] * widen(row.query + v * LANES));
                if (delta_rule)
                    store(in_update[t] + v * LANES, -decays[v] * widen(row.key + v * LANES));
            }
        }
        UNROLL for (int v = 0; v < VECTORS; ++v) store(to_end + v * LANES, decays[v]);
    }
};

// What a chunk's row gives in one tile of columns.
struct RowResult {
    TileLine output, update;
};

// One task's part of the scan: the columns of one head from `column` on, as many as its tiles have.
class HeadScan {
  public:
    HeadScan(const RecurrentShape& shape, i64 head, i64 column, float skip, float* out,
             const KeyProducts* products, const Alarm alarm, i64 alarm_row)
        : shape_(shape),
          key_head_(head / (shape.heads / shape.key_heads)),
          value_at_(shape.keys_size() + head * shape.value_dim + column),
          decay_at_(shape.decay_at(head)),
          rate_at_(shape.decay_at(shape.heads) + head),
          skip_(skip),
          out_(out + head * shape.value_dim + column),
          products_(products + key_head_),
          alarm_(alarm),
          alarm_row_(alarm_row) {}

    // Computes the rows' outputs and updates. If they end their chunk, it adds the chunk to h.
    template <bool DELTA_RULE>
    void advance(StateTiles& h, const ChunkRows& chunk) const {
        for (int j = 0; j < chunk.begin; ++j) prefetch_floats(chunk.rows[j] + value_at_, h.columns);
        ChunkWeights weights;
        twice(alarm_, alarm_row_, &weights, 1, [&](ChunkWeights* to) {
            to->compute(chunk, decay_at_, products_, shape_, DELTA_RULE);
        });
        // h is multiplied by the new rows' queries, and for the delta rule by their keys too.
        const int count = chunk.end - chunk.begin;
        const float *keys[CHUNK], *vectors[2 * CHUNK];
        for (int t = 0; t < chunk.end; ++t) keys[t] = chunk.rows[t] + key_head_ * h.key_dim;
        for (int n = 0; n < count; ++n) {
            vectors[n] = keys[chunk.begin + n] - shape_.keys_size();
            vectors[count + n] = keys[chunk.begin + n];
        }
        const bool by_channel = shape_.decays_by_channel();
        const float* decay =
            by_channel ? use_decayed(vectors, keys, chunk) : weights.of_state + CHUNK - 1;
        for (i64 tile = 0; tile < h.count; ++tile) {
            const i64 offset = tile * TILE_COLUMNS;
            TileLine recalled[2 * CHUNK], updates[CHUNK];
            RowResult results[CHUNK];
            twice(alarm_, alarm_row_, results, count, [&](RowResult* to) {
                multiply_tile(recalled, vectors, DELTA_RULE ? 2 * count : count, h[tile],
                              h.key_dim);
                finish_rows<DELTA_RULE>(to, updates, recalled, weights, chunk, h, offset);
            });
            store_rows(results, chunk, h, offset);
            if (chunk.end < CHUNK) continue;
            twice(alarm_, alarm_row_, h.next(tile), h.key_dim, [&](TileLine* to) {
                TileLine decayed[CHUNK];
                for (int j = 0; j < CHUNK; ++j)
                    UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
                        decayed[j][v] = updates[j][v] * weights.to_end[j];
                update_tile(to, h[tile], decay, by_channel, keys, decayed, h.key_dim);
            });
        }
        if (chunk.end == CHUNK) h.use_copy();
    }

  private:
    // Points `vectors`, and at a chunk's end `keys`, at copies that have each channel's decay.
    // Returns the whole chunk's decays.
    const float* use_decayed(const float** vectors, const float** keys,
                             const ChunkRows& chunk) const {
        const i64 dim = shape_.key_dim, count = 2 * (chunk.end - chunk.begin);
        float* from_start = workspace<float, HeadScan>((3 * CHUNK + 1) * dim);
        float* to_end = from_start + 2 * CHUNK * dim;
        twice(alarm_, alarm_row_, from_start, count * dim,
              [&](float* to) { decay_from_start(to, chunk, shape_, key_head_); });
        for (int n = 0; n < count; ++n) vectors[n] = from_start + n * dim;
        if (chunk.end < CHUNK) return nullptr;
        twice(alarm_, alarm_row_, to_end, (CHUNK + 1) * dim,
              [&](float* to) { decay_to_end(to, chunk, shape_, key_head_); });
        for (int j = 0; j < CHUNK; ++j) keys[j] = to_end + j * dim;
        return to_end + CHUNK * dim;
    }

    // For the tile at column `offset`, adds what the chunk gives each new row to what it `recalled`
    // from h. It fills in `updates` for the earlier rows too.
    template <bool DELTA_RULE>
    INLINE void finish_rows(RowResult* results, TileLine* updates, const TileLine* recalled,
                            const ChunkWeights& weights, const ChunkRows& chunk,
                            const StateTiles& h, i64 offset) const {
        const i64 width = h.columns - offset, count = chunk.end - chunk.begin;
        for (int j = 0; j < chunk.begin; ++j)
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v)
                updates[j][v] =
                    load_masked(chunk.rows[j] + value_at_ + offset + v * LANES, width - v * LANES);
        for (int t = chunk.begin, n = 0; t < chunk.end; ++t, ++n) {
            const float* values = chunk.rows[t] + value_at_ + offset;
            const Floats decay = splat(weights.of_state[t]);
            TileLine update, sum;
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
                update[v] = load_masked(values + v * LANES, width - v * LANES);
                sum[v] = decay * recalled[n][v];
                if constexpr (DELTA_RULE)
                    update[v] = madd(-decay, recalled[count + n][v], update[v]);
                else sum[v] = madd(splat(skip_), update[v], sum[v]);
            }
            for (int j = 0; j < t; ++j)
                UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
                    sum[v] = madd(splat(weights.in_output[t][j]), updates[j][v], sum[v]);
                    if constexpr (DELTA_RULE)
                        update[v] = madd(splat(weights.in_update[t][j]), updates[j][v], update[v]);
                }
            const float rate = chunk.rows[t][rate_at_];
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
                results[n].update[v] = updates[t][v] = update[v] * rate;
                results[n].output[v] = madd(splat(weights.in_output[t][t]), updates[t][v], sum[v]);
            }
        }
    }

    INLINE void store_rows(const RowResult* results, const ChunkRows& chunk, const StateTiles& h,
                           i64 offset) const {
        for (int t = chunk.begin; t < chunk.end; ++t, ++results) {
            if (chunk.end == CHUNK) prefetch_next_chunk(chunk, t, h, offset);
            float* to = out_ + (chunk.origin + t) * shape_.values_size() + offset;
            UNROLL for (int v = 0; v < TILE_VECTORS; ++v) {
                const i64 at = offset + v * LANES;
                store_masked(chunk.rows[t] + value_at_ + at, results->update[v], h.columns - at);
                store_masked(to + v * LANES, results->output[v], h.columns - at);
            }
        }
    }

    // Fetches one tile's share of the next chunk's row t. The processor does not foresee it,
    // because rows lie pages apart.
    INLINE void prefetch_next_chunk(const ChunkRows& chunk, int t, const StateTiles& h,
                                    i64 offset) const {
        const i64 row = chunk.origin + CHUNK + t;
        const float* inputs = chunk.rows[t] + CHUNK * shape_.conv_out_size();
        const float* key = inputs + key_head_ * h.key_dim;
        prefetch_floats(inputs + value_at_ + offset, TILE_COLUMNS);
        prefetch_floats(out_ + row * shape_.values_size() + offset, TILE_COLUMNS);
        for (i64 i = offset; i < h.key_dim; i += h.count * TILE_COLUMNS) {
            prefetch_floats(key + i, TILE_COLUMNS);
            prefetch_floats(key - shape_.keys_size() + i, TILE_COLUMNS);
        }
        if (offset) return;
        prefetch_floats(inputs + decay_at_, shape_.decays_by_channel() ? h.key_dim : 1);
        prefetch_floats(inputs + rate_at_, 1);
        prefetch_floats(products_[row * shape_.key_heads].query, 2 * CHUNK);
    }

    const RecurrentShape shape_;
    const i64 key_head_, value_at_, decay_at_, rate_at_;  // The last three count from a row's keys.
    const float skip_;
    float* const out_;
    const KeyProducts* const products_;
    const Alarm alarm_;
    const i64 alarm_row_;
};

// Runs the scan, and saves h and the open chunk at each state write. `State` is the type in which h
// is stored. `skip` is null for the delta rule.
template <class State>
void recurrent_scan(Guards* guards, float* out, float* conv_out, KeyProducts* products,
                    State* states, float* fp32_buffers, float* open_chunks, const float* skip,
                    const SequenceInfo* sequences, const int32_t* initial_states,
                    const int32_t* num_writes, const StateWrite* state_writes, i64 num_sequences,
                    i64 num_rows, i64 key_heads, i64 key_dim, i64 heads, i64 value_dim, i64 decays,
                    uint32_t* state_sums, uint32_t* buffer_sums, uint32_t* chunk_sums,
                    const int32_t* alarm_rows, i64* alarms, AlarmWords* words) {
    if (!num_sequences) return;
    const Alarm alarm{alarms, words};
    const RecurrentShape shape{key_heads, key_dim, heads, value_dim, decays};
    auto rows_of = [&](i64 sequence) {
        float* open_chunk = open_chunks + initial_states[sequence] * CHUNK * shape.chunk_row_size();
        return SequenceRows{shape, sequences[sequence], conv_out, open_chunk};
    };
    auto end_of = [&](i64 sequence) {
        return state_writes[sequences[sequence].first_write + num_writes[sequence] - 1].before_row;
    };

    pool().run(num_sequences * key_heads, [&](i64 task) {
        const i64 sequence = task / key_heads, key_head = task % key_heads;
        if (!num_writes[sequence]) return;
        for (i64 row = sequences[sequence].first_row, end = end_of(sequence); row < end;) {
            const ChunkRows chunk = rows_of(sequence).chunk_from(row, end);
            auto multiply = skip ? multiply_keys<false> : multiply_keys<true>;
            if (shape.decays_by_channel()) multiply = multiply_decayed_keys;
            multiply(products + key_head, chunk, shape, key_head, alarm, alarm_rows[sequence]);
            row = chunk.origin + chunk.end;
        }
    });

    // A task takes a whole head, whose tiles share their weights, unless that leaves too few tasks.
    const i64 tiles = ceil_div(value_dim, TILE_COLUMNS), size = key_dim * shape.values_size();
    const i64 wanted = ceil_div(TASKS_PER_THREAD * pool().threads(), num_sequences * heads);
    const i64 width = ceil_div(tiles, wanted) * TILE_COLUMNS, parts = ceil_div(value_dim, width);
    Guard& guard =
        guards->begin({out, num_rows, value_dim, width, shape.values_size(), heads, value_dim});
    pool().run(num_sequences * heads * parts, [&](i64 task) {
        const i64 sequence = task / (heads * parts), head = task / parts % heads;
        if (!num_writes[sequence]) return;
        const SequenceInfo& info = sequences[sequence];
        const SequenceRows rows = rows_of(sequence);
        const i64 column = task % parts * width, at = (head * value_dim + column) * key_dim;
        const HeadScan scan(shape, head, column, skip ? skip[head] : 0, out, products, alarm,
                            alarm_rows[sequence]);
        StateTiles h(key_dim, std::min(width, value_dim - column));
        // The state that still holds h, if there is one, and whether `State` can hold it exactly.
        i64 holder = info.fp32_buffer < 0 ? initial_states[sequence] : -1;
        bool is_rounded = holder >= 0;
        auto sums_in = [&](uint32_t* sums, i64 state) {
            return sums + (state * heads + head) * ceil_div(value_dim, SUMMED_COLUMNS) +
                   column / TILE_COLUMNS;
        };
        auto read = [&](auto* pool, uint32_t* sums, i64 state) {
            h.read(pool + state * size + at);
            if (alarm && !h.has_sums(pool + state * size + at, sums_in(sums, state)))
                alarm.raise(alarm_rows[sequence]);
        };
        auto write = [&](auto* pool, uint32_t* sums, i64 state) {
            h.write(pool + state * size + at);
            if (sums) h.take_sums(pool + state * size + at, sums_in(sums, state));
        };
        if (holder >= 0) read(states, state_sums, holder);
        else read(fp32_buffers, buffer_sums, info.fp32_buffer);

        i64 row = info.first_row;
        const i64 end = end_of(sequence);
        for (i64 index = 0; index < num_writes[sequence]; ++index) {
            const StateWrite& state_write = state_writes[info.first_write + index];
            const bool rounds = !std::is_same_v<State, float> && state_write.rounds;
            while (row < state_write.before_row) {
                const ChunkRows chunk = rows.chunk_from(row, state_write.before_row);
                // Rows wait for later ones of their chunk, unless the step ends or rounding changes
                // h first.
                const bool can_wait = chunk.end < CHUNK && state_write.before_row < end;
                if (can_wait && (is_rounded || !rounds)) break;
                if (skip) scan.advance<false>(h, chunk);
                else scan.advance<true>(h, chunk);
                for (; row < chunk.origin + chunk.end; ++row) guard.wrote(row, task % parts, head);
                if (chunk.end == CHUNK) {
                    holder = -1;
                    is_rounded = false;
                }
            }
            if (state_write.fp32_buffer >= 0)
                write(fp32_buffers, buffer_sums, state_write.fp32_buffer);
            if (state_write.state >= 0 && state_write.state != holder)
                write(states, state_sums, state_write.state);
            if (rounds && !is_rounded && index + 1 < num_writes[sequence]) {
                h.round_to_half();
                is_rounded = true;
            }
        }
    });

    // Tasks share an open chunk's keys, so it can be overwritten only now.
    update_ring(reinterpret_cast<char*>(open_chunks), chunk_sums,
                reinterpret_cast<char*>(conv_out + shape.keys_size()), CHUNK,
                4 * shape.chunk_row_size(), 4 * shape.conv_out_size(), true, sequences,
                initial_states, num_writes, state_writes, num_sequences, alarm_rows, alarms, words);
}
