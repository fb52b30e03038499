// The threads that share a kernel's tasks. A task's result never depends on who runs it.
//
// Each thread starts on its own run of consecutive tasks, which lets a task prefetch the next
// one's weights, and then steals from the far end of the others' runs. The caller waits for tasks,
// not for threads, so a thread that has lost its core holds up only the task that it has begun.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

class Pool {
  public:
    static constexpr int MOST_THREADS = 256;

    void resize(int threads) {
        threads = std::clamp(threads, 1, MOST_THREADS);
        for (; started_ < threads; ++started_)
            std::thread([this, self = started_] { serve(self); }).detach();
        threads_ = threads;
    }

    template <class Task>
    void run(i64 count, const Task& task) {
        const int threads = threads_;
        if (count <= 1 || threads == 1) {
            for (i64 index = 0; index < count; ++index) task(index);
            return;
        }
        task_ = &task;
        call_ = [](const void* task, i64 index) { (*static_cast<const Task*>(task))(index); };
        unfinished_ = count;
        for (int thread = 0; thread < threads; ++thread)
            runs_[thread].span = span(count * thread / threads, count * (thread + 1) / threads);
        ++round_;
        if (sleepers_ > 0) {
            std::lock_guard<std::mutex> guard(mutex_);
            wake_.notify_all();
        }
        drain(0);
        for (int spins = 0; unfinished_ > 0; ++spins) relax(spins);
    }

  private:
    // Long enough to bridge the Python between two kernels or two steps.
    static constexpr std::chrono::microseconds SPIN{2000};

    struct alignas(64) Run {
        std::atomic<uint64_t> span{0};
    };

    static uint64_t span(uint64_t first, uint64_t end) { return first << 32 | end; }

    static void relax(int spins) {
        if (spins % 256 == 255) std::this_thread::yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }

    i64 claim(int owner, bool from_front) {
        uint64_t seen = runs_[owner].span;
        while (true) {
            uint64_t first = seen >> 32, end = uint32_t(seen);
            if (first >= end) return -1;
            uint64_t rest = from_front ? span(first + 1, end) : span(first, end - 1);
            if (runs_[owner].span.compare_exchange_weak(seen, rest))
                return from_front ? first : end - 1;
        }
    }

    // `task_` is read only after a claim: it cannot change while a claimed task is unfinished.
    void drain(int self) {
        const int threads = threads_;
        i64 done = 0;
        for (int offset = 0; offset < threads; ++offset)
            for (i64 index; (index = claim((self + offset) % threads, offset == 0)) >= 0; ++done)
                call_(task_, index);
        if (done) unfinished_ -= done;
    }

    void serve(int self) {
        for (uint64_t seen = round_;;) {
            auto deadline = std::chrono::steady_clock::now() + SPIN;
            for (int spins = 0; round_ == seen; ++spins) {
                relax(spins);
                if (spins % 256 || std::chrono::steady_clock::now() < deadline) continue;
                std::unique_lock<std::mutex> lock(mutex_);
                ++sleepers_;
                wake_.wait(lock, [&] { return round_ != seen; });
                --sleepers_;
            }
            seen = round_;
            if (self < threads_) drain(self);
        }
    }

    Run runs_[MOST_THREADS];
    alignas(64) std::atomic<uint64_t> round_{0};
    const void* task_ = nullptr;
    void (*call_)(const void*, i64) = nullptr;
    std::atomic<int> threads_{1}, sleepers_{0};
    alignas(64) std::atomic<i64> unfinished_{0};
    int started_ = 1;
    std::mutex mutex_;
    std::condition_variable wake_;
};

// Never destroyed: its threads may be asleep in it when the process exits.
inline Pool& pool() {
    static Pool* instance = new Pool;
    return *instance;
}

// Runs body(row) for every row, in tasks large enough to be worth handing out.
template <class Body>
void for_rows(i64 rows, const Body& body) {
    constexpr i64 GRAIN = 8;
    pool().run(ceil_div(rows, GRAIN), [&](i64 task) {
        for (i64 row = task * GRAIN; row < std::min(rows, (task + 1) * GRAIN); ++row) body(row);
    });
}

// Working memory of the calling thread, aligned to a cache line, that only ever grows.
template <class T, class Purpose>
T* workspace(i64 count) {
    struct alignas(64) Line {
        char bytes[64];
    };
    thread_local std::vector<Line> lines;
    size_t needed = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines.size() < needed) {
        lines = std::vector<Line>();  // Freed first: the memory plan counts it once.
        lines.resize(needed);
    }
    return reinterpret_cast<T*>(lines.data());
}
