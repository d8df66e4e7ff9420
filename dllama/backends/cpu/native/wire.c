// Partial sums as they cross the network: an f32 scale for each block of 32 values, and then all
// the codes, of 8 or 16 bits. Adding them up gives the same bits on every machine.
#include <string.h>

#include "api.h"

enum { BLOCK = 32, LANES = 4 };

// Vectors that every CPU has. Messages are not aligned.
typedef int32_t Lanes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef float Scale __attribute__((aligned(1), may_alias));
typedef int16_t WideCode __attribute__((aligned(1), may_alias));

// Compared as integers, a NaN is the largest, so it travels on in its block's scale.
static inline float largest_magnitude(const float *x) {
    Lanes peaks = {0};
    for (int i = 0; i < BLOCK; i += LANES) {
        Lanes bits = *(const Lanes *)(x + i) & INT32_MAX, above = bits > peaks;
        peaks = (bits & above) | (peaks & ~above);
    }
    int32_t peak = 0;
    for (int lane = 0; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    float magnitude;
    memcpy(&magnitude, &peak, sizeof peak);
    return magnitude + 1e-30f;
}

// The low 16 bits are x rounded to a whole number. Unlike a cast, this is defined for a NaN.
static inline int32_t rounded(float x) {
    float shifted = x + 0x1.8p23f;
    int32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    return bits;
}

EXPORT void dl_wire_pack(const float *restrict x, size_t blocks, bool wide, uint8_t *restrict out) {
    uint8_t *codes = out + blocks * sizeof(Scale);
    for (size_t block = 0; block < blocks; block++, x += BLOCK, codes += BLOCK << wide) {
        float scale = largest_magnitude(x) / (wide ? INT16_MAX : INT8_MAX), inverse = 1 / scale;
        ((Scale *)out)[block] = scale;
        if (wide)
            for (int i = 0; i < BLOCK; i++) ((WideCode *)codes)[i] = (int16_t)rounded(x[i] * inverse);
        else
            for (int i = 0; i < BLOCK; i++) codes[i] = (uint8_t)rounded(x[i] * inverse);
    }
}

EXPORT void dl_wire_sum(const uint8_t *const *parts, int count, size_t blocks, bool wide,
                        float *restrict total) {
    for (size_t block = 0; block < blocks; block++, total += BLOCK) {
        float sums[BLOCK] = {0};
        for (int part = 0; part < count; part++) {
            float scale = ((const Scale *)parts[part])[block];
            const uint8_t *codes = parts[part] + blocks * sizeof(Scale) + block * (BLOCK << wide);
            if (wide)
                for (int i = 0; i < BLOCK; i++) sums[i] += scale * ((const WideCode *)codes)[i];
            else
                for (int i = 0; i < BLOCK; i++) sums[i] += scale * (int8_t)codes[i];
        }
        memcpy(total, sums, sizeof sums);
    }
}
