// system.h on Windows, and on POSIX systems.
#include "system.h"

enum { STACK_BYTES = 1 << 20 };

#ifdef _WIN32
#include <malloc.h>
#include <winsock2.h>
#include <windows.h>

void *allocate(size_t bytes) { return _aligned_malloc(bytes ? bytes : 1, APART); }
void *allocate_lasting(size_t bytes) { return allocate(bytes); }
void release(void *memory) { _aligned_free(memory); }

double seconds_now(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (double)ticks.QuadPart / (double)per_second.QuadPart;
}

void yield_core(void) { SwitchToThread(); }

bool is_readable(int descriptor) {
    fd_set sockets = {.fd_count = 1, .fd_array = {(SOCKET)descriptor}};
    return select(0, &sockets, NULL, NULL, &(struct timeval){0});
}

// Windows needs no request: it gives a thread the tiles' state at their first use.
bool request_tiles(void) {
    enum { TILE_DATA = 18 };
    return GetEnabledXStateFeatures() >> TILE_DATA & 1;
}

int process_generation(void) { return 0; }

struct Thread {
    HANDLE handle;
    void *(*body)(void *);
    void *argument;
};

static DWORD WINAPI run_body(void *argument) {
    Thread *thread = argument;
    thread->body(thread->argument);
    return 0;
}

static bool is_confined(void) {
    DWORD_PTR allowed, present;
    return GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present) && allowed != present;
}

// Before Windows 11 a process's threads stay in one group of at most 64 processors. This lays a
// pool over all the groups, starting with the caller's, unless the user has set an affinity.
static void choose_group(HANDLE thread, int index, int count) {
    WORD groups = GetActiveProcessorGroupCount();
    GROUP_AFFINITY own;
    if (groups < 2 || is_confined() || !GetThreadGroupAffinity(GetCurrentThread(), &own)) return;
    DWORD place = GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) * index / count;
    for (WORD turn = 0; turn < groups; turn++) {
        WORD group = (own.Group + turn) % groups;
        DWORD size = GetActiveProcessorCount(group);
        if (place < size) {
            SetThreadGroupAffinity(thread, &(GROUP_AFFINITY){.Mask = ~0ull >> (64 - size), .Group = group}, NULL);
            return;
        }
        place -= size;
    }
}

Thread *thread_start(void *(*body)(void *), void *argument, int index, int count) {
    Thread *thread = allocate(sizeof(Thread));
    if (!thread) return NULL;
    *thread = (Thread){.body = body, .argument = argument};
    thread->handle = CreateThread(NULL, STACK_BYTES, run_body, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (!thread->handle) {
        release(thread);
        return NULL;
    }
    choose_group(thread->handle, index, count);
    return thread;
}

void thread_join(Thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
    release(thread);
}

struct Monitor {
    SRWLOCK lock;
    CONDITION_VARIABLE condition;
};

Monitor *monitor_open(void) {
    Monitor *monitor = allocate(sizeof(Monitor));
    if (monitor) *monitor = (Monitor){SRWLOCK_INIT, CONDITION_VARIABLE_INIT};
    return monitor;
}

void monitor_close(Monitor *monitor) { release(monitor); }
void monitor_enter(Monitor *monitor) { AcquireSRWLockExclusive(&monitor->lock); }
void monitor_leave(Monitor *monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
void monitor_sleep(Monitor *monitor) { SleepConditionVariableSRW(&monitor->condition, &monitor->lock, INFINITE, 0); }
void monitor_wake_all(Monitor *monitor) { WakeAllConditionVariable(&monitor->condition); }

#else
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <pthread/qos.h>
#include <sys/sysctl.h>
#endif

void *allocate(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, APART, bytes ? bytes : 1) ? NULL : memory;
}

void *allocate_lasting(size_t bytes) {
#ifdef __linux__
    enum { HUGE_PAGE_BYTES = 2 << 20 };
    void *memory;
    if (bytes >= HUGE_PAGE_BYTES && !posix_memalign(&memory, HUGE_PAGE_BYTES, bytes)) {
        madvise(memory, bytes, MADV_HUGEPAGE); // a refusal only costs speed
        return memory;
    }
#endif
    return allocate(bytes);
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
#elif defined(__APPLE__)
    int present = 0;
    size_t size = sizeof present;
    return !sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, NULL, 0) && present;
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

Thread *thread_start(void *(*body)(void *), void *argument, int index, int count) {
    Thread *thread = allocate(sizeof(Thread));
    if (!thread) return NULL;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
#ifdef __APPLE__
    // macOS has no affinity: a thread's class steers it to the performance cores.
    pthread_attr_set_qos_class_np(&attributes, QOS_CLASS_USER_INITIATED, 0);
#endif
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
#endif
