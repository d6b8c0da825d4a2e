// What the matmul kernels share. Each computes one tile: a few rows by two vectors of a panel's outputs.
#pragma once
#include "kernels.h"

enum { TILE_ROWS = LANES == 8 ? 5 : 12 };  // The most rows whose sums fit in registers.
enum { STRIPS = PANEL / (2 * LANES) };     // The number of tiles across a panel.
enum { LINE = 64 };                        // The bytes in a line of the CPU's cache.

typedef struct {
    const uint8_t *panel, *ahead;
    int64_t advance;  // The bytes by which `ahead` moves for each cache line of the panel.
    int64_t row, strip;
} Tile;

INLINE void prefetch(Tile *tile, const int lines, const int rows) {
    UNROLLED for (int line = 0; line < lines; line++) {
        tile->ahead += tile->advance;
        if (STRIPS == 1 && rows <= TILE_ROWS / 2) __builtin_prefetch(tile->ahead, 0, 3);
        else __builtin_prefetch(tile->ahead, 0, 2);  // A whole panel ahead would not fit L1.
    }
}

INLINE void add_scaled_sums(float *totals, Integers sums, Floats scales) {
    store(totals, multiply_add(to_floats(sums), scales, load(totals)));
}

// The totals live in memory, which keeps the registers free for the integer sums.
INLINE void spill(void *totals) { __asm__("" : : "r"(totals) : "memory"); }
