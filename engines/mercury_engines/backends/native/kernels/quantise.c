// Rotates a matmul's inputs and quantises them to int8, with a scale for each block.
#include <math.h>

#include "kernels.h"

enum { VECTORS = BLOCK / LANES };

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
void quantise(const Pass *pass, const Instruction *op, const float *inputs, int64_t row) {
    const int64_t width = op->width, hadamard_size = op->size, is_for_int4 = op->code == QUANTISE_FOR_INT4;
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
        Floats group_sums[BLOCK / GROUP] = {0};
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Integers levels = rounded(x[v] * inverse);
            store_bytes(into->levels + slot * BLOCK + v * LANES, levels);
            group_sums[v * LANES / GROUP] += to_floats(levels);
            sums += to_floats(levels) * scale + x[v] * 0;  // The last term carries a NaN through.
        }
        into->scales[slot] = scale;
        for (int group = 0; is_for_int4 && group < BLOCK / GROUP; group++)
            into->starts[slot][group] = narrow_start(-8 * (int32_t)total_of(group_sums[group]));
    }
    into->sums[row] = total_of(sums);
}
