// The Python bindings of the CPU kernels. setup.py builds them once for each instruction set.
//
// Tensors arrive as addresses, so nothing here depends on torch. Nothing is checked either: the
// only callers, ops.py and mla.py, are responsible for shapes and dtypes.
#include <Python.h>

#include <functional>
#include <new>
#include <tuple>
#include <utility>

#include "attention.h"
#include "causal_conv.h"
#include "evidence.h"
#include "experts.h"
#include "gemm.h"
#include "hyper_connections.h"
#include "mla_attention.h"
#include "mla_indexer.h"
#include "output_sums.h"
#include "recurrent.h"
#include "ring.h"
#include "routing.h"
#include "rowwise.h"
#include "sampling.h"
#include "shards.h"
#include "verify.h"

namespace {

template <class T>
T unbox(PyObject* object) {
    if constexpr (std::is_pointer_v<T>) return static_cast<T>(PyLong_AsVoidPtr(object));
    else if constexpr (std::is_floating_point_v<T>) return T(PyFloat_AsDouble(object));
    else return T(PyLong_AsLongLong(object));
}

// Kernels with their arguments, which run one after the other with no Python between them.
using Program = std::vector<std::function<void()>>;
thread_local Program* being_bound = nullptr;

PyObject* run_without_gil(const Callback<void> work) {
    bool out_of_memory = false;
    Py_BEGIN_ALLOW_THREADS
    try {
        work();
    } catch (const std::bad_alloc&) {
        out_of_memory = true;
    }
    Py_END_ALLOW_THREADS
    return out_of_memory ? PyErr_NoMemory() : Py_BuildValue("");
}

// Converts the Python arguments to the kernel's parameter types, and runs it, or else binds it.
template <class... Args, size_t... I>
PyObject* call(void (*kernel)(Args...), PyObject* const* objects, std::index_sequence<I...>) {
    std::tuple<Args...> arguments{unbox<Args>(objects[I])...};
    if (PyErr_Occurred()) return nullptr;
    auto work = [=] { std::apply(kernel, arguments); };
    if (!being_bound) return run_without_gil(work);
    being_bound->push_back(work);
    return Py_BuildValue("");
}

Program* program_in(PyObject* capsule) {
    return static_cast<Program*>(PyCapsule_GetPointer(capsule, nullptr));
}

// Calls a Python function, and returns as a program the kernels that it would have run.
PyObject* bind(PyObject*, PyObject* function) {
    auto destroy = [](PyObject* capsule) { delete program_in(capsule); };
    PyObject* capsule = PyCapsule_New(being_bound = new Program, nullptr, destroy);
    PyObject* result = capsule ? PyObject_CallNoArgs(function) : nullptr;
    being_bound = nullptr;
    Py_XDECREF(result ? result : capsule);
    return result ? capsule : nullptr;
}

PyObject* run_program(PyObject*, PyObject* capsule) {
    const Program* program = program_in(capsule);
    if (!program) return nullptr;
    return run_without_gil([=] {
        for (const auto& kernel : *program) kernel();
    });
}

template <class... Args>
PyObject* call(void (*kernel)(Args...), PyObject* const* objects, Py_ssize_t count) {
    if (count != sizeof...(Args))
        return PyErr_Format(PyExc_TypeError, "expected %zu arguments, got %zd", sizeof...(Args),
                            count);
    return call(kernel, objects, std::index_sequence_for<Args...>{});
}

template <auto kernel>
PyObject* binding(PyObject*, PyObject* const* objects, Py_ssize_t count) {
    return call(kernel, objects, count);
}

// By this ops.py knows the kernels that take the back end's `Guards` first.
template <class First, class... Args>
constexpr const char* docstring(void (*)(First, Args...)) {
    return std::is_same_v<First, Guards*> ? "guarded" : nullptr;
}

void set_threads(i64 threads) { pool().resize(threads); }

// With this, one processor can also test the instructions that others use.
void allow_vnni(bool allowed) { use_vnni() = allowed && has_vnni(); }

// The `amx` variant is the AVX-512 BF16 build, with this turned on.
void allow_amx(bool allowed) { use_amx() = allowed && request_amx(); }

#if defined(BUILT_WITH_AMX)
void set_amx_break_even(i64 group_size, i64 rows) { amx_break_even[group_size] = rows; }
#endif

// Returns the names of the instruction sets that this processor supports, fastest first.
PyObject* supported(PyObject*, PyObject*) {
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA also has F16C.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512dq");
    if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") &&
        __builtin_cpu_supports("avx512vnni")) {
        if (request_amx())
            return Py_BuildValue("(sssss)", "amx", "avx512bf16", "avx512", "avx2", "portable");
        return Py_BuildValue("(ssss)", "avx512bf16", "avx512", "avx2", "portable");
    }
    if (avx512) return Py_BuildValue("(sss)", "avx512", "avx2", "portable");
    if (avx2) return Py_BuildValue("(ss)", "avx2", "portable");
#endif
    return Py_BuildValue("(s)", "portable");
}

// A TYPED kernel is exported once for each model dtype, with the dtype's name as a suffix.
#define NAMED(name, kernel) \
    {name, (PyCFunction)(void (*)())binding<kernel>, METH_FASTCALL, docstring(kernel)}
#define PLAIN(kernel) NAMED(#kernel, kernel)
#define TYPED(kernel) \
    NAMED(#kernel "_bfloat16", kernel<bf16>), NAMED(#kernel "_float32", kernel<float>)

PyMethodDef methods[] = {
    TYPED(pack),
    TYPED(sum_outputs),
    TYPED(linear),
    TYPED(gate_up),
    TYPED(batched_gemm),
    TYPED(experts),
    TYPED(weigh_outputs),
    TYPED(add_norm),
    TYPED(sigmoid_gate),
    TYPED(gated_norm),
    TYPED(store_kv),
    TYPED(attend),
    TYPED(norm_and_rope),
    TYPED(store_entries),
    TYPED(compress),
    TYPED(select_entries),
    TYPED(mla_attend),
    TYPED(hyper_connect),
    TYPED(fingerprint),
    PLAIN(set_threads),
    PLAIN(allow_vnni),
    PLAIN(allow_amx),
#if defined(BUILT_WITH_AMX)
    PLAIN(set_amx_break_even),
#endif
    PLAIN(pack_quantized),
    PLAIN(route),
    PLAIN(pack_shard),
    PLAIN(unpack_shards),
    PLAIN(local_argmax),
    PLAIN(global_argmax),
    PLAIN(accept_drafts),
    PLAIN(checksum),
    PLAIN(check_rows),
    PLAIN(compare),
    PLAIN(new_guards),
    PLAIN(delete_guards),
    PLAIN(end_guards),
    PLAIN(guard_buffers),
    PLAIN(release_rows),
    PLAIN(guard_rows),
    PLAIN(sum_by_sequence),
    PLAIN(process_logits),
    PLAIN(sample),
    PLAIN(temper),
    PLAIN(score_tokens),
    PLAIN(scale_columns),
    PLAIN(update_ring),
    PLAIN(causal_conv),
    NAMED("recurrent_scan_fp32_state", recurrent_scan<float>),
    NAMED("recurrent_scan_fp16_state", recurrent_scan<f16>),
    {"bind", bind, METH_O, nullptr},
    {"run_program", run_program, METH_O, nullptr},
    {"supported", supported, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cpu_kernels", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC INIT_FUNCTION() { return PyModule_Create(&definition); }
