// Lets a thread that has no task fetch its share of the weights that will probably be read next.
//
// A step reads its dense matrices in the same order each time, so each one's successor is taken to
// be the last that followed it. A wrong guess costs nothing but bandwidth that was idle.
#pragma once

#include <atomic>

#include "simd.h"

class ReadAhead {
    // Threads may see a mix of two matrices' values, since a prefetch is safe at any address.
    struct Matrix {
        std::atomic<const char*> data;
        std::atomic<i64> panels, stride, used_bytes;
        std::atomic<const Matrix*> next;
    };

  public:
    // Notes that a matrix is about to be read, of whose panels only the first bytes are in use.
    void reading(const char* data, i64 panels, i64 stride, i64 used_bytes) {
        Matrix& matrix = matrices_[uintptr_t(data) * 0x9e3779b97f4a7c15u >> (64 - INDEX_BITS)];
        if (matrix.data != data) {
            matrix.data = data, matrix.next = nullptr;
            matrix.panels = panels, matrix.stride = stride, matrix.used_bytes = used_bytes;
        }
        if (last_ && last_->next != &matrix) last_->next = &matrix;
        last_ = &matrix;
        upcoming_.store(matrix.next, std::memory_order_relaxed);
    }

    // One thread's progress.
    class Cursor {
      public:
        // Fetches a little more, and returns whether there was any.
        bool advance(const ReadAhead& ahead, int thread, int threads) {
            if (const Matrix* upcoming = ahead.upcoming_; upcoming != first_) {
                first_ = upcoming, left_ = MOST_BYTES;
                begin(upcoming, thread, threads);
            }
            if (!matrix_ || left_ <= 0) return false;
            left_ -= STEP_BYTES;
            if (offset_ >= matrix_->used_bytes) ++panel_, offset_ = 0;
            if (panel_ >= end_) return begin(matrix_->next, thread, threads), true;
            const char* at = matrix_->data + panel_ * matrix_->stride + offset_;
            UNROLL for (int i = 0; i < STEP_BYTES; i += 64) __builtin_prefetch(at + i, 0, 2);
            offset_ += STEP_BYTES;
            return true;
        }

      private:
        // Its share is the range of panels on which the pool will start it.
        void begin(const Matrix* matrix, int thread, int threads) {
            if (!(matrix_ = matrix)) return;
            panel_ = matrix->panels * thread / threads, offset_ = 0;
            end_ = matrix->panels * (thread + 1) / threads;
        }

        const Matrix *first_ = nullptr, *matrix_ = nullptr;
        i64 panel_ = 0, end_ = 0, offset_ = 0, left_ = 0;
    };

  private:
    static constexpr int INDEX_BITS = 14, STEP_BYTES = 1024, MOST_BYTES = 8 << 20;

    Matrix matrices_[1 << INDEX_BITS] = {};
    Matrix* last_ = nullptr;
    alignas(64) std::atomic<const Matrix*> upcoming_{nullptr};
};
