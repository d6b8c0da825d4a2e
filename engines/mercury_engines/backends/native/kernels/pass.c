// Runs a program over the rows of one forward pass, one stage at a time.
#include <stdlib.h>

#include "kernels.h"

static void run_stages(Pass *pass, const Instruction *end) {
    pool_wake(pass->pool);
    for (; pass->now < end; pass->now = pass->until) {
        pass->until = pass->now + 1;
        if (pass->now->code == MATMUL) {
            run_matmul(pass);
        } else if (pass->now->code == ATTEND) {
            run_attention(pass);
        } else {
            while (pass->until < end && pass->until->code < MATMUL) pass->until++;
            run_rows(pass);
        }
    }
    pool_release(pass->pool);
}

// Returns 0 if it runs out of memory. `layout` is null for a program without attention.
EXPORTED int mercury_run(ThreadPool *pool, const Instruction *program, int64_t length, const Space *spaces,
                         int64_t rows, double epsilon, const Layout *layout) {
    int64_t blocks = 1, pitch = rows | 1;  // An odd pitch spreads the blocks over the CPU cache's sets.
    for (int64_t i = 0; i < length; i++)
        if (program[i].code == QUANTISE) blocks = MAX(blocks, CEILING(program[i].width, BLOCK));
    Quantised x = {aligned_alloc(64, blocks * pitch * BLOCK), malloc(blocks * pitch * sizeof(float)),
                   malloc(pitch * sizeof(float)), pitch};
    Attention *attention = layout ? plan_attention(layout, pool_size(pool)) : NULL;
    int has_memory = x.levels && x.scales && x.sums && (attention || !layout);
    Pass pass = {pool, spaces, rows, epsilon, program, NULL, x, attention};
    if (has_memory) run_stages(&pass, program + length);
    free(x.levels), free(x.scales), free(x.sums), free_attention(attention);
    return has_memory;
}
