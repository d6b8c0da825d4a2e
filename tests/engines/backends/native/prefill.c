// Prefills a prompt in chunks with the kernels, for an emulator that has no Python. It reads its arguments
// from the files in the current folder, and writes the hidden states to standard output.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels.h"

ThreadPool *mercury_open(int64_t threads);
int mercury_run(ThreadPool *, const Instruction *, int64_t, const Space *, int64_t, double, const Layout *);
void mercury_commit(const KVCache *, const float *, const int64_t *, const int64_t *, int64_t);

typedef struct {
    KVCache cache;
    int64_t instructions, scratch_bytes, hidden, kv_width, heads, pairs, tokens, chunks[];
} Sizes;

static void *mapped(const char *name) {
    int file = open(name, O_RDONLY);
    return mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
}

int main(void) {
    Sizes *size = mapped("sizes");
    int64_t *tokens = mapped("tokens"), counting[size->tokens + 1];
    float *cos = mapped("cos"), *sin = mapped("sin"), *gain = mapped("gain"), *epsilon = mapped("epsilon");
    for (int64_t i = 0; i <= size->tokens; i++) counting[i] = i;
    size->cache.planes = calloc(size->cache.pages * PAGE, size->kv_width * sizeof(Half));
    ThreadPool *pool = mercury_open(3);
    for (int64_t done = 0, *rows = size->chunks; done < size->tokens; done += *rows++) {
        float *hidden = malloc(4 * *rows * size->hidden), *kv = malloc(4 * *rows * size->kv_width);
        Space spaces[] = {
            {aligned_alloc(64, *rows * size->scratch_bytes), size->scratch_bytes},
            {mapped("weights.bin"), 0}, {mapped("tables.bin"), 0}, {(char *)(tokens + done), 8},
            {(char *)hidden, 4 * size->hidden}, {(char *)kv, 4 * size->kv_width},
        };
        Span span = {0, *rows, done, 0};
        Layout layout = {&size->cache, &span, counting, counting + done + 1, cos + done * size->pairs,
                         sin + done * size->pairs, gain, 1, size->heads, size->pairs, NULL};
        if (!mercury_run(pool, mapped("program"), size->instructions, spaces, *rows, *epsilon, &layout)) return 1;
        mercury_commit(&size->cache, kv, counting, counting + done, *rows);
        fwrite(hidden, sizeof(float), *rows * size->hidden, stdout);
    }
}
