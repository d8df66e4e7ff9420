// Partial sums as they cross the network: an f32 scale for each block of 32 values, and then all
// the codes, of 8 or 16 bits. Adding them up gives the same bits on every machine.
#include <string.h>

#include "api.h"

#define INLINE static inline __attribute__((always_inline))

enum { BLOCK = 32, LANES = 8, VECTORS = BLOCK / LANES };

// Messages and residuals are not aligned.
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Scale __attribute__((aligned(1), may_alias));
typedef int16_t WideCode __attribute__((aligned(1), may_alias));

// What to read, and where its sum goes.
typedef struct {
    const float *x;
    const uint8_t *const *parts;
    int count;
    size_t blocks;
    float *total;
    uint8_t *packed;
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
    return blocks * sizeof(Scale) + block * (BLOCK << wide);
}

INLINE void pack_block(const float *restrict x, bool wide, Scale *scale, uint8_t *restrict codes) {
    *scale = largest_magnitude(x) / (wide ? INT16_MAX : INT8_MAX);
    float inverse = 1 / *scale;
    if (wide)
        for (int i = 0; i < BLOCK; i++) ((WideCode *)codes)[i] = (int16_t)rounded(x[i] * inverse);
    else
        for (int i = 0; i < BLOCK; i++) codes[i] = (uint8_t)rounded(x[i] * inverse);
}

typedef void Summing(Job job, size_t block, bool wide, Floats sums[VECTORS]);

INLINE void run_blocks(Job job, bool wide, Summing sum_block) {
    for (size_t block = 0; block < job.blocks; block++) {
        Floats sums[VECTORS];
        if (job.total) {
            sum_block(job, block, wide, sums);
            for (int v = 0; v < VECTORS; v++) ((Floats *)job.total)[block * VECTORS + v] += sums[v];
            continue;
        }
        if (!job.x) sum_block(job, block, wide, sums);
        pack_block(job.x ? job.x + block * BLOCK : (const float *)sums, wide, (Scale *)job.packed + block,
                   job.packed + codes_at(job.blocks, block, wide));
    }
}

static inline void sum_portable(Job job, size_t block, bool wide, Floats sums[VECTORS]) {
    float values[BLOCK] = {0};
    for (int part = 0; part < job.count; part++) {
        float scale = ((const Scale *)job.parts[part])[block];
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
        float scale = ((const Scale *)job.parts[part])[block];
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

static void run(Job job, bool wide) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) {
        run_avx2(job, wide);
        return;
    }
#endif
    run_portable(job, wide);
}

EXPORT void dl_wire_pack(const float *x, size_t blocks, bool wide, uint8_t *packed) {
    run((Job){.x = x, .blocks = blocks, .packed = packed}, wide);
}

EXPORT void dl_wire_pack_sum(const uint8_t *const *parts, int count, size_t blocks, bool wide, uint8_t *packed) {
    run((Job){.parts = parts, .count = count, .blocks = blocks, .packed = packed}, wide);
}

EXPORT void dl_wire_add(const uint8_t *const *parts, int count, size_t blocks, bool wide, float *total) {
    run((Job){.parts = parts, .count = count, .blocks = blocks, .total = total}, wide);
}
