// Guards the buffers between kernels. See `BufferGuards`.
//
// A kernel takes a sum of each piece of its output as it writes it. The sums are compared when the
// buffer is about to be overwritten, or when guarding ends. That is after its last reader, so no
// reader has to know of them.
#pragma once

#include <deque>
#include <vector>

#include "cache_sums.h"
#include "twice.h"

// Where a kernel writes, in bytes. A row has `parts` of one width, and each is cut into pieces.
struct Extent {
    const char* start;
    i64 rows, row_stride, width, piece, parts, part_stride;

    // The other arguments count values, and 0 stands for the whole width.
    template <class T>
    Extent(const T* values, i64 rows, i64 width, i64 piece = 0, i64 row_stride = 0, i64 parts = 1,
           i64 part_stride = 0)
        : start(reinterpret_cast<const char*>(values)),
          rows(rows),
          row_stride(sizeof(T) * (row_stride ? row_stride : width)),
          width(sizeof(T) * width),
          piece(sizeof(T) * (piece ? piece : width)),
          parts(parts),
          part_stride(parts > 1 ? sizeof(T) * part_stride : this->row_stride) {}

    const char* end() const {
        return start + (rows - 1) * row_stride + (parts - 1) * part_stride + width;
    }

    // It may also say so of extents that interleave in an unusual way.
    bool overlaps(const Extent& other) const {
        if (end() <= other.start || other.end() <= start) return false;
        if (row_stride != other.row_stride || part_stride != other.part_stride) return true;
        const i64 offset = ((other.start - start) % part_stride + part_stride) % part_stride;
        return row_stride % part_stride || offset < width || offset + other.width > part_stride;
    }
};

class Guard {
  public:
    // Call it when a piece has its final values. Threads may share the pieces in any way.
    INLINE void wrote(i64 row, i64 piece = 0, i64 part = 0) {
        if (alarm_) known(row, piece, part) = sum(at(row, piece, part), piece);
    }

    // The same for a piece that was copied from `source`, which is quicker to read.
    INLINE void copied(const void* source, i64 row, i64 piece) {
        if (alarm_) known(row, piece, 0) = sum(source, piece);
    }

  private:
    friend class Guards;

    // A piece that is left unwritten keeps a sum of 0, and is not checked.
    uint64_t& known(i64 row, i64 piece, i64 part) {
        return sums_[(part * pieces_ + piece) * extent_.rows + row];
    }

    const char* at(i64 row, i64 piece, i64 part) const {
        const i64 in_row = part * extent_.part_stride + piece * extent_.piece;
        return extent_.start + row * extent_.row_stride + in_row;
    }

    uint64_t sum(const void* values, i64 piece) const {
        const i64 bytes = std::min(extent_.piece, extent_.width - piece * extent_.piece);
        const auto* units = static_cast<const int16_t*>(values);
        // Most pieces are a panel of float32, whose loop is then unrolled.
        return uint64_t(bytes == 256 ? sum_of(units, 128) : sum_of(units, bytes / 2)) << 1 | 1;
    }

    void check_and_end() {
        for_rows(extent_.rows, [&](i64 row) {
            for (i64 part = 0; part < extent_.parts; ++part)
                for (i64 piece = 0; piece < pieces_; ++piece)
                    if (const uint64_t expected = known(row, piece, part))
                        if (expected != sum(at(row, piece, part), piece)) alarm_.raise(row);
        });
        alarm_ = {};
    }

    Extent extent_{"", 0, 0};
    i64 pieces_ = 0;  // In a part.
    Alarm alarm_;     // It has none while it is unused.
    std::vector<uint64_t> sums_;
};

// All of one back end's guards.
class Guards {
  public:
    // For the buffers that are written from now on, and the cheap operations that write them.
    // Without one, neither is checked.
    Alarm alarm;

    // Call it before writing. A buffer whose rows are not the step's needs its `own` alarm.
    Guard& begin(const Extent extent, const Alarm own = {}) {
        if (!alarm || !extent.rows) return idle_;
        release(extent);
        auto is_free = [](const Guard& guard) { return !guard.alarm_; };
        const auto guard = std::find_if(guards_.begin(), guards_.end(), is_free);
        Guard& found = guard == guards_.end() ? guards_.emplace_back() : *guard;
        found.extent_ = extent;
        found.pieces_ = ceil_div(extent.width, extent.piece);
        found.alarm_ = own ? own : alarm;
        found.sums_.assign(extent.rows * extent.parts * found.pieces_, 0);
        return found;
    }

    // Checks the buffers that overlap `extent`, and stops guarding them.
    void release(const Extent extent) {
        for (Guard& guard : guards_)
            if (guard.alarm_ && guard.extent_.overlaps(extent)) guard.check_and_end();
    }

    void end_all(bool checks) {
        for (Guard& guard : guards_) {
            if (guard.alarm_ && checks) guard.check_and_end();
            guard.alarm_ = {};
        }
        alarm = {};
    }

  private:
    std::deque<Guard> guards_;
    Guard idle_;
};

inline void new_guards(Guards** out) { *out = new Guards; }
inline void delete_guards(Guards* guards) { delete guards; }
inline void end_guards(Guards* guards, bool checks) { guards->end_all(checks); }

inline void guard_buffers(Guards* guards, i64* alarms, AlarmWords* words) {
    guards->alarm = {alarms, words};
}

// These two are for rows that something other than a kernel writes.
inline void release_rows(Guards* guards, const char* data, i64 rows, i64 row_bytes) {
    guards->release({data, rows, row_bytes});
}

inline void guard_rows(Guards* guards, const char* data, i64 rows, i64 row_bytes) {
    Guard& guard = guards->begin({data, rows, row_bytes});
    for_rows(rows, [&](i64 row) { guard.wrote(row); });
}
