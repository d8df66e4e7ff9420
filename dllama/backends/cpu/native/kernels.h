// The table of vector routines that each instruction set fills, from the one source in kernels/.
#pragma once

#include "course.h"
#include "draw.h"

enum {
    MAX_LANES = 16,
    TASK_ROWS = 64,    // the most matrix rows in a task without matrix tiles: whole strips of any format
    TASK_TOKENS = 132, // likewise its input rows: whole tiles of any instruction set
    TILE_TOKENS = 16,  // the input rows in a matrix tile
    TILED_FROM = 24,   // input rows, from which tiles make up for widening the weights; for experts, on average
    THIN_STRETCH = 256, // the columns in a task of a thin product
    BF16_SLICE_BYTES = 2 * SLICE,
    LOGIT_RUN = 256,   // logits are summarised in runs of this many
    MASS_RUN = 256,    // and weighed: 16 vectors or more
    RATED_COLUMNS = 32, // of a state, that a scan with a rate takes at once
};

#define LOG2_E 1.44269504088896341f

// A slice of an input row, rounded to int8 for matrices of one format.
typedef struct {
    int8_t codes[SLICE];
    float scale;
    union {
        int32_t start; // formats with a zero: what the group's dot product starts from
        float sum;     // formats with a minimum: the sum of the group's values
    } groups[2];
} Slice;

// sums[token][row] = weights[row] . x[token], for up to TASK_ROWS repacked rows, or more in matrix tiles.
typedef struct {
    Format format;
    const uint8_t *weights;
    Course course;
    int rows, columns, tokens;
    const uint8_t *x;              // rows of floats, of bf16 or of Slices
    size_t x_stride, slice_stride; // in bytes
    float *sums;                   // [tokens][TASK_ROWS]
} Strips;

// Each further TASK_ROWS rows have their sums after those of the last, whose tokens fill whole tiles.
INLINE size_t sums_place(int row, int tokens) {
    return (row - row % TASK_ROWS) * round_up(tokens, TILE_TOKENS) + row % TASK_ROWS;
}

// out[token][lane] (+)= the sum over k of x[token][k] * w[k][lane]. Lanes are rounded up to vectors.
typedef struct {
    Format format; // of w: F32, F16 or BF16
    const uint8_t *w;
    size_t w_stride; // in values, as the other strides are
    int lanes, depth, tokens;
    const float *x;
    size_t x_stride;
    float *out;
    size_t out_stride;
    bool accumulate;
    ptrdiff_t ahead; // prefetches this many bytes past what it reads of w
} FloatProduct;

typedef void FloatMultiplier(const FloatProduct *);

// One query's running softmax. Scores are in powers of two.
typedef struct {
    float totals[MAX_LANES]; // their sum is the denominator
    float peak;
    int first, stop; // the positions that it sees
} Softmax;

typedef struct {
    float peak, total; // the largest logit, and the sum of exp((logit - peak) / temperature)
} LogitRun;

typedef enum { BY_MASS, BY_COUNT } Measure;

typedef struct {
    double total;        // of the masses
    double mean, spread; // of their logarithms to base 2, each counting by its mass
} Weighing;

// One head and one row of a Scan. States are [keys][values].
typedef struct {
    const float *before;
    float *after;
    int keys, values;
    const float *q, *k, *v, *decay, *a, *b; // without a, there is no delta term
    bool reads_first;
    const float *bonus; // may be NULL
    float *y, *bonus_y;
} HeadStep;

// Some value columns of one head, and one row, of a Scan with a rate. States are [keys][values].
typedef struct {
    const float *before;
    float *after;
    int keys, values;
    const float *q, *k, *v;
    float decay, rate;
    bool corrects;
    bool fetches_next; // the state that follows `before` in memory
    float *y;
} RatedStep;

// Some channels and one row of a Convolve. States are [taps - 1][channels], the oldest first.
typedef struct {
    const float *before;
    float *after;
    int channels, taps;
    const float *x, *weight, *bias; // the bias may be NULL
    size_t weight_stride;           // from tap to tap
    float *y;
} TapsStep;

