// Declarations that the kernels share. `program.py`, `backend.py` and `kv_cache.py` build these structs.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "simd.h"

#define EXPORTED __attribute__((visibility("default")))

enum { BLOCK = 64 };  // The number of a matmul's inputs that share a scale.
enum { GROUP = 32 };  // The number of int4 weights of one output that share a scale.
enum { PANEL = 32 };  // The number of a matmul's outputs whose weights are interleaved.
enum { PAGE = 16 };   // The number of tokens in a page of the KV cache.

// Those before MATMUL read only their own row.
enum {
    COPY, ZERO, ADD, MULTIPLY, DOT, SILU, NORM, EMBED, EMBED_BF16, PROJECT, ADD_LORA, ROUTE, ADD_EXPERT,
    ROTATE, QUANTISE, QUANTISE_FOR_INT4, MATMUL, MATMUL_INT4, MATMUL_FP16, ATTEND, EXPERTS, ROUTE_BLOCKS
};

// A matrix with one row per token. The stride is in bytes, and is 0 for weights.
typedef struct { char *start; int64_t stride; } Space;
typedef struct { int64_t space, offset; } Place;
// `size` is the group size for NORM, the table's rows for EMBED, the Hadamard block for QUANTISE, the number
// of inputs for a matmul, PROJECT and ADD_LORA, the KV cache layer for ATTEND, the head size for ROTATE, the
// rows in a block for ROUTE_BLOCKS, and for EXPERTS the number of instructions after it that make up one expert.
typedef struct { int64_t code, width, size; Place out, a, b, c, d; } Instruction;

// Each layer has a plane of keys and then one of values, each [pages][kv_heads][PAGE * head_size].
// Within a page, the values are [PAGE][head_size] and the keys are transposed, [head_size][PAGE].
// They are in fp16, or else in int8 and followed by the PAGE tokens' scales in fp16.
typedef struct { char *planes; int64_t layers, pages, kv_heads, head_size, is_int8; } KVCache;

typedef struct { int64_t first_row, rows, cached, first_page; } Span;

// What one layer's queries may not see: keys `window` or more places back, unless that is 0, and later ones.
typedef struct { int64_t window, is_causal; } Limits;

// What attention needs to know about the batch.
typedef struct {
    const KVCache *cache;
    const Span *spans;
    const int64_t *pages, *visible_until;  // The spans' page tables end to end, and [rows].
    const float *cos, *sin, *query_gain;   // [rows][pairs], [rows][pairs] and [rows].
    int64_t num_spans, heads, pairs;
    const Limits *limits;  // [layers], or null if no layer has any.
} Layout;

// The next matmul's input: [blocks][pitch][BLOCK] levels, [blocks][pitch] scales and [pitch] row sums.
// For int4, `starts` holds what cancels the weights' offset of 8 in each group's sum.
typedef struct { int8_t *levels; float *scales, *sums; int32_t (*starts)[BLOCK / GROUP]; int64_t pitch; } Quantised;

typedef struct ThreadPool ThreadPool;
typedef struct Attention Attention;

// The state of one forward pass. The current stage is the instructions from `now` up to `until`.
typedef struct {
    ThreadPool *pool;
    const Space *spaces;
    int64_t rows;
    float epsilon;
    const Instruction *now, *until;
    Quantised quantised;
    Attention *attention;
    int64_t expert, *routed;  // While an expert runs, `routed` lists the rows that it takes. Otherwise null.
} Pass;

INLINE void *at(const Pass *pass, Place place, int64_t row) {
    const Space *space = &pass->spaces[place.space];
    return space->start + place.offset + (pass->routed ? pass->routed[row] : row) * space->stride;
}

typedef void Task(const Pass *pass, int64_t item, int thread);

int pool_size(const ThreadPool *pool);
void pool_wake(ThreadPool *pool);
void pool_release(ThreadPool *pool);
void parallel_for(const Pass *pass, Task *task, int64_t items);

void run_rows(const Pass *pass);
void quantise(const Pass *pass, const Instruction *op, const float *inputs, int64_t row);
void route(const Pass *pass, const Instruction *op, int64_t row, const float *bias);
void route_blocks(const Pass *pass);
void rotate_head(float *restrict out, const float *x, const float *cos, const float *sin, int64_t pairs, int64_t size);
void run_matmul(const Pass *pass);
Attention *plan_attention(const Layout *layout, int threads);
void run_attention(const Pass *pass);
void free_attention(Attention *attention);
