// Matmuls of int8 weights with activations that are quantised to int8 on the fly.
//
// Weights are stored plus 128, as [panels][inputs / 4][PANEL][4]. A vector thus holds four inputs of many
// outputs, and no sum crosses SIMD lanes. A row's result does not depend on the other rows of the batch.
#include <math.h>
#include <string.h>

#include "kernels.h"

enum { VECTORS = BLOCK / LANES };
enum { TILE_ROWS = LANES == 16 ? 12 : 5 };  // The most rows whose sums fit in registers.
enum { STRIPS = PANEL / (2 * LANES) };      // A tile is two vectors wide.
enum { LOOKAHEAD = 4096 };                  // The prefetch distance in bytes, when a panel is a single tile.

// Applies the Hadamard transform, without its normalising factor, to each group of `hadamard_size` inputs.
INLINE void hadamard(Floats x[VECTORS], int64_t hadamard_size) {
    UNROLLED for (int bit = 1; bit < LANES; bit *= 2) {
        Floats signs = to_floats((Integers)(((lane_numbers() & bit) != 0) | 1));
        UNROLLED for (int v = 0; v < VECTORS; v++)
            if (bit < hadamard_size) x[v] = multiply_add(x[v], signs, partners(x[v], bit));
    }
    UNROLLED for (int apart = 1; apart < VECTORS; apart *= 2) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            if (v & apart || apart * LANES >= hadamard_size) continue;
            Floats low = x[v], high = x[v + apart];
            x[v] = low + high, x[v + apart] = low - high;
        }
    }
}

// Rotates and quantises one row of `width` inputs. The scale lets the sum of each pair of neighbours fit in a
// byte too. That costs under half a bit, and keeps the 16-bit sums of `add_products` from saturating.
void quantise(const Pass *pass, const float *inputs, int64_t width, int64_t hadamard_size, int64_t row) {
    const Quantised *into = &pass->quantised;
    float normaliser = 1 / sqrtf(hadamard_size), padded[BLOCK];
    Floats sums = splat(0);
    for (int64_t block = 0; block * BLOCK < width; block++) {
        const float *given = inputs + block * BLOCK;
        if (width - block * BLOCK < BLOCK) {
            memset(padded, 0, sizeof padded);
            given = memcpy(padded, given, (width - block * BLOCK) * sizeof(float));
        }
        Floats x[VECTORS], peaks = splat(1e-30f);
        UNROLLED for (int v = 0; v < VECTORS; v++) x[v] = load(given + v * LANES);
        hadamard(x, hadamard_size);
        UNROLLED for (int v = 0; v < VECTORS; v++)
            peaks = larger(peaks, larger(magnitude(x[v]), magnitude(x[v] + partners(x[v], 1))));
        float step = largest_of(peaks) / 127, inverse = 1 / step, scale = step * normaliser;
        int64_t slot = block * into->pitch + row;
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Integers levels = rounded(x[v] * inverse);
            store_bytes(into->levels + slot * BLOCK + v * LANES, levels);
            sums += to_floats(levels) * scale + x[v] * 0;  // The last term carries a NaN through.
        }
        into->scales[slot] = scale;
    }
    into->sums[row] = total_of(sums);
}

typedef struct {
    const uint8_t *weights, *ahead;
    int64_t advance;  // The bytes by which `ahead` moves, twice for every four inputs.
    int64_t row, column;
} Tile;

INLINE void multiply(const Pass *pass, Tile tile, const int rows) {
    const Instruction *op = pass->now;
    const Quantised *x = &pass->quantised;
    float totals[TILE_ROWS][2 * LANES];
    UNROLLED for (int r = 0; r < rows; r++) {
        Floats offset = splat(-128 * x->sums[tile.row + r]);
        store(totals[r], offset), store(totals[r] + LANES, offset);
    }
    for (int64_t block = 0, slot = tile.row; block * BLOCK < op->size; block++, slot += x->pitch) {
        Integers sums[TILE_ROWS][2];
        UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = OP(set1_epi32)(0);
        const int8_t *levels = x->levels + slot * BLOCK, *end = levels + BLOCK;
        _Pragma("GCC unroll 2") for (; levels < end; levels += 4, tile.weights += 4 * PANEL) {
            Integers left = load_bytes(tile.weights), right = load_bytes(tile.weights + 4 * LANES);
            UNROLLED for (int line = 0; line < 2; line++) {
                tile.ahead += tile.advance;
                if (STRIPS == 1 && rows <= TILE_ROWS / 2) __builtin_prefetch(tile.ahead, 0, 3);
                else __builtin_prefetch(tile.ahead, 0, 2);  // A whole panel ahead would not fit L1.
            }
            UNROLLED for (int r = 0; r < rows; r++) {
                int32_t four;
                memcpy(&four, levels + r * BLOCK, sizeof four);
                sums[r][0] = add_products(sums[r][0], left, OP(set1_epi32)(four));
                sums[r][1] = add_products(sums[r][1], right, OP(set1_epi32)(four));
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            Floats scale = splat(x->scales[slot + r]);
            UNROLLED for (int v = 0; v < 2; v++) {
                float *total = totals[r] + v * LANES;
                store(total, multiply_add(to_floats(sums[r][v]), scale, load(total)));
            }
        }
        __asm__("" : : "r"(totals) : "memory");  // Keeps the registers free for the integer sums.
    }
    const float *scales = (const float *)at(pass, op->b, 0) + tile.column;
    for (int r = 0; r < rows; r++) {
        float *out = (float *)at(pass, op->out, tile.row + r) + tile.column;
        if (tile.column + 2 * LANES <= op->width) {
            store(out, load(totals[r]) * load(scales));
            store(out + LANES, load(totals[r] + LANES) * load(scales + LANES));
        } else {
            for (int i = 0; tile.column + i < op->width; i++) out[i] = totals[r][i] * scales[i];
        }
    }
}

// Each tile of a panel prefetches a part of the next panel, so that memory reads overlap with arithmetic.
static void run_panel(const Pass *pass, int64_t panel, int thread) {
    (void)thread;
    int64_t bytes = CEILING(pass->now->size, BLOCK) * BLOCK * PANEL;
    int64_t bands = CEILING(pass->rows, TILE_ROWS), tiles = bands * STRIPS;
    int64_t advance = CEILING(2 * PANEL, tiles);
    const uint8_t *weights = (const uint8_t *)at(pass, pass->now->a, 0) + panel * bytes;
    const uint8_t *ahead = weights + (tiles == 1 ? LOOKAHEAD : bytes);
    for (int64_t band = 0, row = 0; band < bands; band++) {
        int rows = CEILING((int)(pass->rows - row), (int)(bands - band));
        for (int strip = 0; strip < STRIPS; strip++, ahead += bytes / (2 * PANEL) * advance) {
            Tile tile = {weights + strip * 8 * LANES, ahead, advance, row,
                         panel * PANEL + strip * 2 * LANES};
#define ROWS(n) case n: if (n <= TILE_ROWS) multiply(pass, tile, MIN(n, TILE_ROWS)); break;
            switch (rows) {
                ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
                ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
            }
        }
        row += rows;
    }
}

void run_matmul(const Pass *pass) {
    parallel_for(pass, run_panel, CEILING(pass->now->width, PANEL));
}
