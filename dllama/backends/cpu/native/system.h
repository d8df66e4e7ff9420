// All that the core asks of the operating system. A port replaces system.c and nothing else.
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { APART = 128 }; // keeps two values out of one cache line: some CPUs fetch lines in pairs

void *allocate(size_t bytes); // aligned to APART; NULL if the system refuses
void *allocate_lasting(size_t bytes); // the same, on huge pages where the system has them
void release(void *memory);

double seconds_now(void);
void yield_core(void);
bool is_readable(int descriptor); // on Windows, a socket
bool arm_has_dot_product(void);
bool arm_has_int8_matrices(void);
bool request_tiles(void); // whether this process may use AMX from now on
// Changes in a forked child, which has none of its parent's threads.
int process_generation(void);

typedef struct Thread Thread;
// One of `count` that work together, of which the caller is number 0. NULL if the system refuses.
Thread *thread_start(void *(*body)(void *), void *argument, int index, int count);
void thread_join(Thread *thread);

// A lock, and a condition to sleep on while holding it.
typedef struct Monitor Monitor;
Monitor *monitor_open(void); // NULL if the system refuses
void monitor_close(Monitor *monitor);
void monitor_enter(Monitor *monitor);
void monitor_leave(Monitor *monitor);
void monitor_sleep(Monitor *monitor);
void monitor_wake_all(Monitor *monitor);
