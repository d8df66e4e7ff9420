// Each thread is dealt a contiguous range of tasks, so that it streams through memory, and takes
// from the far end of the others' ranges when its own is done. A job waits for its tasks and never
// for a thread: one that is asleep or has lost its core is simply robbed.
#include "pool.h"

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#include "system.h"

static const double SPIN_SECONDS = 30e-6, YIELD_SECONDS = 3e-3;

typedef struct {
    _Alignas(APART) _Atomic uint64_t range; // the next task, and above it the end
    Pool *pool;
    Thread *thread;
} Worker;

struct Pool {
    Task *task;
    const void *job;
    Chore *chore;
    void *owner;
    int threads, started, generation;
    _Alignas(APART) atomic_int unfinished;
    _Alignas(APART) atomic_int sleepers;
    atomic_bool closing;
    Monitor *monitor;
    _Alignas(APART) _Atomic double wanted_at;
    Worker workers[];
};

// A forked child has none of the threads, and perhaps a locked monitor. It computes alone.
static bool is_inherited(const Pool *pool) { return pool->generation != process_generation(); }

typedef struct {
    unsigned turns;
    double since, waited;
} Wait;

// One turn of a wait: it spins at first, and then offers the core to other threads.
static void relax(Wait *wait) {
    bool spinning = wait->waited < SPIN_SECONDS;
    if (!spinning) yield_core();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    if (spinning && ++wait->turns % 64) return;
    double now = seconds_now();
    if (!wait->since) wait->since = now;
    wait->waited = now - wait->since;
}

static bool is_empty(uint64_t range) { return (uint32_t)range >= range >> 32; }

static int take(Worker *from, bool own) {
    uint64_t range = atomic_load_explicit(&from->range, memory_order_relaxed);
    while (!is_empty(range))
        if (atomic_compare_exchange_weak(&from->range, &range, own ? range + 1 : range - (1ull << 32)))
            return own ? (int)(uint32_t)range : (int)(range >> 32) - 1;
    return -1;
}

// The job is read only after a task is taken, since it cannot change until that task is reported.
static void work(Pool *pool, int self) {
    for (int turn = 0; turn < pool->threads; turn++) {
        Worker *from = &pool->workers[(self + turn) % pool->threads];
        int done = 0;
        for (int task; (task = take(from, turn == 0)) >= 0; done++) pool->task(pool->job, task, self);
        if (done) atomic_fetch_sub(&pool->unfinished, done);
        if (!atomic_load_explicit(&pool->unfinished, memory_order_relaxed)) return;
    }
}

static bool is_idle(Worker *worker) {
    return is_empty(atomic_load(&worker->range)) && !atomic_load(&worker->pool->closing);
}

static bool may_sleep(const Pool *pool, const Wait *wait) {
    return wait->waited >= YIELD_SECONDS &&
           seconds_now() >= atomic_load_explicit(&pool->wanted_at, memory_order_relaxed) + YIELD_SECONDS;
}

void pool_keep_awake(Pool *pool) { atomic_store_explicit(&pool->wanted_at, seconds_now(), memory_order_relaxed); }

static void *serve(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    int self = (int)(worker - pool->workers);
    while (!atomic_load(&pool->closing)) {
        for (Wait wait = {0}; is_idle(worker); relax(&wait)) {
            // Chores come while the host is at an all-reduce, for which ZeroMQ's thread needs a core.
            if (pool->chore(pool->owner, self)) wait.waited = SPIN_SECONDS;
            if (!may_sleep(pool, &wait)) continue;
            monitor_enter(pool->monitor);
            atomic_fetch_add(&pool->sleepers, 1);
            if (is_idle(worker)) monitor_sleep(pool->monitor);
            monitor_leave(pool->monitor);
            wait = (Wait){0};
        }
        work(pool, self);
    }
    return NULL;
}

static void wake_all(Pool *pool) {
    monitor_enter(pool->monitor);
    atomic_store(&pool->sleepers, 0);
    monitor_wake_all(pool->monitor);
    monitor_leave(pool->monitor);
}

int pool_tasks_left(const Pool *pool, int thread) {
    uint64_t range = atomic_load_explicit(&pool->workers[thread].range, memory_order_relaxed);
    return is_empty(range) ? 0 : (int)((range >> 32) - (uint32_t)range);
}

void pool_run(Pool *pool, Task *task, const void *job, int count) {
    if (count <= 1 || pool->threads == 1 || is_inherited(pool)) {
        for (int index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    pool->task = task;
    pool->job = job;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    uint64_t dealt = count < pool->threads ? count : pool->threads;
    for (uint64_t i = 0; i < dealt; i++) {
        uint64_t first = count * i / dealt, end = count * (i + 1) / dealt;
        atomic_store_explicit(&pool->workers[i].range, first | end << 32, memory_order_release);
    }
    // A thread that falls asleep just now may miss this job. It is robbed, and woken for the next.
    if (atomic_load_explicit(&pool->sleepers, memory_order_relaxed)) wake_all(pool);
    work(pool, 0);
    for (Wait wait = {0}; atomic_load(&pool->unfinished);) relax(&wait);
}

Pool *pool_open(int threads, Chore *chore, void *owner) {
    size_t bytes = sizeof(Pool) + threads * sizeof(Worker);
    Pool *pool = allocate(bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->threads = threads;
    pool->chore = chore;
    pool->owner = owner;
    pool->generation = process_generation();
    pool->monitor = monitor_open();
    for (pool->started = 1; pool->monitor && pool->started < threads; pool->started++) {
        Worker *worker = &pool->workers[pool->started];
        worker->pool = pool;
        worker->thread = thread_start(serve, worker, pool->started, threads);
        if (!worker->thread) break;
    }
    if (pool->monitor && pool->started == threads) return pool;
    pool_close(pool);
    return NULL;
}

void pool_close(Pool *pool) {
    if (pool->monitor && !is_inherited(pool)) {
        atomic_store(&pool->closing, true);
        wake_all(pool);
        for (int i = 1; i < pool->started; i++) thread_join(pool->workers[i].thread);
        monitor_close(pool->monitor);
    }
    release(pool);
}
