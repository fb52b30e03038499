// The CUDA driver, as far as Triton and the kernels that torch compiles at run time use it.
#include <cstring>

#include "card.h"

template <class T, class Value>
static CUresult give(T* result, Value value) {
    *result = T(value);
    return CUDA_SUCCESS;
}

constexpr uintptr_t HANDLE = 16;

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)

CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "refused"); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, HANDLE); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return give(value, 0); }
CUresult cuDeviceGet(CUdevice* device, int number) { return give(device, number); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, HANDLE); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return give(module, HANDLE); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
    give(flags, 0);
    return give(is_active, device == thread.device);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
    return give(value, attribute(which));
}

// A function's handle is its name.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
    note(string("load ") + name);
    return give(function, strdup(name));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
    return give(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0);
}

// Triton asks this of every tensor that it passes to a kernel.
CUresult cuPointerGetAttribute(void* result, CUpointer_attribute, CUdeviceptr pointer) {
    LOCKED;
    if (!card().device.hold((void*)pointer)) return CUDA_ERROR_INVALID_VALUE;
    if (thread.is_capturing) card().capture->pointers.push_back(pointer);
    return give((CUdeviceptr*)result, pointer);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
    const dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ), block(config->blockDimX);
    const string kernel = string("triton ") + (char*)function;
    return CUresult(launch(kernel, grid, block, config->sharedMemBytes, config->hStream));
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void**, void**) {
    const dim3 grid(grid_x, grid_y, grid_z), block(block_x, block_y, block_z);
    return CUresult(launch(string("torch ") + (char*)function, grid, block, shared, stream));
}
