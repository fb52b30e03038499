// The CUDA runtime, as far as torch uses it, and the functions through which tests read the card.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "card.h"

// Returns what has been logged since the last call.
API const char* stand_in_log() {
    LOCKED;
    static string taken;
    taken = std::move(card().log);
    card().log.clear();
    return taken.c_str();
}

// Returns the most memory that has been in use since the last call.
API size_t stand_in_take_peak_bytes() { return std::exchange(card().peak, card().used); }

// Gives the pointers of the graphs that have run since the last call, and returns their number.
API size_t stand_in_replayed_pointers(uintptr_t** pointers) {
    static std::vector<uintptr_t> taken;
    taken.assign(card().replayed_pointers.begin(), card().replayed_pointers.end());
    card().replayed_pointers.clear();
    *pointers = taken.data();
    return taken.size();
}

template <class T, class Value>
static cudaError_t give(T* result, Value value) {
    if (result) *result = T(value);
    return cudaSuccess;
}

// Devices and errors.

SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaDeviceEnablePeerAccess)
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, true); }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, setting("GPUS")); }
cudaError_t cudaGetDevice(int* device) { return give(device, thread.device); }
cudaError_t cudaSetDevice(int device) { return give(&thread.device, device); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaPeekAtLastError() { return thread.error; }

cudaError_t cudaGetLastError() {
    const cudaError_t error = thread.error;
    thread.error = cudaSuccess;
    return error;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
    return give(value, attribute(which));
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int) {
    snprintf(id, size, "0000:00:00.0");
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    give(least, 0);
    return give(greatest, -5);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
    memset(p, 0, sizeof *p);
    strcpy(p->name, "Stand-in");
    p->major = attribute(cudaDevAttrComputeCapabilityMajor);
    p->minor = attribute(cudaDevAttrComputeCapabilityMinor);
    p->totalGlobalMem = setting("MIB") * MIB;
    p->multiProcessorCount = setting("MULTIPROCESSORS");
    p->warpSize = WARP_SIZE;
    p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = MAX_THREADS;
    p->maxThreadsDim[2] = 64;
    p->maxThreadsPerMultiProcessor = 2048;
    p->maxBlocksPerMultiProcessor = 32;
    p->maxGridSize[0] = INT32_MAX;
    p->maxGridSize[1] = p->maxGridSize[2] = MAX_GRID_HEIGHT;
    p->regsPerBlock = p->regsPerMultiprocessor = REGISTERS;
    p->sharedMemPerBlock = 48 << 10;
    p->sharedMemPerBlockOptin = max_shared_bytes();
    p->sharedMemPerMultiprocessor = setting("SHARED_BYTES");
    return cudaSuccess;
}

static CUresult missing_driver_function() { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
    void* found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : (void*)missing_driver_function;
    return give(result, cudaDriverEntryPointSuccess);
}

// Kernels that nvcc has compiled, such as torch's.

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterVar)

API void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}

API void __cudaRegisterFunction(void**, const char* host_function, char*, const char* name) {
    LOCKED;
    card().kernel_names[host_function] = name;
}

static thread_local cudaLaunchConfig_t pushed;

API int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pushed = {grid, block, shared, stream};
    return cudaSuccess;
}

API int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    *grid = pushed.gridDim, *block = pushed.blockDim, *shared = pushed.dynamicSmemBytes;
    return give(stream, pushed.stream);
}

API int __cudaGetKernel(const void** kernel, const void* function) { return give(kernel, function); }

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**, size_t shared,
                             cudaStream_t stream) {
    LOCKED;
    return launch("torch " + card().kernel_names[function], grid, block, shared, stream);
}

API int __cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                           size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
    return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments,
                            config->dynamicSmemBytes, config->stream);
}

// Memory. The device's has addresses but no pages, so the host crashes if it touches any.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    *total = setting("MIB") * MIB;
    return give(free, *total - card().used);
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
    LOCKED;
    if (cudaError_t error = outside_capture("cudaMalloc")) return error;
    if (card().used + size > setting("MIB") * MIB) return thread.error = cudaErrorMemoryAllocation;
    *pointer = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    card().device[uintptr_t(*pointer)] = size;
    card().peak = std::max(card().peak, card().used += size);
    return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
    LOCKED;
    if (!pointer) return cudaSuccess;
    if (cudaError_t error = outside_capture("cudaFree")) return error;
    const size_t size = card().device.extract(uintptr_t(pointer)).mapped();
    card().used -= size;
    munmap(pointer, size);
    return note("sync cudaFree");
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
    LOCKED;
    if (cudaError_t error = outside_capture("cudaHostAlloc")) return error;
    if (posix_memalign(pointer, 4096, size)) return thread.error = cudaErrorMemoryAllocation;
    card().pinned[uintptr_t(*pointer)] = size;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
    LOCKED;
    card().pinned.erase(uintptr_t(pointer));
    free(pointer);
    return cudaSuccess;
}

