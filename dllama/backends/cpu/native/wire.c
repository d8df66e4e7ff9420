// Partial sums as they cross the network: an f32 scale for each block of 32 values, and then all
// the codes, of 8 or 16 bits; or plain floats. Adding them up gives the same bits on every machine.
#include <string.h>

#include "machine.h"

enum { BLOCK = 32, LANES = 8, VECTORS = BLOCK / LANES, TASK_BLOCKS = 512, CODES_AHEAD = 1536 };

// Messages and residuals are not aligned.
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Unaligned __attribute__((aligned(1), may_alias));
typedef int16_t WideCode __attribute__((aligned(1), may_alias));

// What to read, and where its sum goes.
typedef struct {
    const float *x;
    const uint8_t *const *parts;
    int count;
    size_t blocks, first, stop; // of the whole, and those of a task
    float *total;
    uint8_t *packed;
    bool fanned;
} Job;

INLINE int32_t bits_of(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

// Compared as integers, a NaN is the largest, so it travels on in its block's scale.
INLINE float largest_magnitude(const float *x) {
    int32_t peak = 0;
    _Pragma("GCC unroll 1") // unrolled first, the loop would stay scalar
    for (int i = 0; i < BLOCK; i++) {
        int32_t bits = bits_of(x[i]) & INT32_MAX;
        peak = bits > peak ? bits : peak;
    }
    float magnitude;
    memcpy(&magnitude, &peak, sizeof peak);
    return magnitude + 1e-30f;
}

// The low 16 bits are x rounded to a whole number. Unlike a cast, this is defined for a NaN.
INLINE int32_t rounded(float x) { return bits_of(x + 0x1.8p23f); }

INLINE size_t codes_at(size_t blocks, size_t block, bool wide) {
    return blocks * sizeof(float) + block * (BLOCK << wide);
}

INLINE void pack_block(const float *restrict x, bool wide, Unaligned *scale, uint8_t *restrict codes) {
    *scale = largest_magnitude(x) / (wide ? INT16_MAX : INT8_MAX);
    float inverse = 1 / *scale;
    if (wide)
        for (int i = 0; i < BLOCK; i++) ((WideCode *)codes)[i] = (int16_t)rounded(x[i] * inverse);
    else
        for (int i = 0; i < BLOCK; i++) codes[i] = (uint8_t)rounded(x[i] * inverse);
}

// A lane's rows and messages are too large to have stayed in this core's cache.
INLINE void prefetch_past(Job job, size_t block, bool wide) {
    const float *floats = job.total ? job.total : job.x;
    for (size_t at = 0; floats && at < BLOCK * sizeof(float); at += CACHE_LINE)
        prefetch_run((uintptr_t)(floats + block * BLOCK) + at + lookahead(job.fanned), job.fanned);
    if (!wide && block % 2) return;
    size_t codes = codes_at(job.blocks, block, wide) + CODES_AHEAD;
    for (int part = 0; part < job.count; part++) prefetch_run((uintptr_t)job.parts[part] + codes, false);
    if (job.packed) prefetch_to_write((const void *)((uintptr_t)job.packed + codes), 1);
}

typedef void Summing(Job job, size_t block, bool wide, Floats sums[VECTORS]);

INLINE void run_blocks(Job job, bool wide, Summing sum_block) {
    for (size_t block = job.first; block < job.stop; block++) {
        Floats sums[VECTORS];
        if (job.blocks > TASK_BLOCKS) prefetch_past(job, block, wide);
        if (job.total) {
            sum_block(job, block, wide, sums);
            for (int v = 0; v < VECTORS; v++) ((Floats *)job.total)[block * VECTORS + v] += sums[v];
            continue;
        }
        if (!job.x) sum_block(job, block, wide, sums);
        pack_block(job.x ? job.x + block * BLOCK : (const float *)sums, wide, (Unaligned *)job.packed + block,
                   job.packed + codes_at(job.blocks, block, wide));
    }
}

static inline void sum_portable(Job job, size_t block, bool wide, Floats sums[VECTORS]) {
    float values[BLOCK] = {0};
    for (int part = 0; part < job.count; part++) {
        float scale = ((const Unaligned *)job.parts[part])[block];
        const uint8_t *codes = job.parts[part] + codes_at(job.blocks, block, wide);
        for (int i = 0; i < BLOCK; i++) values[i] += scale * (wide ? ((const WideCode *)codes)[i] : (int8_t)codes[i]);
    }
    memcpy(sums, values, sizeof values);
}

static void run_portable(Job job, bool wide) {
    wide ? run_blocks(job, true, sum_portable) : run_blocks(job, false, sum_portable);
}

#if defined(__x86_64__)
// With AVX2 this form becomes one instruction, and the sums stay in registers.
#define WIDENED(c) (Ints){(c)[0], (c)[1], (c)[2], (c)[3], (c)[4], (c)[5], (c)[6], (c)[7]}

static inline void sum_avx2(Job job, size_t block, bool wide, Floats sums[VECTORS]) {
    for (int v = 0; v < VECTORS; v++) sums[v] = (Floats){0};
    for (int part = 0; part < job.count; part++) {
        float scale = ((const Unaligned *)job.parts[part])[block];
        const uint8_t *codes = job.parts[part] + codes_at(job.blocks, block, wide);
        for (int v = 0; v < VECTORS; v++) {
            Ints whole = wide ? WIDENED((const WideCode *)codes + v * LANES) : WIDENED((const int8_t *)codes + v * LANES);
            sums[v] += scale * __builtin_convertvector(whole, Floats);
        }
    }
}

__attribute__((target("avx2"))) static void run_avx2(Job job, bool wide) {
    wide ? run_blocks(job, true, sum_avx2) : run_blocks(job, false, sum_avx2);
}
#endif

static void run_floats(const WirePass *pass, size_t first, size_t count) {
    float sums[TASK_BLOCKS * BLOCK];
    memcpy(sums, (pass->x ? (const uint8_t *)pass->x : pass->parts[0]) + first * sizeof(float), count * sizeof(float));
    for (int part = 1; part < pass->count; part++)
        for (size_t i = 0; i < count; i++) sums[i] += ((const Unaligned *)pass->parts[part])[first + i];
    if (pass->total)
        for (size_t i = 0; i < count; i++) pass->total[first + i] += sums[i];
    else memcpy(pass->packed + first * sizeof(float), sums, count * sizeof(float));
}

static void run_task(const void *argument, int task, int thread) {
    const WirePass *pass = argument;
    size_t first = (size_t)task * TASK_BLOCKS * BLOCK, count = pass->values - first;
    if (count > TASK_BLOCKS * BLOCK) count = TASK_BLOCKS * BLOCK;
    if (pass->code_bytes == sizeof(float)) {
        run_floats(pass, first, count);
        return;
    }
    Job job = {.x = pass->x, .parts = pass->parts, .count = pass->count, .blocks = pass->values / BLOCK,
               .first = first / BLOCK, .stop = (first + count) / BLOCK, .total = pass->total,
               .packed = pass->packed, .fanned = pass->machine && pass->machine->fanned};
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) {
        run_avx2(job, pass->code_bytes == 2);
        return;
    }
#endif
    run_portable(job, pass->code_bytes == 2);
}

void dl_wire(const WirePass *pass) {
    int tasks = (int)(round_up(pass->values, TASK_BLOCKS * BLOCK) / (TASK_BLOCKS * BLOCK));
    if (pass->machine) pool_run(pass->machine->pool, run_task, pass, tasks);
    else
        for (int task = 0; task < tasks; task++) run_task(pass, task, 0);
}
