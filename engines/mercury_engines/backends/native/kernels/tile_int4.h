// A tile of int4 weights. Each group of inputs is stored as bytes [GROUP / 8][PANEL][4] and then PANEL fp16
// scales. The low halves of four bytes hold four inputs, plus 8, and the high halves hold the next four.
#pragma once
#include "tile.h"

enum { GROUP_BYTES = GROUP * PANEL / 2 + 2 * PANEL };
enum { INT4_ROWS = LANES == 8 ? 4 : TILE_ROWS };  // Unpacking needs registers too.

INLINE void multiply_int4(const Pass *pass, Tile tile, float totals[][PANEL], const int rows) {
    const Quantised *x = &pass->quantised;
    const uint8_t *group = tile.panel;
    for (int64_t input = 0; input < pass->now->size; input += GROUP, group += GROUP_BYTES) {
        int64_t slot = input / BLOCK * x->pitch + tile.row, part = input % BLOCK / GROUP;
        const int8_t *levels = x->levels + slot * BLOCK + part * GROUP;
        Integers sums[TILE_ROWS][2];
        UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat_word(x->starts[slot + r][part]);
        prefetch(&tile, GROUP_BYTES / LINE, rows);
        UNROLLED for (int step = 0; step < GROUP / 4; step++) {
            Integers nibbles[2];
            UNROLLED for (int v = 0; v < 2; v++) {
                Words bytes = (Words)load_bytes(group + 4 * (step / 2 * PANEL + (2 * tile.strip + v) * LANES));
                nibbles[v] = (Integers)(bytes >> 4 * (step % 2) & 0x0f0f0f0f);
            }
            UNROLLED for (int r = 0; r < rows; r++) {
                Integers four = splat_word(word_at(levels + r * BLOCK + 4 * step));
                UNROLLED for (int v = 0; v < 2; v++) sums[r][v] = add_narrow_products(sums[r][v], nibbles[v], four);
            }
            spill(totals);  // Stops the compiler from loading the whole group first.
        }
        UNROLLED for (int v = 0; v < 2; v++) {
            int64_t column = (2 * tile.strip + v) * LANES;
            Floats scales = load_halves(group + GROUP * PANEL / 2 + 2 * column);
            UNROLLED for (int r = 0; r < rows; r++)
                add_scaled_sums(totals[r] + column, widened(sums[r][v]), scales * x->scales[slot + r]);
        }
    }
}
