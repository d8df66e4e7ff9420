// The block formats. In all of them, value = scale * (code - zero) + minimum.
#pragma once

#include "api.h"

#define INLINE static inline __attribute__((always_inline))

enum { SLICE = 32 }; // the columns that share an activation scale

typedef struct {
    int values, bytes;     // of a block
    int halves_at, halves; // a block is 32-bit words, with 16-bit fields before or after them
    int bits;              // of a code; 8-bit codes are signed
    int zero;
    int group; // the values that share a scale and a minimum
    bool has_minimum;
} Layout;

static const Layout LAYOUTS[FORMAT_COUNT] = {
    [F32] = {1, 4, 0, 0, 0, 0, 0, false},
    [F16] = {1, 2, 0, 1, 0, 0, 0, false},
    [BF16] = {1, 2, 0, 1, 0, 0, 0, false},
    [Q4_0] = {32, 18, 0, 1, 4, 8, 32, false},
    [Q4_1] = {32, 20, 0, 2, 4, 0, 32, true},
    [Q5_0] = {32, 22, 0, 1, 5, 16, 32, false},
    [Q5_1] = {32, 24, 0, 2, 5, 0, 32, true},
    [Q8_0] = {32, 34, 0, 1, 8, 0, 32, false},
    [Q2_K] = {256, 84, 80, 2, 2, 0, 16, true},
    [Q3_K] = {256, 110, 108, 1, 3, 4, 16, false},
    [Q4_K] = {256, 144, 0, 2, 4, 0, 32, true},
    [Q5_K] = {256, 176, 0, 2, 5, 0, 32, true},
    [Q6_K] = {256, 210, 208, 1, 6, 32, 16, false},
    [IQ4_NL] = {32, 18, 0, 1, 8, 0, 32, false},
    [IQ4_XS] = {256, 136, 0, 2, 8, 0, 32, false},
};

#define EACH_QUANTIZED_FORMAT(X) \
    X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_NL) \
    X(IQ4_XS)

INLINE bool is_quantized(Format format) { return LAYOUTS[format].values > 1; }
INLINE int block_words(Format format) { return LAYOUTS[format].bytes / 4 - LAYOUTS[format].halves / 2; }

INLINE size_t row_bytes(Format format, int columns) {
    return (size_t)(columns / LAYOUTS[format].values) * LAYOUTS[format].bytes;
}

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int count, int size) { return (count + size - 1) / size; }
INLINE size_t round_up(size_t count, size_t size) { return (count + size - 1) / size * size; }
