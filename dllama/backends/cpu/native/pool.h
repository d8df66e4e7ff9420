// Persistent threads that share out numbered tasks. The calling thread is number 0.
#pragma once

#include <stdbool.h>

typedef struct Pool Pool;
typedef void Task(const void *job, int task, int thread);
// A few microseconds of what a thread does between jobs. False if there is nothing to do.
typedef bool Chore(void *owner, int thread);

Pool *pool_open(int threads, Chore *chore, void *owner); // NULL if the system refuses
void pool_close(Pool *pool);
// Runs tasks 0 to count - 1 and returns when all are done. One thread calls at a time.
void pool_run(Pool *pool, Task *task, const void *job, int count);
// Puts off the others' sleep, which a caller that expects a job soon must do every millisecond or so.
void pool_keep_awake(Pool *pool);
// How many of the tasks that were dealt to a thread are still to be taken.
int pool_tasks_left(const Pool *pool, int thread);
