// Paged attention, which reads the KV cache in place.
//
// A span's new keys and values are first staged as pages too, after a copy of its last, partly filled page.
// A key is thus rounded and summed in the same way whether it is new or cached, so neither the number of
// draft tokens nor the size of a prefill chunk changes any bit of the result.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum { TILE_ROWS = 6 };                    // Query heads that share each read of a key.
enum { VECTORS = LANES == 8 ? 2 : 4 };     // A tile's width, in vectors.
enum { STRIDE = VECTORS * LANES };
enum { MAX_HEAD_SIZE = 256 };

typedef struct { const Span *span; int64_t index, first_staged; } Item;

struct Attention {
    const Layout *layout;
    Item *staged, *tiles;  // `index` counts a span's staged pages, or its tiles of query heads.
    int64_t num_staged, num_tiles, pitch;
    char *pages;    // [num_staged][keys, values][kv_heads][head_bytes]
    float *scores;  // [threads][TILE_ROWS][pitch]
};

// Returns the size of one head's keys or values in a page.
static int64_t head_bytes(const KVCache *cache) {
    return PAGE * (cache->is_int8 ? cache->head_size + 2 : 2 * cache->head_size);
}

static char *cached_page(const KVCache *cache, int64_t plane, int64_t page) {
    return cache->planes + (plane * cache->pages + page) * cache->kv_heads * head_bytes(cache);
}

// Returns the current layer's keys or values for the span's page `number`, whether cached or staged.
static char *page_of(const Pass *pass, const Item *item, int is_value, int64_t number) {
    const Layout *layout = pass->attention->layout;
    const KVCache *cache = layout->cache;
    int64_t past = number - item->span->cached / PAGE, plane = 2 * pass->now->size + is_value;
    if (past < 0) return cached_page(cache, plane, layout->pages[item->span->first_page + number]);
    int64_t staged = 2 * (item->first_staged + past) + is_value;
    return pass->attention->pages + staged * cache->kv_heads * head_bytes(cache);
}

// Writes one head of one token to every `step`th level from `levels`, and returns its scale.
static Half write_levels(int8_t *levels, int64_t step, const float *x, int64_t size) {
    Floats peaks = splat(0), poison = splat(0);  // The second carries a NaN into the scale.
    for (int64_t i = 0; i < size; i += LANES)
        peaks = larger(peaks, magnitude(load(x + i))), poison += load(x + i) * 0;
    Half scale = to_half(MIN(MAX(largest_of(peaks) / 127, 6e-8f), 6e4f) + total_of(poison));
    int8_t whole[MAX_HEAD_SIZE];
    for (int64_t i = 0; i < size; i += LANES) store_bytes(whole + i, rounded(load(x + i) / from_half(scale)));
    for (int64_t i = 0; i < size; i++) levels[i * step] = whole[i];
    return scale;
}

static void write_token(const KVCache *cache, char *page, int is_value, int64_t slot, const float *x) {
    int64_t size = cache->head_size, first = is_value ? slot * size : slot, step = is_value ? 1 : PAGE;
    for (int64_t head = 0; head < cache->kv_heads; head++, page += head_bytes(cache), x += size) {
        Half *halves = (Half *)page;
        if (cache->is_int8) halves[PAGE * size / 2 + slot] = write_levels((int8_t *)page + first, step, x, size);
        else for (int64_t i = 0; i < size; i++) halves[first + i * step] = to_half(x[i]);
    }
}

void rotate_head(float *restrict out, const float *x, const float *cos, const float *sin, int64_t pairs, int64_t size) {
    for (int64_t i = 0; i < pairs; i++) {
        out[i] = x[i] * cos[i] - x[pairs + i] * sin[i];
        out[pairs + i] = x[pairs + i] * cos[i] + x[i] * sin[i];
    }
    for (int64_t i = 2 * pairs; i < size; i++) out[i] = x[i];
}

