// A work-stealing thread pool, which divides the items of each stage among its threads.
//
// A stage ends when its items are done, not when every thread has arrived. A worker that has lost its core
// to the HTTP server therefore delays nobody, because the others take its items.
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
// Idle workers spin this long before sleeping. Waking is slow, and Python's gaps within a step are shorter.
static const double SPIN_SECONDS = 0.002;

typedef struct {
    _Alignas(64) _Atomic uint64_t items;  // The next item in the low half, and the end in the high half.
    ThreadPool *pool;
    pthread_t thread;
} Worker;

struct ThreadPool {
    _Alignas(64) _Atomic uint32_t stage;
    _Atomic int is_needed, is_closed;
    const Pass *pass;
    Task *task;
    _Alignas(64) _Atomic int64_t remaining;
    _Alignas(64) _Atomic int sleepers;
    _Atomic uint32_t wakeups;
    _Atomic int size;
    pid_t process;
    Worker workers[];
};

// Returns an item, or -1. A thread takes its own in order, as prefetching expects, and steals from the back.
static int64_t claim(Worker *worker, int is_own) {
    uint64_t items = atomic_load(&worker->items);
    while ((uint32_t)items < items >> 32) {
        uint64_t left = is_own ? items + 1 : items - (1ull << 32);
        if (atomic_compare_exchange_weak(&worker->items, &items, left))
            return is_own ? (uint32_t)items : left >> 32;
    }
    return -1;
}

static void work(ThreadPool *pool, int thread) {
    int64_t done = 0, item;
    for (int size = pool->size, other = 0; other < size; other++) {
        // The task is read only after a claim, because until then it may belong to an earlier stage.
        for (; (item = claim(&pool->workers[(thread + other) % size], !other)) >= 0; done++)
            pool->task(pool->pass, item, thread);
    }
    if (done) atomic_fetch_sub(&pool->remaining, done);
}

static int spin(unsigned *spins) {
    relax();
    return ++*spins % SPINS_PER_YIELD == 0 && sched_yield() == 0;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void sleep_until_woken(ThreadPool *pool) {
    uint32_t wakeups = pool->wakeups;
    pool->sleepers++;
    if (!pool->is_needed) syscall(SYS_futex, &pool->wakeups, FUTEX_WAIT_PRIVATE, wakeups, NULL);
    pool->sleepers--;
}

static void *worker_loop(void *argument) {
    Worker *worker = argument;
    ThreadPool *pool = worker->pool;
    double since = 0;
    for (unsigned seen = 0, spins = 0; !pool->is_closed;) {
        if (pool->stage != seen) {
            seen = pool->stage;
            work(pool, worker - pool->workers);
            since = spins = 0;
        } else if (spin(&spins) && !pool->is_needed) {
            if (!since) since = now();
            if (now() - since > SPIN_SECONDS) sleep_until_woken(pool), since = 0;
        }
    }
    return NULL;
}

int pool_size(const ThreadPool *pool) { return pool->size; }

void pool_wake(ThreadPool *pool) {
    pool->is_needed = 1;
    pool->wakeups++;
    if (pool->sleepers) syscall(SYS_futex, &pool->wakeups, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void pool_release(ThreadPool *pool) { pool->is_needed = 0; }

// Runs `task` on each of `items` items, and returns when all of them are done.
void parallel_for(const Pass *pass, Task *task, int64_t items) {
    ThreadPool *pool = pass->pool;
    uint64_t size = pool->size;
    if (items == 1) {
        task(pass, 0, 0);
        return;
    }
    pool->pass = pass, pool->task = task, pool->remaining = items;
    for (uint64_t i = 0; i < size; i++)
        pool->workers[i].items = items * i / size | items * (i + 1) / size << 32;
    pool->stage++;
    work(pool, 0);
    for (unsigned spins = 0; pool->remaining;) spin(&spins);
}

// The calling thread counts as one of the workers. If the system refuses a thread, the pool is smaller.
EXPORTED ThreadPool *mercury_open(int64_t threads) {
    size_t bytes = sizeof(ThreadPool) + threads * sizeof(Worker);
    ThreadPool *pool = aligned_alloc(64, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->process = getpid();
    sigset_t all, before;  // The workers block other signals, so that Python's threads receive them.
    sigfillset(&all);
    sigdelset(&all, SIGBUS);  // If it is blocked, a truncated build ends the process without a word.
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->size = 1; pool->size < threads; pool->size++) {
        Worker *worker = &pool->workers[pool->size];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, worker_loop, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool;
}

EXPORTED void mercury_close(ThreadPool *pool) {
    pool->is_closed = 1;
    pool_wake(pool);
    // A forked child has none of the threads to join.
    for (int i = 1; i < pool->size && pool->process == getpid(); i++)
        pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}
