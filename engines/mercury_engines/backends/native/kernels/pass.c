// Runs a program over the rows of one forward pass, one stage at a time.
#include <stdlib.h>

#include "kernels.h"

enum { SPARE_ROWS = 16 };  // An AMX tile reads this many rows of levels, however few it uses.

static void run_stages(Pass *pass, const Instruction *end, int64_t *routed);

// Runs the instructions of one expert for each expert in turn, on the rows that give it a weight.
static void run_experts(const Pass *pass, int64_t *routed) {
    for (int64_t expert = 0; expert < pass->now->width; expert++) {
        Pass own = *pass;
        own.now++, own.expert = expert, own.routed = routed, own.rows = 0;
        for (int64_t row = 0; row < pass->rows; row++)
            if (((const float *)at(pass, pass->now->out, row))[expert] != 0) routed[own.rows++] = row;
        if (own.rows) run_stages(&own, pass->until, NULL);
    }
}

static void run_stages(Pass *pass, const Instruction *end, int64_t *routed) {
    for (; pass->now < end; pass->now = pass->until) {
        pass->until = pass->now + 1;
        switch (pass->now->code) {
        case MATMUL:
        case MATMUL_INT4:
        case MATMUL_FP16: run_matmul(pass); break;
        case ATTEND: run_attention(pass); break;
        case ROUTE_BLOCKS: route_blocks(pass); break;
        case EXPERTS: pass->until += pass->now->size, run_experts(pass, routed); break;
        default:
            while (pass->until < end && pass->until->code < MATMUL) pass->until++;
            run_rows(pass);
        }
    }
}

// Returns 0 if it runs out of memory. `layout` is null for a program without attention.
EXPORTED int mercury_run(ThreadPool *pool, const Instruction *program, int64_t length, const Space *spaces,
                         int64_t rows, double epsilon, const Layout *layout) {
    int64_t blocks = 1, pitch = rows | 1;  // An odd pitch spreads the blocks over the CPU cache's sets.
    for (const Instruction *op = program; op < program + length; op++)
        if (op->code == MATMUL || op->code == MATMUL_INT4) blocks = MAX(blocks, CEILING(op->size, BLOCK));
    Quantised x = {aligned_alloc(64, (blocks * pitch + SPARE_ROWS) * BLOCK), malloc(blocks * pitch * sizeof(float)),
                   malloc(pitch * sizeof(float)), malloc(blocks * pitch * sizeof *x.starts), pitch};
    int64_t *routed = malloc(rows * sizeof *routed);
    Attention *attention = layout ? plan_attention(layout, pool_size(pool)) : NULL;
    int has_memory = x.levels && x.scales && x.sums && x.starts && routed && (attention || !layout);
    if (has_memory) {
        Pass pass = {pool, spaces, rows, epsilon, program, NULL, x, attention, 0, NULL};
        pool_wake(pool);
        run_stages(&pass, program + length, routed);
        pool_release(pool);
    }
    free(x.levels), free(x.scales), free(x.sums), free(x.starts), free(routed), free_attention(attention);
    return has_memory;
}