static void apply_rope(const Layout *layout, int64_t row, float *restrict out, const float *x) {
    int64_t pairs = layout->pairs;
    rotate_head(out, x, layout->cos + row * pairs, layout->sin + row * pairs, pairs, layout->cache->head_size);
}

static void stage_page(const Pass *pass, int64_t index, int thread) {
    (void)thread;
    const Layout *layout = pass->attention->layout;
    const KVCache *cache = layout->cache;
    const Item *item = &pass->attention->staged[index];
    const Span *span = item->span;
    int64_t number = span->cached / PAGE + item->index, width = cache->kv_heads * cache->head_size;
    char *pages[] = {page_of(pass, item, 0, number), page_of(pass, item, 1, number)};
    for (int is_value = 0; is_value < 2 && number * PAGE < span->cached; is_value++) {
        int64_t plane = 2 * pass->now->size + is_value, page = layout->pages[span->first_page + number];
        memcpy(pages[is_value], cached_page(cache, plane, page), cache->kv_heads * head_bytes(cache));
    }
    int64_t end = MIN((number + 1) * PAGE, span->cached + span->rows);
    for (int64_t key = MAX(number * PAGE, span->cached); key < end; key++) {
        int64_t row = span->first_row + key - span->cached;
        float *kv = at(pass, pass->now->d, row);
        const float *k = at(pass, pass->now->b, row);
        for (int64_t i = 0; i < width; i += cache->head_size) apply_rope(layout, row, kv + i, k + i);
        memcpy(kv + width, at(pass, pass->now->c, row), width * sizeof(float));
        write_token(cache, pages[0], 0, key % PAGE, kv);
        write_token(cache, pages[1], 1, key % PAGE, kv + width);
    }
}

// Computes sums[r][v] += factors[r][i] * from[v][i] for each i, while prefetching `later`.
// The elements of `from` take `bytes` each, which is 1 for int8 and 2 for fp16.
INLINE void accumulate(Floats sums[TILE_ROWS][VECTORS], const int rows, const float *factors,
                       int64_t pitch, const char *from[VECTORS], const char *later[VECTORS],
                       const int bytes, int64_t stride, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        Floats x[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            x[v] = bytes == 1 ? load_levels(from[v] + i * stride) : load_halves(from[v] + 2 * i * stride);
            __builtin_prefetch(later[v] + bytes * i * stride, 0, 2);
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            Floats factor = splat(factors[r * pitch + i]);
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = multiply_add(factor, x[v], sums[r][v]);
        }
    }
}

// Turns the scores from `since` up to `visible` into unnormalised softmax weights, zeroes the rest, and returns
// the sum.
static float softmax_weights(float *scores, int64_t since, int64_t visible, int64_t keys) {
    int64_t end = CEILING(keys, LANES) * LANES;
    for (int64_t i = 0; i < since; i++) scores[i] = -INFINITY;
    for (int64_t i = visible; i < end; i++) scores[i] = -INFINITY;
    Floats peaks = splat(-INFINITY), sums = splat(0);
    for (int64_t i = 0; i < end; i += LANES) peaks = larger(peaks, load(scores + i));
    float peak = largest_of(peaks);
    for (int64_t i = 0; i < end; i += LANES) {
        Floats below = load(scores + i) - peak;
        // Tiny weights are zeroed: they add nothing, and their products could be slow subnormal numbers.
        Floats weights = (Floats)((Words)exponential(below) & ~(below < -50));
        store(scores + i, weights);
        sums += weights;
    }
    return total_of(sums);
}

#define EACH_SUM(rows) \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < VECTORS; v++)

// Multiplies each row's scores by the scales of the int8 keys or values, up to page `last`.
static void apply_scales(const Pass *pass, const Item *item, int is_value, int64_t offset, float *scores,
                         int rows, int64_t last) {
    for (int64_t key = 0; key < (last + 1) * PAGE; key += LANES) {
        Floats scales = load_halves(page_of(pass, item, is_value, key / PAGE) + offset + 2 * (key % PAGE));
        for (float *at = scores + key; at < scores + rows * pass->attention->pitch; at += pass->attention->pitch)
            store(at, load(at) * scales);
    }
}

