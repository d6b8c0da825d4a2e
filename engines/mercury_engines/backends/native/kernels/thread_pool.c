// Shares the items of a stage among threads.
//
// A stage ends when its items are done, not when every thread has come. So a helper that has lost
// its core to the HTTP server delays nobody: the others take its items.
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernels.h"

enum { SPINS_PER_YIELD = 128 };
// Python's work between the passes of a step is shorter than this, and waking a core is slow.
static const double LINGER_SECONDS = 0.002;

typedef struct {
    _Alignas(64) _Atomic uint64_t items;  // The next in the low half, and the end in the high.
    ThreadPool *pool;
    pthread_t thread;
} Member;

struct ThreadPool {
    _Alignas(64) _Atomic uint32_t stage;
    _Atomic int is_needed, is_closed;
    const Pass *pass;
    Task *task;
    _Alignas(64) _Atomic int64_t undone;
    _Alignas(64) _Atomic int sleepers;
    _Atomic uint32_t alarm;
    _Atomic int size;
    pid_t process;
    Member members[];
};

// A thread reads its own share forwards, as prefetching expects, and another's from the back.
static int64_t claim(Member *member, int is_own) {
    uint64_t items = atomic_load(&member->items);
    while ((uint32_t)items < items >> 32) {
        uint64_t left = is_own ? items + 1 : items - (1ull << 32);
        if (atomic_compare_exchange_weak(&member->items, &items, left))
            return is_own ? (uint32_t)items : left >> 32;
    }
    return -1;
}

static void work(ThreadPool *pool, int thread) {
    int64_t done = 0, item;
    for (int size = pool->size, other = 0; other < size; other++) {
        // The task is read after the claim, since until then the stage may be an earlier one.
        for (; (item = claim(&pool->members[(thread + other) % size], !other)) >= 0; done++)
            pool->task(pool->pass, item, thread);
    }
    if (done) atomic_fetch_sub(&pool->undone, done);
}

static int idle(unsigned *spins) {
    _mm_pause();
    return ++*spins % SPINS_PER_YIELD == 0 && sched_yield() == 0;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void doze(ThreadPool *pool) {
    uint32_t alarm = pool->alarm;
    pool->sleepers++;
    if (!pool->is_needed) syscall(SYS_futex, &pool->alarm, FUTEX_WAIT_PRIVATE, alarm, NULL);
    pool->sleepers--;
}

static void *help(void *argument) {
    Member *member = argument;
    ThreadPool *pool = member->pool;
    double since = 0;
    for (unsigned seen = 0, spins = 0; !pool->is_closed;) {
        if (pool->stage != seen) {
            seen = pool->stage;
            work(pool, member - pool->members);
            since = spins = 0;
        } else if (idle(&spins) && !pool->is_needed) {
            if (!since) since = now();
            if (now() - since > LINGER_SECONDS) doze(pool), since = 0;
        }
    }
    return NULL;
}

int pool_size(const ThreadPool *pool) { return pool->size; }

void pool_wake(ThreadPool *pool) {
    pool->is_needed = 1;
    pool->alarm++;
    if (pool->sleepers) syscall(SYS_futex, &pool->alarm, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void pool_release(ThreadPool *pool) { pool->is_needed = 0; }

void pool_share(const Pass *pass, Task *task, int64_t items) {
    ThreadPool *pool = pass->pool;
    uint64_t size = pool->size;
    if (items == 1) {
        task(pass, 0, 0);
        return;
    }
    pool->pass = pass, pool->task = task, pool->undone = items;
    for (uint64_t i = 0; i < size; i++)
        pool->members[i].items = items * i / size | items * (i + 1) / size << 32;
    pool->stage++;
    work(pool, 0);
    for (unsigned spins = 0; pool->undone;) idle(&spins);
}

// The caller's thread is one of the pool. If the system refuses a helper, the pool is smaller.
EXPORTED ThreadPool *mercury_open(int64_t threads) {
    size_t bytes = sizeof(ThreadPool) + threads * sizeof(Member);
    ThreadPool *pool = aligned_alloc(64, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->process = getpid();
    sigset_t all, before;  // Signals are for Python's threads.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->size = 1; pool->size < threads; pool->size++) {
        Member *member = &pool->members[pool->size];
        member->pool = pool;
        if (pthread_create(&member->thread, NULL, help, member)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool;
}

EXPORTED void mercury_close(ThreadPool *pool) {
    pool->is_closed = 1;
    pool_wake(pool);
    // A forked child has none of the helpers.
    for (int i = 1; i < pool->size && pool->process == getpid(); i++)
        pthread_join(pool->members[i].thread, NULL);
    free(pool);
}
