// What the kernels share. `program.py` and `library.py` describe the same structures.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "simd.h"

#define EXPORTED __attribute__((visibility("default")))

enum { BLOCK = 64 };  // Inputs of a product that share a scale.
enum { PANEL = 32 };  // Outputs of a product whose weights are interleaved.
enum { PAGE = 16 };   // Tokens in a page of the cache.

enum { COPY, ADD, MULTIPLY, DOT, SILU, NORM, EMBED, EMBED_BF16, QUANTISE, MATMUL, ATTEND };

// A matrix with a row for each token. Weights have a stride of 0.
typedef struct { char *start; int64_t stride; } Space;
typedef struct { int64_t space, offset; } Place;
typedef struct { int64_t code, width, size; Place out, a, b, c, d; } Instruction;

// Each plane is [pages][kv_heads][PAGE * head_size], a layer's keys and then its values.
// In a page the values are token by token, and the keys dimension by dimension.
typedef struct { Half *planes; int64_t layers, pages, kv_heads, head_size; } KVCache;

typedef struct { int64_t first_row, rows, cached, first_page; } Span;

typedef struct {
    const KVCache *cache;
    const Span *spans;
    const int64_t *pages, *visible_until;
    const float *cos, *sin, *query_gain;
    int64_t num_spans, heads, pairs;
} Layout;

// The input of the next product, as [blocks][pitch][BLOCK] levels and [blocks][pitch] scales.
typedef struct { int8_t *levels; float *scales, *sums; int64_t pitch; } Quantised;

typedef struct ThreadPool ThreadPool;
typedef struct Attention Attention;

typedef struct {
    ThreadPool *pool;
    const Space *spaces;
    int64_t rows;
    float epsilon;
    const Instruction *now, *until;
    Quantised quantised;
    Attention *attention;
} Pass;

INLINE void *at(const Pass *pass, Place place, int64_t row) {
    const Space *space = &pass->spaces[place.space];
    return space->start + place.offset + row * space->stride;
}

typedef void Task(const Pass *pass, int64_t item, int thread);

int pool_size(const ThreadPool *pool);
void pool_wake(ThreadPool *pool);
void pool_release(ThreadPool *pool);
void pool_share(const Pass *pass, Task *task, int64_t items);

void run_rows(const Pass *pass);
void quantise(const Pass *pass, const float *x, int64_t width, int64_t mixed, int64_t row);
void run_matmul(const Pass *pass);
Attention *plan_attention(const Layout *layout, int threads);
void run_attention(const Pass *pass);
void free_attention(Attention *attention);
