// AMX's instructions in plain C++, as Intel's manual describes them, for csrc/amx.h. It aborts
// where the processor would fault.
#include <cstdlib>

struct EmulatedTile {
    int rows = 0, row_bytes = 0;
    uint8_t bytes[16][64];
};
inline thread_local EmulatedTile emulated_tiles[8];

[[gnu::visibility("default")]] bool tiles_were_used;  // Tests read and clear it.

inline void require(bool condition) {
    if (!condition) std::abort();
}

inline bool request_amx() { return true; }

inline void configure_tiles(const TileConfig& config) {
    static_assert(sizeof config == 64);
    tiles_were_used = true;
    const uint8_t* raw = reinterpret_cast<const uint8_t*>(&config);
    require(raw[0] == 1);
    for (int at = 1; at < 64; ++at)
        if (at < 16 || (at >= 32 && at < 48) || at >= 56) require(raw[at] == 0);
    for (int tile = 0; tile < 8; ++tile) {
        const int rows = raw[48 + tile], row_bytes = load<uint16_t>(raw + 16 + 2 * tile);
        require(rows <= 16 && row_bytes <= 64 && !rows == !row_bytes);
        emulated_tiles[tile] = {rows, row_bytes, {}};
    }
}

inline void release_tiles() {
    for (EmulatedTile& tile : emulated_tiles) tile.rows = tile.row_bytes = 0;
}

inline EmulatedTile& configured(int index) {
    require(emulated_tiles[index].rows && emulated_tiles[index].row_bytes % 4 == 0);
    return emulated_tiles[index];
}

template <int TILE>
void load_tile(const void* from, i64 stride) {
    EmulatedTile& tile = configured(TILE);
    for (int row = 0; row < tile.rows; ++row)
        std::memcpy(tile.bytes[row], (const char*)from + row * stride, tile.row_bytes);
}

template <int TILE>
void store_tile(void* to, i64 stride) {
    const EmulatedTile& tile = configured(TILE);
    for (int row = 0; row < tile.rows; ++row)
        std::memcpy((char*)to + row * stride, tile.bytes[row], tile.row_bytes);
}

// TDPBSUD or TDPBF16PS. The second sums the even inputs and the odd ones apart.
template <bool INTEGER, int C, int A, int B>
void multiply_tiles() {
    static_assert(C != A && C != B && A != B);
    EmulatedTile &c = configured(C), &a = configured(A), &b = configured(B);
    require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
    for (int m = 0; m < c.rows; ++m)
        for (int n = 0; n < c.row_bytes; n += 4) {
            uint8_t* sum = c.bytes[m] + n;
            if constexpr (INTEGER) {
                int32_t total = load<int32_t>(sum);
                for (int i = 0; i < a.row_bytes; ++i)
                    total += int8_t(a.bytes[m][i]) * b.bytes[i / 4][n + i % 4];
                store(sum, total);
            } else {
                float totals[2] = {};
                for (int i = 0; i < a.row_bytes; i += 2)
                    totals[i / 2 % 2] += to_float(load<bf16>(a.bytes[m] + i)) *
                                         to_float(load<bf16>(b.bytes[i / 4] + n + i % 4));
                store(sum, load<float>(sum) + (totals[0] + totals[1]));
            }
        }
}
