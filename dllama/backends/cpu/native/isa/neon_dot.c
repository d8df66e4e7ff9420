// Armv8.2 with the dot product instructions: the Raspberry Pi 5, Apple silicon, Graviton 2 and later.
#if defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD) && !defined(__clang__)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#include "../kernels.h"

#ifdef HAS_NEON_DOT
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#endif

#define NAME "neon-dot"
#define KERNELS neon_dot_kernels
#include "neon.h"

INLINE int tile_tokens(int bits) { return 4; }

typedef int32x4_t Dot;

INLINE Dot dot_begin(int32_t start) { return vdupq_n_s32(start); }
INLINE Ints dot_end(Dot dot, int32_t start) { return (Ints)dot; }

INLINE Dot dot_step(Dot dot, Words codes, const int8_t *x, int j, int run, bool is_signed) {
    int8x16_t w = (int8x16_t)codes, sixteen = vld1q_s8(x + j / 4 * 16);
    switch (j % 4) { // the lane has to be a literal
    case 0: return vdotq_laneq_s32(dot, w, sixteen, 0);
    case 1: return vdotq_laneq_s32(dot, w, sixteen, 1);
    case 2: return vdotq_laneq_s32(dot, w, sixteen, 2);
    default: return vdotq_laneq_s32(dot, w, sixteen, 3);
    }
}

#include "../kernels/table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#ifdef HAS_NEON_I8MM
#include "neon_i8mm.h"
#endif
#endif
