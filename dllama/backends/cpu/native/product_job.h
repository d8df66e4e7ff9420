// A product as it is cut into tasks, and the steps of a task.
#pragma once

#include "product.h"

// Input rows as one matrix takes them: floats, bf16, or Slices for its format.
typedef struct {
    Format format;
    size_t stride, slice_stride; // from row to row, and within one
    size_t offset, bytes;
    bool repeated; // an earlier part has the same
} Input;

typedef struct {
    Machine *machine;
    Product product;
    Input inputs[MAX_PARTS], copies[MAX_PARTS], handed;
    size_t row_bytes[MAX_PARTS];
    int expert_rows[MAX_PARTS]; // as they are held
    int64_t serial;
    uint8_t *shared; // the prepared inputs; NULL if each thread has its own
    bool prepares;   // `shared` is still to be filled
    bool copied;     // each thread works from a copy of its batch of them
    int height;      // matrix rows a task
    int tokens;      // the most input rows a task
    int batch_tasks, tasks, prepared_rows;
    size_t input_bytes, copy_bytes;
    size_t sums_count, row_count; // floats at the start of a thread's scratch
} Job;

enum { ENDLESS = INT16_MAX }; // later tasks

// A task's place among those that its thread takes in a row.
typedef struct {
    bool first;
    int later;
    int next_expert;           // that it reads next; 1 for a plain matrix, which the next one follows in memory
    int band_start, band_rows; // if it takes only those rows of each
} Turn;

// Cuts a product into tasks and decides where its input lies. False if memory is refused.
bool plan_job(Machine *machine, const Product *p, Job *job);
void multiply_part(const Job *job, int part, int first_row, int rows, Batch batch, Turn turn, int thread, float *sums);
void scale_and_bias(const Job *job, int part, int first_row, int rows, Batch batch, float *sums);
