// The Python face of the CPU kernels. setup.py builds it once for each instruction set.
//
// Tensors arrive as addresses, so nothing here depends on torch. The native back end owns the
// shapes and types, and is the only caller.
#include <Python.h>

#include <new>
#include <tuple>
#include <utility>

#include "attention.h"
#include "mla_attention.h"
#include "gemm.h"
#include "recurrent.h"
#include "hyper_connections.h"

namespace {

template <class T>
T unbox(PyObject* object) {
    if constexpr (std::is_pointer_v<T>) return static_cast<T>(PyLong_AsVoidPtr(object));
    else if constexpr (std::is_floating_point_v<T>) return T(PyFloat_AsDouble(object));
    else return T(PyLong_AsLongLong(object));
}

template <class... Args, size_t... I>
PyObject* call(void (*kernel)(Args...), PyObject* const* objects, std::index_sequence<I...>) {
    std::tuple<Args...> arguments{unbox<Args>(objects[I])...};
    if (PyErr_Occurred()) return nullptr;
    bool exhausted = false;
    Py_BEGIN_ALLOW_THREADS
    try {
        std::apply(kernel, arguments);
    } catch (const std::bad_alloc&) {
        exhausted = true;
    }
    Py_END_ALLOW_THREADS
    return exhausted ? PyErr_NoMemory() : Py_BuildValue("");
}

template <class... Args>
PyObject* call(void (*kernel)(Args...), PyObject* const* objects, Py_ssize_t count) {
    if (count != sizeof...(Args))
        return PyErr_Format(PyExc_TypeError, "expected %zu arguments, got %zd", sizeof...(Args), count);
    return call(kernel, objects, std::index_sequence_for<Args...>{});
}

template <auto kernel>
PyObject* bound(PyObject*, PyObject* const* objects, Py_ssize_t count) {
    return call(kernel, objects, count);
}

void set_threads(i64 threads) { pool().resize(threads); }

// The instruction sets that this processor runs, best first.
PyObject* supported(PyObject*, PyObject*) {
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // So F16C too.
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512dq");
    if (avx512 && __builtin_cpu_supports("avx512bf16"))
        return Py_BuildValue("(ssss)", "avx512bf16", "avx512", "avx2", "portable");
    if (avx512) return Py_BuildValue("(sss)", "avx512", "avx2", "portable");
    if (avx2) return Py_BuildValue("(ss)", "avx2", "portable");
#endif
    return Py_BuildValue("(s)", "portable");
}

#define NAMED(name, kernel) {name, (PyCFunction)(void (*)())bound<kernel>, METH_FASTCALL, nullptr}
#define PLAIN(kernel) NAMED(#kernel, kernel)
#define TYPED(kernel) NAMED(#kernel "_bfloat16", kernel<bf16>), NAMED(#kernel "_float32", kernel<float>)

PyMethodDef methods[] = {
    TYPED(pack),     TYPED(linear),           TYPED(gated),  TYPED(experts),
    TYPED(add_norm), TYPED(rotate_and_store), TYPED(attend), PLAIN(route),
    PLAIN(best),     PLAIN(fingerprint),      TYPED(gate),   TYPED(gated_norm),
    PLAIN(convolve), PLAIN(pack_coded),       TYPED(turn),   TYPED(diagonal),
    TYPED(compress), TYPED(attend_latent),    PLAIN(keep),   TYPED(choose),
    TYPED(connect),  PLAIN(set_threads),      PLAIN(judge),  PLAIN(token_of),
    NAMED("scan_float32", scan<float>),       NAMED("scan_float16", scan<f16>),
    {"supported", supported, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cpu_kernels", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC INIT_FUNCTION() { return PyModule_Create(&definition); }
