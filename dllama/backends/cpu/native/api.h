// What the library exports. cffi reads this file too, without a preprocessor: it may hold only
// declarations, and its constants must be enums.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "format_ids.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum { PAGE_POSITIONS = 64, MAX_HEAD_DIM = 576, MAX_NODES = 64, MAX_STREAMS = 8 };
enum { MAX_PARTS = 3, MAX_TOGETHER = 8 }; // matrices in a product, and products in a job
enum { MAX_SOURCES = 3, MAX_VECTORS = 2, MAX_CONSTANTS = 3, MAX_TERMS = 16, MAX_DEPTH = 4 };

typedef enum { LINEAR, SILU, GELU_TANH, CLAMPED, LIMITED } Activation;
typedef enum { SCORING_SOFTMAX, SCORING_SIGMOID, SCORING_ROOT_SOFTPLUS } Scoring;
typedef enum { OK, OUT_OF_MEMORY, BAD_INDEX, CLOSED } Status;

typedef enum {
    OP_MATMUL, OP_HEAD_MATMUL, OP_ATTEND, OP_ROUTE, OP_EXPERTS, OP_ADD, OP_MAP, OP_NORMALIZE, OP_SHIFT,
    OP_CONVOLVE, OP_SCAN, OP_RATED_SCAN, OP_SCALAR_SCAN, OP_KEEP_WANTED, OP_CANDIDATES, OP_SEND,
    OP_READ_AHEAD, OP_READ_STREAMS, OP_WRITE_STREAMS, OP_TURN, OP_SUMMARIZE, OP_SELECT, OP_KIND_COUNT
} OpKind;

typedef enum {
    TERM_SOURCE, TERM_VECTOR, TERM_CONSTANT,
    TERM_ADD, TERM_SUBTRACT, TERM_MULTIPLY,
    TERM_EXP, TERM_TANH, TERM_SIGMOID, TERM_RELU, TERM_SOFTPLUS, TERM_GELU, TERM_EXACT_GELU, TERM_SIGNED_ROOT
} TermKind;

typedef struct Kernels Kernels;
typedef struct Machine Machine;
typedef struct Op Op;

typedef struct {
    int buffer; // in the step's list
    int stride; // the buffer's width
    int start, width;
} Columns;

typedef struct {
    int pool;      // in the step's list
    size_t offset; // where the op's part of a page or slot starts
} State;

typedef struct {
    uint8_t *data;      // repacked; aligned to 64 bytes
    const float *scale; // [expert]; it multiplies the product, before the bias is added
    const float *bias;  // [expert][row]
    Format format;
    int rows, columns;
    bool int8; // its input is rounded to that
} Matrix;

// Where a norm is optional, there is none without a weight.
typedef struct {
    const float *weight, *bias;
    float eps;
    bool centered;
} Norm;

typedef struct {
    uint8_t kind, operand;
} Term;

// In postfix order.
typedef struct {
    Term terms[MAX_TERMS];
    int term_count;
    float constants[MAX_CONSTANTS];
} Formula;

typedef struct {
    Norm norm;
    Matrix parts[MAX_PARTS]; // side by side; with an activation, gate and up
    int part_count;
    Activation activation;
    Formula then; // of the result alone; may be empty
    bool accumulate;
    bool hands_over, is_handed; // the result skips dst, and becomes the next op's prepared input
} MatMul;

typedef struct {
    Matrix matrix;
    int heads, passed;
} HeadMatMul;

typedef struct {
    const float *frequencies;
    float *turns;   // [step rows][cos, sin][pairs], shared by the layers
    int64_t serial; // the step that `turns` was made for
    int pairs, offset;
    float magnitude;
    bool interleaved;
} Rope;

typedef struct {
    Rope *rope;
    Norm q_norm, k_norm;
    Format kv_format; // F32, F16 or Q8_0
    int heads, kv_heads, head_dim, group, group_offset, window, dst_offset, latent;
    float scale, cap;
    const float *sinks;
    float growth;
    int growth_period; // 0: queries do not grow
    bool stores;
    int stride, selection_size; // both are 0 if it sees a key for each position
    Columns selection;
    bool totals;
    bool rounds; // its factors may be cut to 16 bits of precision
} Attention;

typedef struct {
    Attention cache;
    Columns weights; // there may be none
} Select;

typedef struct {
    const Rope *rope;
    Norm norm; // without an epsilon, there is none
    int head_dim, lag;
} TurnHeads;

typedef struct {
    const float *bias;
    int size, halves;
} Summarize;

typedef struct {
    Columns gates, normed;
    int count, rounds;
    float factor, floor; // when writing, the factor is the slope
    Norm norm;
} Streams;

typedef struct {
    Norm norm;
    const Matrix *router; // F32 or BF16, which may change between steps
    const float *bias;
    int active, groups, kept_groups;
    bool normalize, exact;
    Scoring scoring;
    Columns listed; // there may be none
    const float *selection_bias, *expert_scales;
    float scale;
} Route;

