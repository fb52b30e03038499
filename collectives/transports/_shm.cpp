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

namespace {

using Clock = std::chrono::steady_clock;

// Mirrored in shm.py.
constexpr size_t HEADER = 64, LABEL = 64;
// Ranks wait on each other at every layer, for less time than sleeping and waking would take.
constexpr std::chrono::milliseconds SPIN{3};
constexpr long NAP_NANOSECONDS = 250'000'000;

struct Header {
    std::atomic<uint32_t> round, sleepers;
};

struct Segment {
    char* base;
    Py_ssize_t capacity;
    int world;

    char* area(int rank) const { return base + rank * (HEADER + 2 * (LABEL + capacity)); }
    Header& header(int rank) const { return *reinterpret_cast<Header*>(area(rank)); }
    char* label(int rank, uint32_t round) const {
        return area(rank) + HEADER + round % 2 * (LABEL + capacity);
    }
    char* data(int rank, uint32_t round) const { return label(rank, round) + LABEL; }
};

bool arrives(Header& header, uint32_t round, bool spin) {
    auto here = [&](uint32_t seen) { return int32_t(seen - round) >= 0; };
    const auto deadline = Clock::now() + SPIN;
    for (int spins = 1; spin && !here(header.round); ++spins) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
        if (spins % 64) continue;
        sched_yield();  // There may be more ranks than cores.
        spin = Clock::now() < deadline;
    }
    if (here(header.round)) return true;
    ++header.sleepers;
    const timespec nap{0, NAP_NANOSECONDS};
    if (uint32_t seen = header.round; !here(seen))
        syscall(SYS_futex, &header.round, FUTEX_WAIT, seen, &nap, nullptr, 0);
    --header.sleepers;
    return here(header.round);
}

void post(const Segment& segment, int rank, uint32_t round, const char* label, size_t label_size,
          const void* data, size_t size) {
    std::memcpy(segment.label(rank, round), label, label_size);
    std::memcpy(segment.data(rank, round), data, size);
    Header& header = segment.header(rank);
    header.round = round;
    if (header.sleepers) syscall(SYS_futex, &header.round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// In rank order on every rank, so that even a sum that has to round is the same everywhere.
void add_up(const Segment& segment, uint32_t round, double* total, size_t count) {
    const double* sum = reinterpret_cast<const double*>(segment.data(0, round));
    for (int rank = 1; rank < segment.world; ++rank, sum = total) {
        const double* part = reinterpret_cast<const double*>(segment.data(rank, round));
        for (size_t i = 0; i < count; ++i) total[i] = sum[i] + part[i];
    }
}

// meet(base, capacity, world, rank, round, label, checked, address, size, add) -> rank
//
// Posts unless this round is posted already, so that a call which was kept waiting can be repeated.
// Returns -1 when all ranks have come with the same first `checked` bytes of label; otherwise the
// rank that is late, or `world` if labels differ. With `add`, the float64 at `address` are then
// replaced by their sum over the ranks.
PyObject* meet(PyObject*, PyObject* args) {
    Segment segment;
    unsigned long long base, address;
    const char* label;
    Py_ssize_t label_size, checked, size;
    unsigned int round;
    int rank, add, outcome = -1;
    if (!PyArg_ParseTuple(args, "KniiIy#nKnp", &base, &segment.capacity, &segment.world, &rank,
                          &round, &label, &label_size, &checked, &address, &size, &add))
        return nullptr;
    if (size > segment.capacity || size_t(label_size) > LABEL || checked > label_size)
        return PyErr_Format(PyExc_ValueError, "the message does not fit a mailbox");
    segment.base = reinterpret_cast<char*>(base);
    void* data = reinterpret_cast<void*>(address);

    Py_BEGIN_ALLOW_THREADS
    const bool fresh = segment.header(rank).round != round;
    if (fresh) post(segment, rank, round, label, label_size, data, size);
    for (int other = 0; other < segment.world && outcome < 0; ++other)
        if (!arrives(segment.header(other), round, fresh)) outcome = other;
    for (int other = 0; other < segment.world && outcome < 0; ++other)
        if (std::memcmp(segment.label(other, round), label, checked)) outcome = segment.world;
    if (outcome < 0 && add)
        add_up(segment, round, static_cast<double*>(data), size / sizeof(double));
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(outcome);
}

PyMethodDef methods[] = {{"meet", meet, METH_VARARGS, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_shm", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__shm() { return PyModule_Create(&definition); }
