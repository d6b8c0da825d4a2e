// Instructions that read only their own row. Consecutive ones run as one stage, while the row is in CPU cache.
#include <math.h>
#include <string.h>

#include "kernels.h"

static float dot(const float *a, const float *b, int64_t width) {
    Floats sums = splat(0);
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) sums = multiply_add(load(a + i), load(b + i), sums);
    float total = total_of(sums);
    for (; i < width; i++) total += a[i] * b[i];
    return total;
}

static void norm(float *out, const float *x, const float *weight, int64_t size, float epsilon) {
    float factor = 1 / sqrtf(dot(x, x, size) / size + epsilon);
    for (int64_t i = 0; i < size; i++) out[i] = x[i] * factor * weight[i];
}

static void silu(float *out, const float *x, int64_t width) {
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES)
        store(out + i, load(x + i) / (1 + exponential(-load(x + i))));
    for (; i < width; i++) out[i] = x[i] / (1 + expf(-x[i]));
}

// An id outside the table gives NaN, which fails only the request that holds it.
static void embed(float *out, const Instruction *op, const void *table, uint64_t id) {
    int64_t width = op->width;
    if (id >= (uint64_t)op->size) {
        for (int64_t i = 0; i < width; i++) out[i] = NAN;
    } else if (op->code == EMBED) {
        memcpy(out, (const float *)table + id * width, width * sizeof(float));
    } else {
        for (int64_t i = 0; i < width; i++) {
            uint32_t bits = (uint32_t)((const uint16_t *)table)[id * width + i] << 16;
            memcpy(out + i, &bits, sizeof bits);
        }
    }
}

// One module's LoRA factors, `down` [rank][inputs] and `up` [rank][outputs]. A row without any has rank 0.
typedef struct { const float *down, *up; int64_t rank; } Factors;

static void add_scaled(float *restrict out, const float *x, float factor, int64_t width) {
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) store(out + i, multiply_add(load(x + i), splat(factor), load(out + i)));
    for (; i < width; i++) out[i] += x[i] * factor;
}

static void add_lora(float *out, const Instruction *op, const float *x, const Factors *lora) {
    for (int64_t r = 0; r < lora->rank; r++)
        add_scaled(out, lora->up + r * op->width, dot(lora->down + r * op->size, x, op->size), op->width);
}

static void run_row(const Pass *pass, int64_t row, int thread) {
    (void)thread;
    for (const Instruction *op = pass->now; op < pass->until; op++) {
        float *out = at(pass, op->out, row);
        const float *a = at(pass, op->a, row), *b = at(pass, op->b, row);
        int64_t width = op->width;
        switch (op->code) {
        case COPY: memcpy(out, a, width * sizeof(float)); break;
        case ZERO: memset(out, 0, width * sizeof(float)); break;
        case ADD: for (int64_t i = 0; i < width; i++) out[i] = a[i] + b[i]; break;
        case MULTIPLY: for (int64_t i = 0; i < width; i++) out[i] = a[i] * b[i]; break;
        case DOT: *out = dot(a, b, width); break;
        case SILU: silu(out, a, width); break;
        case NORM:
            for (int64_t i = 0; i < width; i += op->size)
                norm(out + i, a + i, b, op->size, pass->epsilon);
            break;
        case EMBED:
        case EMBED_BF16: embed(out, op, b, *(const uint64_t *)at(pass, op->a, row)); break;
        case PROJECT: for (int64_t i = 0; i < width; i++) out[i] = dot(a, b + i * op->size, op->size); break;
        case ADD_LORA: add_lora(out, op, a, at(pass, op->b, row)); break;
        case ROUTE: route(pass, op, row, b); break;
        case ROTATE:  // `b` holds the row's cosines, and then its sines.
            for (int64_t i = 0; i < width; i += op->size)
                rotate_head(out + i, a + i, b, b + op->size / 2, op->size / 2, op->size);
            break;
        case ADD_EXPERT: add_scaled(out, a, b[pass->expert], width); break;
        case QUANTISE:
        case QUANTISE_FOR_INT4: quantise(pass, op, a, row); break;
        }
    }
}

void run_rows(const Pass *pass) { parallel_for(pass, run_row, pass->rows); }
