// The state that ops share: kernels, threads and scratch memory.
#pragma once

#include <stdatomic.h>

#include "kernels.h"
#include "pool.h"
#include "system.h"

// Grows when it must, and is reused.
typedef struct {
    void *data;
    size_t bytes;
} Scratch;

// The weights that a thread will read first. Only prefetches follow it, so a stale value is harmless.
typedef struct {
    _Atomic uintptr_t next, stop;
    _Atomic uintptr_t twin; // from gate to up; 0 if there is one run
} Upcoming;

typedef struct {
    _Alignas(APART) int64_t streaming_for; // the product of this thread's last task
    bool has_prepared;                     // that product's input, for itself
    int copied_from;                       // the first row of the batch that it has copied
    int next_task;                         // the task whose weights it has begun to fetch
    Upcoming upcoming[READ_AHEAD_PRODUCTS];
} ThreadState;

// What a scratch area holds. One op's areas are live together; only HANDED_OVER outlives its op.
enum { PER_THREAD, PREPARED, HANDED_OVER, SCHEDULE, PARTIALS, SCRATCH_COUNT };

struct Machine {
    const Kernels *kernels;
    Kernels exact; // what stands in for them while a step must be the same on every machine
    Pool *pool;
    int threads;
    bool fanned, unaided; // see prefetch.h
    int64_t products; // how many have been started
    size_t thread_bytes;
    Scratch scratch[SCRATCH_COUNT];
    ThreadState states[];
};

// Both lose what the area held if it grows, and return NULL if it cannot.
void *reserve(Machine *machine, int area, size_t bytes);
void *reserve_per_thread(Machine *machine, size_t bytes);

INLINE void *thread_scratch(const Machine *machine, int thread) {
    return (uint8_t *)machine->scratch[PER_THREAD].data + thread * machine->thread_bytes;
}

// Of one expert, in whole strips.
INLINE int held_rows(const Machine *machine, const Matrix *matrix) {
    return (int)round_up(matrix->rows, strip_rows(machine->kernels->lanes, matrix->format));
}

INLINE float *row_in(const Step *step, Columns columns, size_t row) {
    return step->buffers[columns.buffer] + row * columns.stride + columns.start;
}

INLINE const Outbox *outbox_of(const Op *op, const Step *step) { return op->sends ? step->outbox : NULL; }

// Runs an op and its companions.
typedef Status Runner(Machine *machine, const Op *op, const Step *step);
Runner run_matmuls, run_head_matmul, run_attention, run_route, run_experts, run_by_rows, run_convolve,
    run_scan, run_rated_scan, run_scalar_scan, select_candidates, plan_read_ahead, run_read_streams,
    run_write_streams, run_turn, run_summarize, run_select;
Chore read_ahead;
// One turn of the calling thread's wait for its peers: it reads ahead, and keeps the other threads awake.
void bide_time(Machine *machine);
// For a thread that now starts on it. In idle moments it goes on fetching the next.
void drop_first_upcoming(ThreadState *state);

// A rectangle of partial sums. Its columns are whole blocks, unless it travels as plain floats.
typedef struct {
    const float *values;
    size_t stride;
    int first_row, rows, first_column, columns;
} Patch;

void pack_patch(const Outbox *outbox, const Patch *patch);
