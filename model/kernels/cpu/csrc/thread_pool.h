// A work-stealing thread pool for the kernels. A task's result never depends on which thread runs
// it.
//
// Each thread starts on its own range of consecutive tasks, which lets a task prefetch the next
// one's weights. It then steals from the far end of the other threads' ranges. The caller waits for
// tasks and not for threads, so a descheduled thread holds up only the task that it has begun.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "callback.h"
#include "read_ahead.h"

class ThreadPool {
  public:
    static constexpr int MAX_THREADS = 256;

    void resize(int threads) {
        threads = std::clamp(threads, 1, MAX_THREADS);
        for (; started_ < threads; ++started_)
            std::thread([this, self = started_] { worker_loop(self); }).detach();
        threads_ = threads;
    }

    ReadAhead read_ahead;

    int threads() const { return threads_; }

    // Runs task(0) to task(count - 1), on this thread too, and returns when all have finished.
    template <class Task>
    void run(i64 count, const Task& task) {
        const int threads = threads_;
        if (count <= 1 || threads == 1) {
            for (i64 index = 0; index < count; ++index) task(index);
            return;
        }
        const Callback<void, i64> callback(task);
        task_ = &callback;
        unfinished_ = count;
        for (int thread = 0; thread < threads; ++thread)
            ranges_[thread].bounds =
                pack_bounds(count * thread / threads, count * (thread + 1) / threads);
        ++generation_;
        if (sleepers_ > 0) {
            std::lock_guard<std::mutex> guard(mutex_);
            wake_.notify_all();
        }
        drain(0);
        for (int spins = 0; unfinished_ > 0; ++spins) relax(spins);
    }

  private:
    // An idle thread spins this long before it sleeps, which is enough to cover the Python between
    // two kernels or two steps.
    static constexpr std::chrono::microseconds SPIN_TIME{2000};

    struct alignas(64) TaskRange {
        std::atomic<uint64_t> bounds{0};
    };

    static uint64_t pack_bounds(uint64_t first, uint64_t end) { return first << 32 | end; }

    static void relax(int spins) {
        if (spins % 256 == 255) std::this_thread::yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }

    // Takes one task from a thread's range, or returns -1 if the range is empty.
    i64 claim(int owner, bool from_front) {
        uint64_t seen = ranges_[owner].bounds;
        while (true) {
            uint64_t first = seen >> 32, end = uint32_t(seen);
            if (first >= end) return -1;
            uint64_t rest = from_front ? pack_bounds(first + 1, end) : pack_bounds(first, end - 1);
            if (ranges_[owner].bounds.compare_exchange_weak(seen, rest))
                return from_front ? first : end - 1;
        }
    }

    // Runs tasks until none is left to claim. `task_` is read only after a claim, because it cannot
    // change while a claimed task is unfinished.
    void drain(int self) {
        const int threads = threads_;
        i64 done = 0;
        for (int offset = 0; offset < threads; ++offset)
            for (i64 index; (index = claim((self + offset) % threads, offset == 0)) >= 0; ++done)
                (*task_)(index);
        if (done) unfinished_ -= done;
    }

    void worker_loop(int self) {
        ReadAhead::Cursor cursor;
        for (uint64_t seen = generation_;;) {
            while (generation_ == seen && self < threads_)
                if (!cursor.advance(read_ahead, self, threads_)) break;
            auto deadline = std::chrono::steady_clock::now() + SPIN_TIME;
            for (int spins = 0; generation_ == seen; ++spins) {
                relax(spins);
                if (spins % 256 || std::chrono::steady_clock::now() < deadline) continue;
                std::unique_lock<std::mutex> lock(mutex_);
                ++sleepers_;
                wake_.wait(lock, [&] { return generation_ != seen; });
                --sleepers_;
            }
            seen = generation_;
            if (self < threads_) drain(self);
        }
    }

    TaskRange ranges_[MAX_THREADS];
    alignas(64) std::atomic<uint64_t> generation_{0};
    const Callback<void, i64>* task_ = nullptr;
    std::atomic<int> threads_{1}, sleepers_{0};
    alignas(64) std::atomic<i64> unfinished_{0};
    int started_ = 1;
    std::mutex mutex_;
    std::condition_variable wake_;
};

// The pool is never destroyed, because its threads may be asleep in it when the process exits.
inline ThreadPool& pool() {
    static ThreadPool* instance = new ThreadPool;
    return *instance;
}

// Runs body(row) for every row, in tasks large enough to be worth handing out.
template <class Body>
void for_rows(i64 rows, const Body& body) {
    constexpr i64 ROWS_PER_TASK = 8;
    pool().run(ceil_div(rows, ROWS_PER_TASK), [&](i64 task) {
        for (i64 row = task * ROWS_PER_TASK; row < std::min(rows, (task + 1) * ROWS_PER_TASK);
             ++row)
            body(row);
    });
}

// Memory that is aligned to a cache line, and only ever grows.
class Workspace {
  public:
    NO_INLINE ~Workspace() {}

    INLINE void* at_least(size_t bytes) {
        if (lines_.size() * sizeof(Line) < bytes) grow(bytes);
        return lines_.data();
    }

  private:
    struct alignas(64) Line {
        char bytes[64];
    };

    NO_INLINE void grow(size_t bytes) {
        lines_ = std::vector<Line>();  // Free first: the memory plan counts only one copy.
        lines_.resize(ceil_div(bytes, sizeof(Line)));
    }

    std::vector<Line> lines_;
};

// Returns the calling thread's scratch memory. Each `Tag` type names a separate buffer.
template <class T, class Tag>
T* workspace(i64 count) {
    thread_local Workspace own;
    return static_cast<T*>(own.at_least(count * sizeof(T)));
}