// Some channels and one row of a ScalarScan. States are [numerator, denominator, exponent][channels].
typedef struct {
    const float *before;
    float *after;
    int channels;
    const float *k, *v, *decay, *first;
    float *y;
} AverageStep;

// Some channels and one row of one half of a Summarize. Its state is as a ScalarScan's.
typedef struct {
    const float *before; // NULL: it is empty
    float *after;
    int channels;
    const float *values, *gates, *bias; // the last two may be NULL
    float *y;
} MeanStep;

struct Kernels {
    const char *name;
    int lanes;
    void (*repack)(Format, const uint8_t *raw, ptrdiff_t stride, int rows, int blocks, uint8_t *strip);
    void (*dequantize)(Format, const uint8_t *raw, size_t blocks, float *values);
    void (*multiply_slices)(const Strips *);
    void (*multiply_tiles)(const Strips *); // NULL without matrix tiles, as the next two are
    void (*to_bf16)(const float *x, int slices, uint8_t *out, size_t slice_stride);
    FloatMultiplier *tiled_float_product; // for F32 or F16; it writes whole tiles of tokens, and whole strips
    void (*multiply_floats)(const Strips *);
    void (*multiply_exactly)(const Strips *);
    FloatMultiplier *float_product;
    void (*normalize)(const float *x, int count, const Norm *, float *out);
    void (*evaluate)(const Formula *, const float *const *sources, const float *const *vectors, int count, float *out);
    void (*advance_head)(const HeadStep *);
    void (*advance_rated)(const RatedStep *);
    void (*convolve)(const TapsStep *);
    void (*advance_averages)(const AverageStep *);
    void (*advance_means)(const MeanStep *);
    void (*quantize)(Format, const float *x, int slices, Slice *out);
    void (*activate)(Activation, float *gate, const float *up, int count);
    void (*add_scaled)(float *sum, const float *x, float factor, int count);
    // totals[row_of[i]] += weights[i] * sums[i], for rows of TASK_ROWS values
    void (*add_to_rows)(float *totals, const float *sums, const int32_t *row_of, const float *weights, int count);
    void (*to_halves)(const float *x, int count, uint16_t *out);
    void (*widen_keys)(const int8_t *codes, const uint16_t *scales, int dim, float *out);
    void (*widen_values)(const int8_t *codes, const uint16_t *scales, int width, float *out);
    void (*transpose)(const FloatProduct *rows, int first_column, int columns, float *out);
    void (*cap_scores)(float *scores, int count, float cap);
    void (*soften)(Softmax *, int queries, int page_start, float *scores, float *out, int width);
    LogitRun (*summarize)(const float *logits, int count, float temperature);
    void (*copy_allowed)(const float *logits, const uint8_t *allowed, int count, float *out);
    float (*largest)(const float *logits, int count);
    Weighing (*weigh)(float *row, int count, float peak, float factor); // its logits become masses
    void (*sum_above)(const float *masses, int count, Measure, const float bars[2], double above[2]);
    int (*collect_between)(const float *masses, int count, float low, float high, int32_t *ids);
    uint32_t (*read)(const uint8_t *memory, size_t bytes, bool fanned, bool unaided);
};

// A strip's rows are interleaved, so that each vector lane owns one.
INLINE int strip_rows(int lanes, Format format) { return lanes * (is_quantized(format) ? 2 : 4); }

// Older Clangs declare the dot product intrinsics only where the whole build may use them.
#if defined(__aarch64__) && \
    (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__) || __clang_major__ >= 16)
#define HAS_NEON_DOT
#endif

// Compilers of these versions come with assemblers that know the instructions.
#if defined(__x86_64__) && (defined(__clang__) ? __clang_major__ >= 13 : __GNUC__ >= 11)
#define HAS_AMX
#define HAS_AVX_VNNI
#endif
#if defined(HAS_NEON_DOT) && (defined(__clang__) ? __clang_major__ >= 16 : __GNUC__ >= 10)
#define HAS_NEON_I8MM
#endif

extern const Kernels amx_kernels, avx512_vnni_kernels, avx_vnni_kernels, avx2_kernels, neon_i8mm_kernels,
    neon_dot_kernels, neon_kernels, portable_kernels, fused_portable_kernels;
