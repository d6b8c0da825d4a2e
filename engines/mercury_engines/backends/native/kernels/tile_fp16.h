// A tile of fp16 weights, stored as [inputs][PANEL], for the few matmuls that `mercury optimize` leaves
// unquantised. It reads the inputs as they are, neither rotated nor rounded.
#pragma once
#include "tile.h"

INLINE void multiply_fp16(const Pass *pass, Tile tile, float totals[][PANEL], const int rows) {
    const float *inputs[TILE_ROWS];
    const Half *weights = (const Half *)tile.panel + tile.strip * 2 * LANES;
    Floats sums[TILE_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++)
        inputs[r] = at(pass, pass->now->b, tile.row + r), sums[r][0] = sums[r][1] = splat(0);
    for (int64_t i = 0; i < pass->now->size; i++, weights += PANEL) {
        prefetch(&tile, 1, rows);
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < 2; v++)
            sums[r][v] = multiply_add(load_halves(weights + v * LANES), splat(inputs[r][i]), sums[r][v]);
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < 2; v++)
        store(totals[r] + (2 * tile.strip + v) * LANES, sums[r][v]);
}
