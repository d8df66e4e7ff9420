// Made by tools/format_tables.py from dllama/graph/weight_formats.py. Do not edit.
#pragma once

static const Layout LAYOUTS[FORMAT_LIMIT] = {
    [F32] = {.values = 1, .bytes = 4},
    [F16] = {.values = 1, .bytes = 2, .narrow_bytes = 2},
    [BF16] = {.values = 1, .bytes = 2, .narrow_bytes = 2},
    [Q4_0] = {.values = 32, .bytes = 18, .narrow_bytes = 2, .bits = 4, .zero = 8, .group = 32},
    [Q4_1] = {.values = 32, .bytes = 20, .narrow_bytes = 4, .bits = 4, .group = 32, .has_minimum = 1},
    [Q5_0] = {.values = 32, .bytes = 22, .narrow_bytes = 2, .bits = 5, .zero = 16, .group = 32},
    [Q5_1] = {.values = 32, .bytes = 24, .narrow_bytes = 4, .bits = 5, .group = 32, .has_minimum = 1},
    [Q8_0] = {.values = 32, .bytes = 34, .narrow_bytes = 2, .bits = 8, .group = 32},
    [Q2_K] = {.values = 256, .bytes = 84, .narrow_at = 80, .narrow_bytes = 4, .bits = 2, .group = 16, .has_minimum = 1},
    [Q3_K] = {.values = 256, .bytes = 110, .narrow_at = 108, .narrow_bytes = 2, .bits = 3, .zero = 4, .group = 16},
    [Q4_K] = {.values = 256, .bytes = 144, .narrow_bytes = 4, .bits = 4, .group = 32, .has_minimum = 1},
    [Q5_K] = {.values = 256, .bytes = 176, .narrow_bytes = 4, .bits = 5, .group = 32, .has_minimum = 1},
    [Q6_K] = {.values = 256, .bytes = 210, .narrow_at = 208, .narrow_bytes = 2, .bits = 6, .zero = 32, .group = 16},
    [IQ4_NL] = {.values = 32, .bytes = 18, .narrow_bytes = 2, .bits = 8, .group = 32},
    [IQ4_XS] = {.values = 256, .bytes = 136, .narrow_bytes = 4, .bits = 8, .group = 32},
    [MXFP4] = {.values = 32, .bytes = 17, .narrow_bytes = 1, .bits = 5, .zero = 15, .group = 32},
    [NVFP4] = {.values = 64, .bytes = 36, .bits = 5, .zero = 15, .group = 16},
    [TQ1_0] = {.values = 256, .bytes = 54, .narrow_at = 52, .narrow_bytes = 2, .bits = 2, .zero = 1, .group = 32},
    [TQ2_0] = {.values = 256, .bytes = 66, .narrow_at = 64, .narrow_bytes = 2, .bits = 2, .zero = 1, .group = 32},
    [IQ1_S] = {.values = 256, .bytes = 50, .narrow_bytes = 2, .bits = 5, .zero = 9, .group = 32, .grid_rows = 2048},
    [IQ1_M] = {.values = 256, .bytes = 56, .narrow_at = 48, .narrow_bytes = 8, .bits = 5, .zero = 9, .group = 16, .grid_rows = 2048},
    [IQ2_XXS] = {.values = 256, .bytes = 66, .narrow_bytes = 2, .bits = 7, .zero = 43, .group = 32, .grid_rows = 256},
    [IQ2_XS] = {.values = 256, .bytes = 74, .narrow_bytes = 2, .bits = 7, .zero = 43, .group = 16, .grid_rows = 512},
    [IQ2_S] = {.values = 256, .bytes = 82, .narrow_bytes = 2, .bits = 7, .zero = 43, .group = 16, .grid_rows = 1024},
    [IQ3_XXS] = {.values = 256, .bytes = 98, .narrow_bytes = 2, .bits = 7, .zero = 62, .group = 32, .grid_rows = 256},
    [IQ3_S] = {.values = 256, .bytes = 110, .narrow_bytes = 2, .bits = 5, .zero = 15, .group = 32, .grid_rows = 512},
    [Q4_K_QUARTER] = {.values = 64, .bytes = 40, .narrow_bytes = 4, .bits = 4, .group = 32, .has_minimum = 1},
    [Q5_K_QUARTER] = {.values = 64, .bytes = 48, .narrow_bytes = 4, .bits = 5, .group = 32, .has_minimum = 1},
    [Q6_K_QUARTER] = {.values = 64, .bytes = 54, .narrow_at = 52, .narrow_bytes = 2, .bits = 6, .zero = 32, .group = 16},
};

// Each with the first format that is multiplied like it, once both are unpacked.
#define EACH_QUANTIZED_FORMAT(X) \
    X(Q4_0, Q4_0) \
    X(Q4_1, Q4_1) \
    X(Q5_0, Q5_0) \
    X(Q5_1, Q5_1) \
    X(Q8_0, Q8_0) \
    X(Q2_K, Q2_K) \
    X(Q3_K, Q3_K) \
    X(Q4_K, Q4_1) \
    X(Q5_K, Q5_1) \
    X(Q6_K, Q6_K) \
    X(IQ4_NL, Q8_0) \
    X(IQ4_XS, Q8_0) \
    X(MXFP4, Q5_0) \
    X(NVFP4, NVFP4) \
    X(TQ1_0, TQ1_0) \
    X(TQ2_0, TQ1_0) \
    X(IQ1_S, Q5_0) \
    X(IQ1_M, NVFP4) \
    X(IQ2_XXS, IQ2_XXS) \
    X(IQ2_XS, IQ2_XS) \
    X(IQ2_S, IQ2_XS) \
    X(IQ3_XXS, IQ2_XXS) \
    X(IQ3_S, Q5_0) \
    X(Q4_K_QUARTER, Q4_1) \
    X(Q5_K_QUARTER, Q5_1) \
    X(Q6_K_QUARTER, Q6_K)

#define EACH_UNLIKE_FORMAT(X) \
    X(Q4_0) \
    X(Q4_1) \
    X(Q5_0) \
    X(Q5_1) \
    X(Q8_0) \
    X(Q2_K) \
    X(Q3_K) \
    X(Q6_K) \
    X(NVFP4) \
    X(TQ1_0) \
    X(IQ2_XXS) \
    X(IQ2_XS)
