// The state of a card that computes nothing, the rules that it keeps, and its log.
//
// The library is preloaded, so its functions take the place of CUDA's and NCCL's. The variables
// STAND_IN_* describe the card.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#define API extern "C"
#define LOCKED std::lock_guard<std::recursive_mutex> guard(card().lock)

using std::string;
using std::to_string;

constexpr size_t MIB = 1 << 20;
constexpr size_t CONTEXT_BYTES = 528 * MIB;
constexpr int RESERVED_SHARED_BYTES = 1024;
constexpr int MAX_THREADS = 1024, MAX_GRID_HEIGHT = 65535, REGISTERS = 65536, WARP_SIZE = 32;

inline long setting(const string& name) { return atol(getenv(("STAND_IN_" + name).c_str())); }
inline int max_shared_bytes() { return setting("SHARED_BYTES") - RESERVED_SHARED_BYTES; }

// The sizes of allocations, by their addresses.
struct Allocations : std::map<uintptr_t, size_t> {
    bool hold(const void* pointer) const {
        auto after = upper_bound(uintptr_t(pointer));
        if (after == begin()) return false;
        const auto [start, size] = *--after;
        return uintptr_t(pointer) < start + size;
    }
};

struct Graph {
    std::vector<string> nodes;
    std::vector<uintptr_t> pointers;  // Those that its Triton kernels were given.
};

struct Card {
    std::recursive_mutex lock;
    string log;
    Allocations device, pinned;
    size_t used = CONTEXT_BYTES, peak = 0;
    std::map<const void*, string> kernel_names;
    uintptr_t handles = 1;
    Graph* capture = nullptr;
    void* captured_stream = nullptr;
    // The streams that have joined the capture, each with whether it has work that was not awaited.
    std::map<void*, bool> forks;
    std::map<void*, void*> captured_events;  // Each with the stream that it was recorded on.
    unsigned long long captures = 0;
    std::set<uintptr_t> replayed_pointers;

    bool is_captured(void* stream) const {
        return capture && (stream == captured_stream || forks.count(stream));
    }
};

// It is never destroyed, since libraries call in while the process exits.
inline Card& card() {
    static Card* only = new Card;
    return *only;
}

struct ThreadState {
    int device = 0;
    cudaError_t error = cudaSuccess;
    bool is_capturing = false;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;

    bool is_restricted() const { return is_capturing && mode != cudaStreamCaptureModeRelaxed; }
};
inline thread_local ThreadState thread;

inline cudaError_t note(const string& line) {
    LOCKED;
    card().log += line + "\n";
    return cudaSuccess;
}

inline cudaError_t refuse(const string& reason) {
    note("refused " + reason);
    fprintf(stderr, "The stand-in refused %s\n", reason.c_str());
    return thread.error = cudaErrorStreamCaptureUnsupported;
}

// Puts work on a stream, or into the graph that the stream is captured into.
inline cudaError_t enqueue(void* stream, const string& work) {
    LOCKED;
    if (card().is_captured(stream)) {
        if (stream != card().captured_stream) card().forks[stream] = true;
        card().capture->nodes.push_back(work);
        return cudaSuccess;
    }
    return thread.is_restricted() ? refuse("work beside the captured stream: " + work) : note(work);
}

// For a call that a capture forbids, unless the thread has relaxed its mode.
inline cudaError_t outside_capture(const string& call) {
    return thread.is_restricted() ? refuse(call + " in a capture") : cudaSuccess;
}

inline cudaError_t launch(const string& kernel, dim3 grid, dim3 block, size_t shared, void* stream) {
    const bool grid_fits =
        grid.x && grid.y && grid.z && grid.y <= MAX_GRID_HEIGHT && grid.z <= MAX_GRID_HEIGHT;
    if (!grid_fits || block.x * block.y * block.z > MAX_THREADS || shared > max_shared_bytes())
        return refuse("the launch of " + kernel);
    return enqueue(stream, kernel + " " + to_string(size_t(grid.x) * grid.y * grid.z));
}

// The runtime and the driver number these alike.
inline int attribute(int number) {
    switch (number) {
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return max_shared_bytes();
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return setting("SHARED_BYTES");
        case cudaDevAttrMultiProcessorCount: return setting("MULTIPROCESSORS");
        case cudaDevAttrComputeCapabilityMajor: return setting("CAPABILITY") / 10;
        case cudaDevAttrComputeCapabilityMinor: return setting("CAPABILITY") % 10;
        case cudaDevAttrMaxRegistersPerBlock: return REGISTERS;
        case cudaDevAttrWarpSize: return WARP_SIZE;
        default: return 0;
    }
}

// For a function whose whole job is to succeed, whatever its arguments.
#define SUCCEEDS(name) \
    API int stand_in_##name() asm(#name); \
    API int stand_in_##name() { return 0; }
