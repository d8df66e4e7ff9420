// system.h on POSIX.
#include "system.h"

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

enum { STACK_BYTES = 1 << 20 };

void *allocate(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, APART, bytes ? bytes : 1) ? NULL : memory;
}

void release(void *memory) { free(memory); }

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void yield_core(void) { sched_yield(); }

bool is_readable(int descriptor) { return poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, 0); }

bool arm_has_dot_product(void) {
#if defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

bool arm_has_int8_matrices(void) {
#if defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP2) >> 13 & 1; // older headers lack HWCAP2_I8MM
#else
    return false;
#endif
}

bool request_tiles(void) {
#if defined(__x86_64__) && defined(__linux__)
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 }; // older headers lack both
    return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#else
    return false;
#endif
}

static int generation;
static void count_fork(void) { generation++; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }
int process_generation(void) { return generation; }

struct Thread {
    pthread_t id;
};

Thread *thread_start(void *(*body)(void *), void *argument) {
    Thread *thread = allocate(sizeof(Thread));
    if (!thread) return NULL;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    // The thread inherits a mask that leaves Ctrl-C to the interpreter.
    sigset_t blocked, before;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGINT);
    sigaddset(&blocked, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    int refused = pthread_create(&thread->id, &attributes, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (!refused) return thread;
    release(thread);
    return NULL;
}

void thread_join(Thread *thread) {
    pthread_join(thread->id, NULL);
    release(thread);
}

struct Monitor {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
};

Monitor *monitor_open(void) {
    Monitor *monitor = allocate(sizeof(Monitor));
    if (!monitor) return NULL;
    pthread_mutex_init(&monitor->mutex, NULL);
    pthread_cond_init(&monitor->condition, NULL);
    return monitor;
}

void monitor_close(Monitor *monitor) {
    pthread_cond_destroy(&monitor->condition);
    pthread_mutex_destroy(&monitor->mutex);
    release(monitor);
}

void monitor_enter(Monitor *monitor) { pthread_mutex_lock(&monitor->mutex); }
void monitor_leave(Monitor *monitor) { pthread_mutex_unlock(&monitor->mutex); }
void monitor_sleep(Monitor *monitor) { pthread_cond_wait(&monitor->condition, &monitor->mutex); }
void monitor_wake_all(Monitor *monitor) { pthread_cond_broadcast(&monitor->condition); }
