// Divides a matmul into tiles, and runs the kernel for its weights' precision on each.
//
// Weights are stored in panels of interleaved outputs. A vector thus holds four inputs of many outputs, and no
// sum crosses SIMD lanes. A row's result does not depend on the other rows of the batch.
#include "tile_fp16.h"
#include "tile_int4.h"
#include "tile_int8.h"
#ifdef __AMX_INT8__
#include "tile_amx.h"
#endif

enum { MAX_ROWS = 16 };
enum { LOOKAHEAD = 4096 };  // The prefetch distance in bytes, when a panel is a single tile.

typedef void Kernel(const Pass *pass, Tile tile, float totals[][PANEL], int rows);
typedef struct { Kernel *kernel; int64_t rows, strips, panel_bytes; } Tiling;

// Each number of rows gets its own copy of the kernel, with its sums in registers.
#define ROWS(kernel, most, n) case n: if (n <= most) kernel(pass, tile, totals, MIN(n, most)); break;
#define FOR_ANY_ROWS(name, kernel, most)                                                             \
    static void name(const Pass *pass, Tile tile, float totals[][PANEL], int rows) {                 \
        switch (rows) {                                                                              \
            ROWS(kernel, most, 1) ROWS(kernel, most, 2) ROWS(kernel, most, 3) ROWS(kernel, most, 4)  \
            ROWS(kernel, most, 5) ROWS(kernel, most, 6) ROWS(kernel, most, 7) ROWS(kernel, most, 8)  \
            ROWS(kernel, most, 9) ROWS(kernel, most, 10) ROWS(kernel, most, 11) ROWS(kernel, most, 12) \
        }                                                                                            \
    }
FOR_ANY_ROWS(int8_kernel, multiply_int8, TILE_ROWS)
FOR_ANY_ROWS(int4_kernel, multiply_int4, INT4_ROWS)
FOR_ANY_ROWS(fp16_kernel, multiply_fp16, TILE_ROWS)

// Writes a panel's totals to one row of the result. Only int8 has scales left to apply.
static void write_row(float *out, const float *totals, const float *scales, int64_t count) {
    if (!scales) memcpy(out, totals, count * sizeof(float));
    else if (count < PANEL) for (int i = 0; i < count; i++) out[i] = totals[i] * scales[i];
    else UNROLLED for (int i = 0; i < PANEL; i += LANES) store(out + i, load(totals + i) * load(scales + i));
}

// Each tile of a panel prefetches a part of the next panel, so that memory reads overlap with arithmetic.
static void run_tiles(const Pass *pass, int64_t panel, Tiling tiling) {
    const Instruction *op = pass->now;
    const int64_t is_int8 = op->code == MATMUL, column = panel * PANEL, bytes = tiling.panel_bytes;
    const int64_t bands = CEILING(pass->rows, tiling.rows), tiles = bands * tiling.strips;
    const float *scales = is_int8 ? (const float *)at(pass, op->b, 0) + pass->expert * op->width + column : NULL;
    Tile tile = {.advance = CEILING(LINE, tiles)};
    tile.panel = (const uint8_t *)at(pass, op->a, 0) + (pass->expert * CEILING(op->width, PANEL) + panel) * bytes;
    tile.ahead = tile.panel + (tiles == 1 ? LOOKAHEAD : bytes);
    for (int64_t band = 0; band < bands; band++) {
        int rows = CEILING((int)(pass->rows - tile.row), (int)(bands - band));
        _Alignas(LINE) float totals[MAX_ROWS][PANEL];
        for (int r = 0; r < rows; r++) {  // Even times 0, the row's sum carries a NaN through.
            Floats offset = splat(-WEIGHT_OFFSET * is_int8 * pass->quantised.sums[tile.row + r]);
            UNROLLED for (int i = 0; i < PANEL; i += LANES) store(totals[r] + i, offset);
        }
        for (tile.strip = 0; tile.strip < tiling.strips; tile.strip++, tile.ahead += bytes / LINE * tile.advance)
            tiling.kernel(pass, tile, totals, rows);
        for (int r = 0; r < rows; r++, tile.row++)
            write_row((float *)at(pass, op->out, tile.row) + column, totals[r], scales, MIN(PANEL, op->width - column));
    }
}

static void run_panel(const Pass *pass, int64_t panel, int thread) {
    (void)thread;
    const int64_t inputs = pass->now->size, int8_bytes = CEILING(inputs, BLOCK) * BLOCK * PANEL;
    if (pass->now->code == MATMUL_FP16) {
        run_tiles(pass, panel, (Tiling){fp16_kernel, TILE_ROWS, STRIPS, inputs * PANEL * sizeof(Half)});
    } else if (pass->now->code == MATMUL_INT4) {
        run_tiles(pass, panel, (Tiling){int4_kernel, INT4_ROWS, STRIPS, inputs / GROUP * GROUP_BYTES});
#ifdef __AMX_INT8__
    } else if (pass->rows >= AMX_MIN_ROWS) {
        TILE_CONFIGURE(&AMX_SHAPES);
        run_tiles(pass, panel, (Tiling){multiply_amx, AMX_ROWS, 1, int8_bytes});
        TILE_RELEASE();
#endif
    } else {
        run_tiles(pass, panel, (Tiling){int8_kernel, TILE_ROWS, STRIPS, int8_bytes});
    }
}

void run_matmul(const Pass *pass) { parallel_for(pass, run_panel, CEILING(pass->now->width, PANEL)); }
