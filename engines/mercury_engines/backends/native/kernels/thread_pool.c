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
    Team *team;
    pthread_t thread;
} Member;

struct Team {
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

static void work(Team *team, int thread) {
    int64_t done = 0, item;
    for (int size = team->size, other = 0; other < size; other++) {
        // The task is read after the claim, since until then the stage may be an earlier one.
        for (; (item = claim(&team->members[(thread + other) % size], !other)) >= 0; done++)
            team->task(team->pass, item, thread);
    }
    if (done) atomic_fetch_sub(&team->undone, done);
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

static void doze(Team *team) {
    uint32_t alarm = team->alarm;
    team->sleepers++;
    if (!team->is_needed) syscall(SYS_futex, &team->alarm, FUTEX_WAIT_PRIVATE, alarm, NULL);
    team->sleepers--;
}

static void *help(void *argument) {
    Member *member = argument;
    Team *team = member->team;
    double since = 0;
    for (unsigned seen = 0, spins = 0; !team->is_closed;) {
        if (team->stage != seen) {
            seen = team->stage;
            work(team, member - team->members);
            since = spins = 0;
        } else if (idle(&spins) && !team->is_needed) {
            if (!since) since = now();
            if (now() - since > LINGER_SECONDS) doze(team), since = 0;
        }
    }
    return NULL;
}

int team_size(const Team *team) { return team->size; }

void team_wake(Team *team) {
    team->is_needed = 1;
    team->alarm++;
    if (team->sleepers) syscall(SYS_futex, &team->alarm, FUTEX_WAKE_PRIVATE, INT_MAX);
}

void team_release(Team *team) { team->is_needed = 0; }

void team_share(const Pass *pass, Task *task, int64_t items) {
    Team *team = pass->team;
    uint64_t size = team->size;
    if (items == 1) {
        task(pass, 0, 0);
        return;
    }
    team->pass = pass, team->task = task, team->undone = items;
    for (uint64_t i = 0; i < size; i++)
        team->members[i].items = items * i / size | items * (i + 1) / size << 32;
    team->stage++;
    work(team, 0);
    for (unsigned spins = 0; team->undone;) idle(&spins);
}

// The caller's thread is one of the team. If the system refuses a helper, the team is smaller.
EXPORTED Team *mercury_open(int64_t threads) {
    size_t bytes = sizeof(Team) + threads * sizeof(Member);
    Team *team = aligned_alloc(64, bytes);
    if (!team) return NULL;
    memset(team, 0, bytes);
    team->process = getpid();
    sigset_t all, before;  // Signals are for Python's threads.
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (team->size = 1; team->size < threads; team->size++) {
        Member *member = &team->members[team->size];
        member->team = team;
        if (pthread_create(&member->thread, NULL, help, member)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return team;
}

EXPORTED void mercury_close(Team *team) {
    team->is_closed = 1;
    team_wake(team);
    // A forked child has none of the helpers.
    for (int i = 1; i < team->size && team->process == getpid(); i++)
        pthread_join(team->members[i].thread, NULL);
    free(team);
}