INLINE void attend(const Pass *pass, const Item *item, int64_t kv_head, float *scores, const int rows,
                   const int bytes) {
    const Layout *layout = pass->attention->layout;
    const int64_t size = layout->cache->head_size, group = layout->heads / layout->cache->kv_heads;
    const int64_t pitch = pass->attention->pitch, head_offset = kv_head * head_bytes(layout->cache);
    float queries[TILE_ROWS][MAX_HEAD_SIZE], *outs[TILE_ROWS], inverse_sums[TILE_ROWS];
    int64_t since[TILE_ROWS], visible[TILE_ROWS], keys = 1;
    const Limits limits = layout->limits ? layout->limits[pass->now->size] : (Limits){0, 0};
    for (int r = 0; r < rows; r++) {
        int64_t index = item->index * TILE_ROWS + r, row = item->span->first_row + index / group;
        int64_t column = (kv_head * group + index % group) * size;
        apply_rope(layout, row, queries[r], (const float *)at(pass, pass->now->a, row) + column);
        for (int64_t i = 0; i < size; i++) queries[r][i] *= layout->query_gain[row];
        outs[r] = (float *)at(pass, pass->now->out, row) + column;
        visible[r] = MAX(1, MIN(layout->visible_until[row], item->span->cached + item->span->rows));
        int64_t own = item->span->cached + index / group;
        if (limits.is_causal) visible[r] = MIN(visible[r], own + 1);
        since[r] = limits.window ? MAX(0, MIN(own, visible[r] - 1) + 1 - limits.window) : 0;
        keys = MAX(keys, visible[r]);
    }
    const int64_t last = (keys - 1) / PAGE;
    const char *from[VECTORS], *later[VECTORS];
    Floats sums[TILE_ROWS][VECTORS];

    for (int64_t first = since[0] / STRIDE * STRIDE; first < keys; first += STRIDE) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {  // Past the end, the last page is read again.
            int64_t key = first + v * LANES, next = (key + STRIDE) / PAGE;
            from[v] = page_of(pass, item, 0, MIN(key / PAGE, last)) + head_offset + bytes * (key % PAGE);
            later[v] = page_of(pass, item, next > last, next > last ? MIN(v, last) : next) + head_offset;
        }
        EACH_SUM(rows) sums[r][v] = splat(0);
        accumulate(sums, rows, queries[0], MAX_HEAD_SIZE, from, later, bytes, PAGE, size);
        EACH_SUM(rows) store(scores + r * pitch + first + v * LANES, sums[r][v]);
    }
    if (bytes == 1) apply_scales(pass, item, 0, head_offset + PAGE * size, scores, rows, last);
    for (int r = 0; r < rows; r++)
        inverse_sums[r] = 1 / softmax_weights(scores + r * pitch, since[r], visible[r], keys);
    if (bytes == 1) apply_scales(pass, item, 1, head_offset + PAGE * size, scores, rows, last);

    for (int64_t first = 0; first < size; first += STRIDE) {
        int64_t columns[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) columns[v] = MIN(first + v * LANES, size - LANES);
        EACH_SUM(rows) sums[r][v] = splat(0);
        for (int64_t number = since[0] / PAGE; number <= last; number++) {
            const char *page = page_of(pass, item, 1, number) + head_offset;
            const char *next = page_of(pass, item, 1, MIN(number + 3, last)) + head_offset;
            UNROLLED for (int v = 0; v < VECTORS; v++)
                from[v] = page + bytes * columns[v], later[v] = next + bytes * columns[v];
            int64_t count = MIN(PAGE, keys - number * PAGE);
            accumulate(sums, rows, scores + number * PAGE, pitch, from, later, bytes, size, count);
        }
        EACH_SUM(rows) store(outs[r] + columns[v], sums[r][v] * inverse_sums[r]);
    }
}

