// One round of a collective over shared memory: post this rank's bytes, wait for every rank's.
//
// Each rank owns a header and two mailboxes, used in turn. Every round waits for all ranks, so
// nobody can be two rounds ahead, and a mailbox is never rewritten while another rank reads it.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <cstring>
#include <numeric>

namespace {

using Clock = std::chrono::steady_clock;

// In bytes. shm.py has the same layout.
constexpr size_t HEADER = 64, LABEL = 64;
// How long to spin before sleeping. Ranks wait for each other at every layer, usually for less
// time than sleeping and waking would take.
constexpr std::chrono::milliseconds SPIN{3};
constexpr long SLEEP_NANOSECONDS = 250'000'000;

struct Header {
    std::atomic<uint32_t> round, sleepers;
    uint64_t sent_words;  // See `TensorTransport.sent_words`.
};

struct Segment {
    char* base;
    Py_ssize_t capacity;
    int world_size;

    char* area(int rank) const { return base + rank * (HEADER + 2 * (LABEL + capacity)); }
    Header& header(int rank) const { return *reinterpret_cast<Header*>(area(rank)); }
    char* label(int rank, uint32_t round) const {
        return area(rank) + HEADER + round % 2 * (LABEL + capacity);
    }
    char* data(int rank, uint32_t round) const { return label(rank, round) + LABEL; }
};

// Returns whether a rank has posted `round`. It sleeps at most once, so that Python can check for
// timeouts and dead ranks between calls.
bool wait_for_round(Header& header, uint32_t round, bool spin) {
    auto reached = [&](uint32_t seen) { return int32_t(seen - round) >= 0; };
    const auto deadline = Clock::now() + SPIN;
    for (int spins = 1; spin && !reached(header.round); ++spins) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
        if (spins % 64) continue;
        sched_yield();  // There may be more ranks than cores.
        spin = Clock::now() < deadline;
    }
    if (reached(header.round)) return true;
    ++header.sleepers;
    const timespec timeout{0, SLEEP_NANOSECONDS};
    if (uint32_t seen = header.round; !reached(seen))
        syscall(SYS_futex, &header.round, FUTEX_WAIT, seen, &timeout, nullptr, 0);
    --header.sleepers;
    return reached(header.round);
}

void post(const Segment& segment, int rank, uint32_t round, const char* label, size_t label_size,
          const void* data, size_t size) {
    std::memcpy(segment.label(rank, round), label, label_size);
    std::memcpy(segment.data(rank, round), data, size);
    Header& header = segment.header(rank);
    header.round = round;
    if (header.sleepers) syscall(SYS_futex, &header.round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Every rank adds in rank order, so that even a sum that has to round is the same everywhere.
void sum_over_ranks(const Segment& segment, uint32_t round, double* total, size_t count) {
    const double* sum = reinterpret_cast<const double*>(segment.data(0, round));
    for (int rank = 1; rank < segment.world_size; ++rank, sum = total) {
        const double* part = reinterpret_cast<const double*>(segment.data(rank, round));
        for (size_t i = 0; i < count; ++i) total[i] = sum[i] + part[i];
    }
}

void count_sent_words(const Segment& segment, int rank, uint32_t round, size_t count) {
    const uint64_t* words = reinterpret_cast<const uint64_t*>(segment.data(rank, round));
    auto add = [](uint64_t sum, uint64_t word) {
        const uint32_t folded = word ^ word >> 32;
        return sum + word + uint64_t(folded) * folded;
    };
    segment.header(rank).sent_words += std::accumulate(words, words + count, uint64_t(0), add);
}

// run_round(base, capacity, world_size, rank, round, label, tag_bytes, address, size, add)
//
// Posts this rank's data and waits for the others'. A call that gave up waiting can be repeated,
// and does not post again. Returns -1 when all ranks have come with the same tag, which is the
// first `tag_bytes` of the label. With `add`, the float64 values at `address` are then replaced by
// their sum over the ranks. Otherwise returns the rank that is late, or `world_size` if tags differ.
PyObject* run_round(PyObject*, PyObject* args) {
    Segment segment;
    unsigned long long base, address;
    const char* label;
    Py_ssize_t label_size, tag_bytes, size;
    unsigned int round;
    int rank, add, outcome = -1;
    if (!PyArg_ParseTuple(args, "KniiIy#nKnp", &base, &segment.capacity, &segment.world_size, &rank,
                          &round, &label, &label_size, &tag_bytes, &address, &size, &add))
        return nullptr;
    if (size > segment.capacity || size_t(label_size) > LABEL || tag_bytes > label_size)
        return PyErr_Format(PyExc_ValueError, "the message does not fit a mailbox");
    segment.base = reinterpret_cast<char*>(base);
    void* data = reinterpret_cast<void*>(address);

    Py_BEGIN_ALLOW_THREADS
    const bool first_try = segment.header(rank).round != round;
    if (first_try) post(segment, rank, round, label, label_size, data, size);
    for (int other = 0; other < segment.world_size && outcome < 0; ++other)
        if (!wait_for_round(segment.header(other), round, first_try)) outcome = other;
    for (int other = 0; other < segment.world_size && outcome < 0; ++other)
        if (std::memcmp(segment.label(other, round), label, tag_bytes)) outcome = segment.world_size;
    if (outcome < 0 && add) {
        sum_over_ranks(segment, round, static_cast<double*>(data), size / sizeof(double));
        count_sent_words(segment, rank, round, size / sizeof(double));
    }
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(outcome);
}

PyMethodDef methods[] = {{"run_round", run_round, METH_VARARGS, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_shm", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__shm() { return PyModule_Create(&definition); }
