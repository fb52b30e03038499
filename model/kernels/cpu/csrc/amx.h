// Intel's matrix instructions (AMX), which only the AVX-512 BF16 build uses.
//
// There are eight tile registers. Tiles 0 to 3 hold the sums of 16 rows by a panel's 64 columns.
// Tile 4 holds the rows' inputs, and tiles 5 and 6 take turns to hold 16 columns of weights.
#pragma once

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "simd.h"

constexpr int AMX_ROWS = 16, AMX_ROW_BYTES = 64;

// The operand of LDTILECFG.
struct alignas(64) TileConfig {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};

    // One product takes `input_bytes` from each row of inputs, and a line for every four of those.
    explicit TileConfig(int input_bytes) {
        for (int tile = 0; tile < 7; ++tile) {
            row_bytes[tile] = tile == 4 ? input_bytes : AMX_ROW_BYTES;
            rows[tile] = tile > 4 ? input_bytes / 4 : AMX_ROWS;
        }
    }
};

inline bool& use_amx() {
    static bool wanted = false;
    return wanted;
}

#if defined(AMX_EMULATOR)
// The tests supply the instructions in plain C++, so that any processor can run this code.
#include AMX_EMULATOR
#define BUILT_WITH_AMX 1
#else

// Returns whether the processor has AMX, and Linux lets this process use it.
inline bool request_amx() {
#if defined(__x86_64__) && defined(__linux__)
    constexpr unsigned BF16_TILE_INT8 = 1 << 22 | 1 << 24 | 1 << 25;
    constexpr int ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
    unsigned features, others;
    return __get_cpuid_count(7, 0, &others, &others, &others, &features) &&
           (features & BF16_TILE_INT8) == BF16_TILE_INT8 &&
           syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
#else
    return false;
#endif
}

#if defined(__AVX512BF16__)
#define BUILT_WITH_AMX 1

// These are assembly because GCC's intrinsics do not tell the compiler what memory they read.
INLINE void configure_tiles(const TileConfig& config) {
    asm volatile("ldtilecfg %0" : : "m"(config));
}

INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int TILE>
INLINE void load_tile(const void* from, i64 stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(TILE) : "memory");
}

template <int TILE>
INLINE void store_tile(void* to, i64 stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(TILE) : "memory");
}

// Adds the product of the inputs and the weights to the sums. Integer inputs are signed, and
// integer weights unsigned.
template <bool INTEGER, int SUMS, int INPUTS, int WEIGHTS>
INLINE void multiply_tiles() {
    if constexpr (INTEGER)
        asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
                     :
                     : "i"(SUMS), "i"(INPUTS), "i"(WEIGHTS));
    else
        asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                     :
                     : "i"(SUMS), "i"(INPUTS), "i"(WEIGHTS));
}
#endif
#endif
