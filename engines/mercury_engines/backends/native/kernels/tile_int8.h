// A tile of int8 weights, which are stored plus 128 as [inputs / 4][PANEL][4].
#pragma once
#include "tile.h"

// Sums the products of one block of inputs. `levels` is [rows][BLOCK].
INLINE void sum_block(Integers sums[TILE_ROWS][2], Tile *tile, const uint8_t *weights, const int8_t *levels,
                      const int rows) {
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat_word(0);
    _Pragma("GCC unroll 2") for (const int8_t *end = levels + BLOCK; levels < end; levels += 4) {
        Integers left = load_weights(weights), right = load_weights(weights + 4 * LANES);
        weights += 4 * PANEL;
        prefetch(tile, 4 * PANEL / LINE, rows);
        UNROLLED for (int r = 0; r < rows; r++) {
            Integers four = splat_word(word_at(levels + r * BLOCK));
            sums[r][0] = add_products(sums[r][0], left, four);
            sums[r][1] = add_products(sums[r][1], right, four);
        }
    }
}

#ifdef __ARM_FEATURE_MATMUL_INT8
// Does the same with i8mm, which multiplies 8 inputs of two rows by those of two outputs in one instruction.
INLINE void sum_block_in_pairs(Integers sums[TILE_ROWS][2], Tile *tile, const uint8_t *weights,
                               const int8_t *levels, const int rows) {
    Integers squares[TILE_ROWS / 2][4];
    UNROLLED for (int r = 0; r < rows; r += 2) UNROLLED for (int i = 0; i < 4; i++) squares[r / 2][i] = splat_word(0);
    for (const int8_t *end = levels + BLOCK; levels < end; levels += 8, weights += 8 * PANEL) {
        int8x16_t outputs[4];
        UNROLLED for (int v = 0; v < 2; v++) {
            Integers low = load_weights(weights + 16 * v), high = load_weights(weights + 4 * PANEL + 16 * v);
            outputs[2 * v] = (int8x16_t)vzip1q_s32(low, high), outputs[2 * v + 1] = (int8x16_t)vzip2q_s32(low, high);
        }
        prefetch(tile, 8 * PANEL / LINE, rows);
        UNROLLED for (int r = 0; r < rows; r += 2) {
            int8x16_t pair = vcombine_s8(vld1_s8(levels + r * BLOCK), vld1_s8(levels + MIN(r + 1, rows - 1) * BLOCK));
            UNROLLED for (int i = 0; i < 4; i++) squares[r / 2][i] = vmmlaq_s32(squares[r / 2][i], outputs[i], pair);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < 2; v++) {
        Integers left = squares[r / 2][2 * v], right = squares[r / 2][2 * v + 1];
        sums[r][v] = r % 2 ? vuzp2q_s32(left, right) : vuzp1q_s32(left, right);
    }
}
#else
#define sum_block_in_pairs sum_block
#endif

INLINE void multiply_int8(const Pass *pass, Tile tile, float totals[][PANEL], const int rows) {
    const Quantised *x = &pass->quantised;
    const uint8_t *weights = tile.panel + tile.strip * 8 * LANES;
    for (int64_t input = 0, slot = tile.row; input < pass->now->size; input += BLOCK, slot += x->pitch) {
        Integers sums[TILE_ROWS][2];
        if (rows == 1) sum_block(sums, &tile, weights + input * PANEL, x->levels + slot * BLOCK, rows);
        else sum_block_in_pairs(sums, &tile, weights + input * PANEL, x->levels + slot * BLOCK, rows);
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < 2; v++)
            add_scaled_sums(totals[r] + (2 * tile.strip + v) * LANES, sums[r][v], splat(x->scales[slot + r]));
        spill(totals);
    }
}
