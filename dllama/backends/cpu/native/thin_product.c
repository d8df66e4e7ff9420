// A task takes a stretch of a strip's columns. The sums depend neither on the threads nor on a strip's height.
#include "thin_product.h"

#include <string.h>

typedef struct {
    void (*multiply)(const Strips *);
    const Matrix *matrix;
    int tokens, height, stretches;
    float *x;    // [token][column]
    float *sums; // [task][token][TASK_ROWS]
} Job;

static float *sums_of(const Job *job, int task, int token) {
    return job->sums + (size_t)(task * job->tokens + token) * TASK_ROWS;
}

static void multiply_stretch(const void *argument, int task, int thread) {
    (void)thread;
    const Job *job = argument;
    const Format format = job->matrix->format;
    size_t columns = job->matrix->columns, first = task % job->stretches * THIN_STRETCH;
    job->multiply(&(Strips){
        .format = format,
        .weights = job->matrix->data + (task / job->stretches * columns + first) * job->height * LAYOUTS[format].bytes,
        .course.horizon = UINTPTR_MAX,
        .rows = job->height,
        .columns = min_int(THIN_STRETCH, columns - first),
        .tokens = job->tokens,
        .x = (const uint8_t *)(job->x + first),
        .x_stride = columns * sizeof(float),
        .sums = sums_of(job, task, 0),
    });
}

Status multiply_thin(Machine *machine, const Product *p) {
    const Matrix *matrix = p->parts;
    const size_t columns = matrix->columns;
    const Kernels *kernels = machine->kernels;
    Job job = {p->exact ? kernels->multiply_exactly : kernels->multiply_floats, matrix, p->rows,
               strip_rows(kernels->lanes, matrix->format), ceil_div(matrix->columns, THIN_STRETCH), NULL, NULL};
    int tasks = ceil_div(matrix->rows, job.height) * job.stretches;
    job.sums = reserve(machine, PREPARED, p->rows * (tasks * TASK_ROWS + columns) * sizeof(float));
    if (!job.sums) return OUT_OF_MEMORY;
    job.x = sums_of(&job, tasks, 0);
    for (int token = 0; token < p->rows; token++) {
        const float *source = p->src + token * columns;
        if (p->norm.weight) kernels->normalize(source, columns, &p->norm, job.x + token * columns);
        else memcpy(job.x + token * columns, source, columns * sizeof(float));
    }
    pool_run(machine->pool, multiply_stretch, &job, tasks);
    for (int token = 0; token < p->rows; token++) {
        float *out = p->dst + (size_t)token * p->dst_stride;
        memset(out, 0, matrix->rows * sizeof(float));
        for (int task = 0; task < tasks; task++) {
            int first = task / job.stretches * job.height;
            kernels->add_scaled(out + first, sums_of(&job, task, token), 1, min_int(job.height, matrix->rows - first));
        }
        if (matrix->bias) kernels->add_scaled(out, matrix->bias, 1, matrix->rows);
    }
    return OK;
}