static cudaMemoryType type_of(const void* pointer) {
    LOCKED;
    if (card().device.hold(pointer)) return cudaMemoryTypeDevice;
    return card().pinned.hold(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    *attributes = {type_of(pointer), thread.device};
    return cudaSuccess;
}

// Whatever the host reads from the device is zeros.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
    const bool to_host = type_of(to) != cudaMemoryTypeDevice;
    const bool from_host = type_of(from) != cudaMemoryTypeDevice;
    const string copy = to_host ? "download" : from_host ? "upload" : "copy";
    if (thread.is_capturing && (to_host || from_host)) return refuse(copy + " in a capture");
    if (to_host) memset(to, 0, size);
    if (type_of(to) == cudaMemoryTypeUnregistered) note("sync download to pageable memory");
    return enqueue(stream, copy + " " + to_string(size));
}

cudaError_t cudaMemsetAsync(void*, int, size_t size, cudaStream_t stream) {
    return enqueue(stream, "memset " + to_string(size));
}

// Streams and events. All work is done as soon as it is enqueued.

SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaStreamQuery)

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    LOCKED;
    if (card().is_captured(stream)) card().captured_events[event] = stream;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, 0);
}

// By waiting for a captured event, a stream forks from the capture, or the capture joins it again.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    LOCKED;
    const auto found = card().captured_events.find(event);
    if (found == card().captured_events.end()) return cudaSuccess;
    if (stream != card().captured_stream) card().forks.try_emplace(stream, false);
    else if (found->second != stream) {
        card().forks[found->second] = false;
        card().capture->nodes.push_back("join");
    }
    return cudaSuccess;
}

template <class Handle>
static cudaError_t new_handle(Handle* handle) {
    LOCKED;
    return give(handle, 16 * ++card().handles);
}

static cudaError_t synchronize(const string& what) {
    return thread.is_capturing ? refuse("a sync in a capture") : note("sync " + what);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned, int) { return new_handle(s); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return new_handle(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return new_handle(event); }
cudaError_t cudaEventQuery(cudaEvent_t) { return outside_capture("cudaEventQuery"); }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return give(ms, 1); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return synchronize("event"); }
cudaError_t cudaDeviceSynchronize() { return synchronize("device"); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    const bool is_beside_capture =
        thread.is_capturing && !thread.is_restricted() && stream != card().captured_stream;
    return is_beside_capture ? cudaSuccess : synchronize("stream");
}

// Graphs.

SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(*mode, thread.mode);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    LOCKED;
    card().capture = new Graph;
    card().captured_stream = stream;
    ++card().captures;
    thread.is_capturing = true;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
    LOCKED;
    give(graph, card().capture);
    card().capture = nullptr;
    thread.is_capturing = false;
    card().captured_events.clear();
    for (const auto& [stream, has_work] : std::exchange(card().forks, {}))
        if (has_work) return refuse("a capture with work on a stream that it has not joined");
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    LOCKED;
    const bool is_active = card().is_captured(stream);
    return give(status, is_active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData**, size_t* num_dependencies) {
    give(id, card().captures);
    give(graph, card().capture);
    give(dependencies, nullptr);
    give(num_dependencies, 0);
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    return give(count, ((Graph*)graph)->nodes.size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
    return give(executable, graph);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
    LOCKED;
    const Graph& graph = *(Graph*)executable;
    note("replay");
    for (const string& node : graph.nodes) note(node);
    card().replayed_pointers.insert(graph.pointers.begin(), graph.pointers.end());
    for (uintptr_t pointer : graph.pointers)
        if (!card().device.hold((void*)pointer)) return refuse("a graph that uses freed memory");
    return cudaSuccess;
}

// cuBLAS, which only `lockstep check` calls, to compare with.

SUCCEEDS(cublasCreate_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGemmEx)
