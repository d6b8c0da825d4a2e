// A tile of int8 weights on Intel's AMX. It takes a whole panel, and gives the same bits as `tile_int8.h`.
#pragma once
#include "tile.h"

enum { AMX_ROWS = 16, AMX_MIN_ROWS = 6 };  // With fewer rows, memory bandwidth is the limit anyway.

#ifndef TILE_LOAD  // The tests define these in plain C. gcc 12's intrinsics do not declare the memory they use.
#define TILE_CONFIGURE(at) __asm__ volatile("ldtilecfg (%0)" : : "r"(at) : "memory")
#define TILE_RELEASE() __asm__ volatile("tilerelease")
#define TILE_ZERO(t) __asm__ volatile("tilezero %%tmm" #t : :)
#define TILE_LOAD(t, at, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #t : : "r"(at), "r"((int64_t)(stride)) : "memory")
#define TILE_STORE(t, at, stride) \
    __asm__ volatile("tilestored %%tmm" #t ", (%0,%1,1)" : : "r"(at), "r"((int64_t)(stride)) : "memory")
#define TILE_MULTIPLY(sums, levels, weights) \
    __asm__ volatile("tdpbsud %%tmm" #weights ", %%tmm" #levels ", %%tmm" #sums : :)
#endif

// Registers 0 and 1 hold sums, 2 holds levels, and 3 and 4 hold weights. Each has 16 rows of 64 bytes.
static const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} AMX_SHAPES = {.palette = 1, .row_bytes = {64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16}};

// Each block's sums are scaled while the next block is multiplied.
static void multiply_amx(const Pass *pass, Tile tile, float totals[][PANEL], int rows) {
    const Quantised *x = &pass->quantised;
    _Alignas(64) int32_t sums[2][AMX_ROWS][PANEL];
    for (int64_t block = 0, blocks = CEILING(pass->now->size, BLOCK); block <= blocks; block++) {
        if (block < blocks) {
            const uint8_t *weights = tile.panel + block * BLOCK * PANEL;
            TILE_ZERO(0);
            TILE_ZERO(1);
            TILE_LOAD(2, x->levels + (block * x->pitch + tile.row) * BLOCK, BLOCK);
            TILE_LOAD(3, weights, 4 * PANEL);
            TILE_LOAD(4, weights + 64, 4 * PANEL);
            TILE_MULTIPLY(0, 2, 3);
            TILE_MULTIPLY(1, 2, 4);
            TILE_STORE(0, sums[block % 2][0], 4 * PANEL);
            TILE_STORE(1, sums[block % 2][0] + 16, 4 * PANEL);
            for (int i = 0; i < BLOCK * PANEL / LINE; i++) prefetch(&tile, 1, AMX_ROWS);
        }
        for (int r = 0; block && r < rows; r++) {
            Floats scale = splat(x->scales[(block - 1) * x->pitch + tile.row + r]);
            UNROLLED for (int i = 0; i < PANEL; i += LANES)
                add_scaled_sums(totals[r] + i, load_bytes(sums[(block - 1) % 2][r] + i), scale);
        }
    }
}