typedef struct {
    Norm norm;
    Matrix parts[2], down; // gate and up, or up alone
    int part_count;
    Activation activation; // of two parts
    Formula then;          // of one
    Columns routes;
    int active, first, held;
    bool accumulate;
} Experts;

typedef struct {
    const float *bias;
    Norm norm;
} Add;

typedef struct {
    Formula formula;
    Columns sources[MAX_SOURCES];
    int repeats[MAX_SOURCES];
    const float *vectors[MAX_VECTORS];
    int source_count;
} Map;

typedef struct {
    Norm norm;
    int group;
} Normalize;

typedef struct {
    const float *weight, *bias; // the weight is [tap][column]
    int taps;
} Convolve;

typedef struct {
    int heads, key_size, value_size;
    int q, k, v, decay, a, b; // columns of src
    bool has_delta, reads_first;
    const float *bonus;
} Scan;

typedef struct {
    int heads, group, key_size, value_size;
    int q, k, v, decay, rate; // columns of src
    bool corrects;
} RatedScan;

typedef struct {
    const float *decay, *first;
} ScalarScan;

enum { READ_AHEAD_PRODUCTS = 2 };

typedef struct {
    const Op *products[READ_AHEAD_PRODUCTS]; // the first of the next segment, or NULL
    int cache_bytes;                         // how much of them each thread may fetch
} ReadAhead;

// graph/ops.py says what each computes.
struct Op {
    OpKind kind;
    int companions; // how many of the ops after it run in its job
    int grain;      // if set, threads may share a row of that job, cut on multiples of this
    bool sends;     // the result of a product or of experts goes to the step's outbox, and may skip dst
    Columns src, dst;
    State state;
    union {
        MatMul matmul;
        HeadMatMul head_matmul;
        Attention attention;
        Route route;
        Experts experts;
        Add add;
        Map map;
        Normalize normalize;
        Convolve convolve;
        Scan scan;
        RatedScan rated_scan;
        ScalarScan scalar_scan;
        Streams streams;
        TurnHeads turn;
        Summarize summarize;
        Select select;
        int choosable;
        ReadAhead read_ahead;
    };
    double seconds; // grows while the step is timed
};

// One pool, as a step sees it.
typedef struct {
    const int32_t *ids; // of pages [sequences][width], or of slots [all rows][read, write]
    int width;
    uint8_t *const *addresses; // by id
    int count;
    const int32_t *ends; // the last position that each row of the whole step sees; NULL: its own
} Table;

// Where partial sums go, rounded for the network.
typedef struct {
    uint8_t *const *places; // of each row, in one message or another
    int rows, width;
    int code_bytes; // 1 or 2 with a scale for each block, 4 for plain floats
} Outbox;

typedef struct {
    int64_t serial; // differs from step to step, and is never 0
    int rows;
    int first_row, all_rows; // of the whole step, if these rows and their arrays are a micro-batch
    int sequence_count, wanted_count, candidates;
    float *const *buffers;
    const Table *tables;
    const Outbox *outbox;
    const int32_t *positions, *sequences, *wanted;
    const float *temperatures;
    int32_t *best_ids;  // [wanted][candidates], best first
    float *best_logits; // likewise
    float *log_sums;    // [wanted]
    bool timed;
    bool exact; // it gives the same bits with any instruction set
    bool alone; // no other node routes these rows, so an exact Route need not be
} Step;

// The sum of the parts goes to total, or else is packed.
typedef struct {
    size_t values;
    int code_bytes, count;
    float *total;
    bool accumulate;
    uint8_t *packed;
    const uint8_t *parts[MAX_NODES];
} WireSum;

// The kernel sets that this CPU can run, best first; NULL past the last.
EXPORT const Kernels *dl_kernels(int index);
EXPORT const char *dl_kernels_name(const Kernels *kernels);

// NULL if threads or memory are refused.
EXPORT Machine *dl_open(const Kernels *kernels, int threads);
EXPORT void dl_close(Machine *machine);

// Of one expert; experts follow one another.
EXPORT size_t dl_matrix_bytes(const Machine *machine, const Matrix *matrix);
EXPORT size_t dl_page_bytes(const Attention *attention);
EXPORT void dl_load(Machine *machine, const Matrix *matrix, int expert, int first_row, int rows,
                    const uint8_t *raw, ptrdiff_t row_stride);
EXPORT Status dl_run(Machine *machine, Op *ops, int count, const Step *step);
// Does the caller's part of the last OP_READ_AHEAD until the descriptor is readable, or for a moment.
EXPORT void dl_read_ahead(Machine *machine, int descriptor);
// A machine lends these two its threads. It may be NULL.
EXPORT void dl_pack(Machine *machine, const Outbox *outbox, const float *x);
EXPORT void dl_sum(Machine *machine, const WireSum *sums, int count);

EXPORT void dl_dequantize(const Kernels *kernels, Format format, const uint8_t *raw, size_t blocks,
                          float *values);
// Writes the memory, then returns the seconds that the fastest of `passes` reads took.
EXPORT double dl_time_read(Machine *machine, uint8_t *memory, size_t bytes, int passes);
