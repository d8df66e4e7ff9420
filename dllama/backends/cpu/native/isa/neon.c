// Armv8.0 without the dot product instructions: the Raspberry Pi 3 and 4.
#ifdef __aarch64__
#include <arm_neon.h>

#define NAME "neon"
#define KERNELS neon_kernels
#include "neon.h"

INLINE int tile_tokens(int bits) { return 3; }

typedef struct {
    Ints sum;
    int16x8_t low, high; // four sums for each of two lanes
} Dot;

INLINE Dot dot_begin(int32_t start) { return (Dot){.sum = {0}}; }
INLINE Ints dot_end(Dot dot, int32_t start) { return dot.sum + start; }

INLINE Dot dot_step(Dot dot, Words codes, const int8_t *x, int j, int run, bool is_signed) {
    int8x16_t w = (int8x16_t)codes, four = (int8x16_t)splat_int(read_int(x + 4 * j));
    if (is_signed) run = 2; // a step adds one product to each sum here, not two
    if (j % run) {
        dot.low = vmlal_s8(dot.low, vget_low_s8(w), vget_low_s8(four));
        dot.high = vmlal_high_s8(dot.high, w, four);
    } else {
        dot.low = vmull_s8(vget_low_s8(w), vget_low_s8(four));
        dot.high = vmull_high_s8(w, four);
    }
    if (j % run < run - 1) return dot;
    dot.sum = is_signed ? dot.sum + (Ints)vpaddq_s32(vpaddlq_s16(dot.low), vpaddlq_s16(dot.high))
                        : (Ints)vpadalq_s16((int32x4_t)dot.sum, vpaddq_s16(dot.low, dot.high));
    return dot;
}

#include "../kernels/table.h"
#endif
