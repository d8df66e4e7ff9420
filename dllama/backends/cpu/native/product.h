// Matrix products, as the ops that are made of them ask for them.
#pragma once

#include "machine.h"

// A run of input rows that go through one expert.
typedef struct {
    int expert, first, count;
} Batch;

// dst = (or +=) parts . norm(src), side by side; with an activation, the gated product of two parts.
typedef struct {
    const Matrix *parts;
    int part_count;
    Activation activation;
    const Formula *then;   // if set, it is applied to the result
    const float *src;      // NULL: the previous product handed the input over
    const int32_t *row_of; // the row of src that each input row is; NULL: the same
    const int32_t *picks;  // likewise, where rows come many times: each is rounded once, and then copied
    int picked_from;       // how many rows src has, with picks
    int src_gap;           // columns of src past those that the matrices take
    Norm norm;
    int rows;
    const Batch *batches; // each of at most TASK_TOKENS rows; NULL: all rows go through expert 0
    int batch_count;
    float *dst;
    int dst_stride;
    ptrdiff_t expert_shift; // each expert's results land this much further on than the last one's
    bool accumulate;
    bool exact;           // the same to the bit on every machine; for an F32 or BF16 matrix
    const Matrix *next;   // if set, the result is handed over as this matrix's input, and dst is unused
    const Outbox *outbox; // if set, the result of one plain part goes here instead
} Product;

// Up to MAX_TOGETHER products that do not depend on each other, in one job.
Status multiply(Machine *machine, const Product *products, int count);
// How many matrix rows make a task of a product.
int task_height(const Machine *machine, const Matrix *parts, int part_count, int rows);
