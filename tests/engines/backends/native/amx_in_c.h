// AMX's tile instructions in plain C, so that any x86 processor can test the kernel that uses them.
#define _GNU_SOURCE
#include <assert.h>
#include <stdint.h>
#include <string.h>

#define __AMX_INT8__ 1
static __thread uint8_t registers[8][16][64], shapes[64];
__attribute__((weak, visibility("default"))) int64_t tile_multiplies;

// Checks that a register is configured with 16 rows of 64 bytes, at the offsets that Intel's manual gives.
static inline uint8_t (*configured(int t))[64] {
    assert(shapes[0] == 1 && shapes[16 + 2 * t] == 64 && shapes[17 + 2 * t] == 0 && shapes[48 + t] == 16);
    return registers[t];
}

static inline void tile_multiply(uint8_t (*sums)[64], uint8_t (*with_sign)[64], uint8_t (*without)[64]) {
    tile_multiplies = 1;
    for (int m = 0; m < 16; m++) {
        int32_t row[16];
        memcpy(row, sums[m], 64);
        for (int k = 0; k < 64; k++)
            for (int n = 0; n < 16; n++) row[n] += (int8_t)with_sign[m][k] * without[k / 4][4 * n + k % 4];
        memcpy(sums[m], row, 64);
    }
}

#define TILE_CONFIGURE(at) memcpy(shapes, at, 64)
#define TILE_RELEASE() memset(shapes, 0, 64)
#define TILE_ZERO(t) memset(configured(t), 0, 1024)
#define TILE_LOAD(t, at, stride) \
    for (int row = 0; row < 16; row++) memcpy(configured(t)[row], (const char *)(at) + row * (stride), 64)
#define TILE_STORE(t, at, stride) \
    for (int row = 0; row < 16; row++) memcpy((char *)(at) + row * (stride), configured(t)[row], 64)
#define TILE_MULTIPLY(sums, levels, weights) tile_multiply(configured(sums), configured(levels), configured(weights))
