// A pool's idle thread stays awake for as long as its caller asks, and sleeps afterwards. The clock is this test's.
#include <stdatomic.h>
#include <unistd.h>

#include "system.h"

enum { PATIENCE_SECONDS = 60, CHORES_PER_TICK = 200 };

static atomic_int milliseconds = 1, chores;

#define seconds_now() (milliseconds * 1e-3)
#include "pool.c"

static bool count_chore(void *owner, int thread) {
    chores++;
    return false;
}

// False if the thread falls asleep instead of seeing the new time.
static bool tick(Pool *pool) {
    milliseconds++;
    for (int enough = chores + CHORES_PER_TICK; chores < enough; yield_core())
        if (pool->sleepers) return false;
    return true;
}

int main(void) {
    alarm(PATIENCE_SECONDS);
    Pool *pool = pool_open(2, count_chore, NULL);
    int awake = 0, lingered = 0;
    for (; awake < 30 && tick(pool); awake++) pool_keep_awake(pool);
    while (lingered < 30 && tick(pool)) lingered++;
    pool_close(pool);
    return awake < 30 || lingered > 5;
}