static void run_tile(const Pass *pass, int64_t index, int thread) {
    const Attention *plan = pass->attention;
    const Item *item = &plan->tiles[index % plan->num_tiles];
    int64_t kv_head = index / plan->num_tiles, group = plan->layout->heads / plan->layout->cache->kv_heads;
    float *scores = plan->scores + thread * TILE_ROWS * plan->pitch;
#define ROWS(n)                                                                   \
    case n:                                                                       \
        if (plan->layout->cache->is_int8) attend(pass, item, kv_head, scores, n, 1); \
        else attend(pass, item, kv_head, scores, n, 2);                           \
        break;
    switch (MIN(TILE_ROWS, item->span->rows * group - item->index * TILE_ROWS)) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
    }
}

void run_attention(const Pass *pass) {
    const Attention *plan = pass->attention;
    parallel_for(pass, stage_page, plan->num_staged);
    parallel_for(pass, run_tile, plan->num_tiles * plan->layout->cache->kv_heads);
}

// Counts the work items, and also lists them once their arrays have been allocated.
static void list_items(Attention *plan) {
    const Layout *layout = plan->layout;
    plan->num_staged = plan->num_tiles = 0;
    for (const Span *span = layout->spans; span < layout->spans + layout->num_spans; span++) {
        int64_t keys = span->cached + span->rows, first = plan->num_staged;
        int64_t pages = CEILING(keys, PAGE) - span->cached / PAGE;
        int64_t tiles = CEILING(span->rows * (layout->heads / layout->cache->kv_heads), TILE_ROWS);
        for (int64_t i = 0; plan->staged && i < pages; i++)
            plan->staged[first + i] = (Item){span, i, first};
        for (int64_t i = 0; plan->tiles && i < tiles; i++)
            plan->tiles[plan->num_tiles + i] = (Item){span, i, first};
        plan->num_staged += pages, plan->num_tiles += tiles;
        plan->pitch = MAX(plan->pitch, CEILING(keys, STRIDE) * STRIDE + 16);
    }
}

Attention *plan_attention(const Layout *layout, int threads) {
    Attention *plan = calloc(1, sizeof(Attention));
    if (!plan) return NULL;
    plan->layout = layout;
    list_items(plan);
    size_t staged = plan->num_staged * 2 * layout->cache->kv_heads * head_bytes(layout->cache);
    plan->staged = malloc(plan->num_staged * sizeof(Item));
    plan->tiles = malloc(plan->num_tiles * sizeof(Item));
    plan->pages = aligned_alloc(64, staged);
    plan->scores = aligned_alloc(64, threads * TILE_ROWS * plan->pitch * sizeof(float));
    if (!(plan->staged && plan->tiles && plan->pages && plan->scores)) {
        free_attention(plan);
        return NULL;
    }
    memset(plan->pages, 0, staged);
    list_items(plan);
    return plan;
}

void free_attention(Attention *plan) {
    if (!plan) return;
    free(plan->staged), free(plan->tiles), free(plan->pages), free(plan->scores), free(plan);
}

// Writes the given `rows` of `kv`, [tokens][2 * layers][kv_heads * head_size], into the KV cache's `slots`.
EXPORTED void mercury_commit(const KVCache *cache, const float *kv, const int64_t *rows,
                             const int64_t *slots, int64_t count) {
    int64_t width = cache->kv_heads * cache->head_size, planes = 2 * cache->layers;
    for (int64_t plane = 0; plane < planes; plane++) {
        for (int64_t i = 0; i < count; i++) {
            write_token(cache, cached_page(cache, plane, slots[i] / PAGE), plane % 2, slots[i] % PAGE,
                        kv + (rows[i] * planes + plane) * width);
        }
    }
}
