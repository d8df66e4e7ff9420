// A slow core must delay a job by no more than the task in its hands. Here thread 1 does not finish a
// task until all others are done, so a pool that left it the rest of its range would never return.
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "pool.h"
#include "system.h"

enum { THREADS = 3, TASKS = 60, PATIENCE_SECONDS = 60 };

static atomic_int runs[TASKS], finished, slow_tasks;

static void task(const void *job, int index, int thread) {
    if (thread == 1) {
        slow_tasks++;
        while (finished < TASKS - 1) yield_core();
    }
    // The others leave it time to take one.
    for (double start = seconds_now(); !slow_tasks && seconds_now() < start + 0.01;) yield_core();
    runs[index]++;
    finished++;
}

static bool no_chore(void *owner, int thread) { return false; }

int main(void) {
    alarm(PATIENCE_SECONDS);
    Pool *pool = pool_open(THREADS, no_chore, NULL);
    int jobs = 0;
    for (; !slow_tasks; jobs++) {
        finished = 0;
        pool_run(pool, task, NULL, TASKS);
    }
    pool_close(pool);
    for (int index = 0; index < TASKS; index++)
        if (runs[index] != jobs) return printf("task %d ran %d times in %d jobs\n", index, runs[index], jobs), 1;
    return 0;
}
