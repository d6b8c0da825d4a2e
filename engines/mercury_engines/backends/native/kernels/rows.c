// Instructions that read only their own row. A run of them is one stage, done while the row is hot.
#include <math.h>
#include <string.h>

#include "kernels.h"

static float inner(const float *a, const float *b, int64_t width) {
    Floats sums = splat(0);
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) sums = multiply_add(load(a + i), load(b + i), sums);
    float total = total_of(sums);
    for (; i < width; i++) total += a[i] * b[i];
    return total;
}

static void norm(float *out, const float *x, const float *weight, int64_t size, float epsilon) {
    float factor = 1 / sqrtf(inner(x, x, size) / size + epsilon);
    for (int64_t i = 0; i < size; i++) out[i] = x[i] * factor * weight[i];
}

static void silu(float *out, const float *x, int64_t width) {
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES)
        store(out + i, load(x + i) / (1 + exponential(-load(x + i))));
    for (; i < width; i++) out[i] = x[i] / (1 + expf(-x[i]));
}

// An id outside the table gives NaN, which fails its own request.
static void embed(float *out, const Instruction *step, const void *table, uint64_t id) {
    int64_t width = step->width;
    if (id >= (uint64_t)step->size) {
        for (int64_t i = 0; i < width; i++) out[i] = NAN;
    } else if (step->code == EMBED) {
        memcpy(out, (const float *)table + id * width, width * sizeof(float));
    } else {
        for (int64_t i = 0; i < width; i++) {
            uint32_t bits = (uint32_t)((const uint16_t *)table)[id * width + i] << 16;
            memcpy(out + i, &bits, sizeof bits);
        }
    }
}

static void run_row(const Pass *pass, int64_t row, int thread) {
    (void)thread;
    for (const Instruction *step = pass->now; step < pass->until; step++) {
        float *out = at(pass, step->out, row);
        const float *a = at(pass, step->a, row), *b = at(pass, step->b, row);
        int64_t width = step->width;
        switch (step->code) {
        case COPY: memcpy(out, a, width * sizeof(float)); break;
        case ADD: for (int64_t i = 0; i < width; i++) out[i] = a[i] + b[i]; break;
        case MULTIPLY: for (int64_t i = 0; i < width; i++) out[i] = a[i] * b[i]; break;
        case DOT: *out = inner(a, b, width); break;
        case SILU: silu(out, a, width); break;
        case NORM:
            for (int64_t i = 0; i < width; i += step->size)
                norm(out + i, a + i, b, step->size, pass->epsilon);
            break;
        case EMBED:
        case EMBED_BF16: embed(out, step, b, *(const uint64_t *)at(pass, step->a, row)); break;
        case QUANTISE: quantise(pass, a, width, step->size, row); break;
        }
    }
}

void run_rows(const Pass *pass) { pool_share(pass, run_row, pass->rows); }
