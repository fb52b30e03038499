// Checks the cheap operations, such as norms and activations, by computing them twice.
#pragma once

#include "alarm.h"
#include "callback.h"
#include "thread_pool.h"

struct FirstResults;  // A workspace tag.

// Flips a glitch's bits if its turn has come. See `AlarmWord.GLITCH_MATRIX`.
inline NO_INLINE void strike_in_turn(const Alarm alarm, char* results, i64 bytes) {
    AlarmWords& words = *alarm.words;
    if (words.glitch_matrix != CHEAP_RESULT) return;
    if (__atomic_fetch_sub(&words.glitch_row, 1, __ATOMIC_RELAXED)) return;
    const i64 at = words.glitch_column * 4 % bytes;
    for (i64 i = 0; i < 4; ++i) results[(at + i) % bytes] ^= words.glitch_bits >> 8 * i;
}

// memcmp's loads are wider than some of the stores just before it, and would wait for the cache.
INLINE bool have_same_bytes(const char* a, const char* b, i64 bytes) {
    typedef uint64_t Pair __attribute__((vector_size(16)));
    Pair differences = {};
    i64 i = 0;
    for (; i + 64 <= bytes; i += 64)
        UNROLL for (int at = 0; at < 64; at += 16)
            differences |= load<Pair>(a + i + at) ^ load<Pair>(b + i + at);
    for (; i + 4 <= bytes; i += 4)
        if (load<uint32_t>(a + i) != load<uint32_t>(b + i)) return false;
    for (; i < bytes; ++i)
        if (a[i] != b[i]) return false;
    return !(differences[0] | differences[1]);
}

// Whether some values of type F differ only where both are NaN, whose bits mean nothing.
template <class F>
NO_INLINE bool differ_in_nan_alone(const char* a, const char* b, i64 bytes) {
    for (i64 i = 0; i < bytes; i += sizeof(F))
        if (std::memcmp(a + i, b + i, sizeof(F)) &&
            !(std::isnan(load<F>(a + i)) && std::isnan(load<F>(b + i))))
            return false;
    return true;
}

// A type narrower than float has only one NaN. The structs that are judged hold floats.
template <class T>
using Judged = std::conditional_t<(sizeof(T) < 4), char,
                                  std::conditional_t<std::is_same_v<T, double>, double, float>>;

// Applies any glitch to the second results, and raises the alarm if they are not the first.
template <class F>
NO_INLINE void judge(const Alarm alarm, i64 row, const char* first, char* second, i64 bytes) {
    if (__builtin_expect(alarm.words->glitch_bits, 0)) strike_in_turn(alarm, second, bytes);
    if (__builtin_expect(!have_same_bytes(first, second, bytes), 0))
        if (std::is_integral_v<F> || !differ_in_nan_alone<F>(first, second, bytes))
            alarm.raise(row);
}

template <class F>
NO_INLINE void run_twice(const Alarm alarm, i64 row, char* out, i64 bytes,
                         const Callback<void, void*> compute) {
    if (!alarm || !bytes) return compute(out);
    alignas(64) char small[1024], tiny[128];
    char* first = bytes > i64(sizeof small) ? workspace<char, FirstResults>(bytes) : small;
    // To read a tiny result back from `out` would be to wait for its cache line.
    char* second = bytes > i64(sizeof tiny) ? out : tiny;
    compute(first);
    compute(second);
    judge<F>(alarm, row, first, second, bytes);
    if (second != out) std::memcpy(out, second, bytes);
}

// Has compute(to) write `count` values to `out`. With an alarm it first writes them elsewhere, and
// other bits there raise the alarm for `row`. So `compute` may read `out`, but must write all of
// `to` and change none of its inputs. It may not call this function.
template <class T, class Compute>
INLINE void twice(const Alarm alarm, i64 row, T* out, i64 count, const Compute& compute) {
    run_twice<Judged<T>>(alarm, row, reinterpret_cast<char*>(out), count * sizeof(T),
                         [&](void* to) { compute(static_cast<T*>(to)); });
}

// Does what `twice` does for a few vectors of T, which stay in registers. compute(to) fills such an
// array from memory.
template <class T, class V, int N, class Compute>
INLINE void twice_in_registers(const Alarm alarm, i64 row, V (&out)[N], const Compute& compute) {
    if (!alarm) return compute(out);
    V first[N];
    compute(first);
    forget_memory();
    compute(out);
    using Bits = std::conditional_t<sizeof(V) == sizeof(Words), Words, Halves>;
    Bits differences = {};
    UNROLL for (int i = 0; i < N; ++i) differences |= (Bits)first[i] ^ (Bits)out[i];
    if (__builtin_expect(is_zero(differences) && !alarm.words->glitch_bits, 1)) return;
    V copies[2][N];  // Only these have their address taken.
    UNROLL for (int i = 0; i < N; ++i) copies[0][i] = first[i], copies[1][i] = out[i];
    judge<Judged<T>>(alarm, row, (const char*)copies[0], (char*)copies[1], sizeof first);
    UNROLL for (int i = 0; i < N; ++i) out[i] = copies[1][i];
}

// Writes `count` results times `factor`.
template <class T>
NO_INLINE void write_scaled(T* out, const float* results, i64 count, float factor,
                            const Alarm alarm, i64 row) {
    for (i64 i = 0; i < count; i += LANES) {
        Narrowed<T> scaled[1];
        twice_in_registers<T>(alarm, row, scaled, [=](auto& to) ALWAYS_INLINE {
            to[0] = narrowed<T>(load_masked(results + i, count - i) * factor);
        });
        store_lanes(out + i, scaled[0], count - i);
    }
}
