// A mixture of experts. Each (row, choice) is a visit. Visits are sorted by expert, so that an
// expert's weights are read once for all its rows, and all experts run in the same two products.
#include <string.h>

#include "machine.h"

typedef struct {
    const Kernels *kernels;
    const Op *op;
    int32_t *experts; // [row][choice]
    float *weights;   // likewise
    int32_t *place_of; // likewise: where the visit was sorted to
    int32_t *row_of;   // by place
    int32_t *next_place; // by expert
    Batch *batches;
    float *results; // first the router's scores [row][expert], then the outputs [place][width]
} Job;

static void route_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const Mixture *m = &job->op->mixture;
    choose_experts(job->results + row * m->count, m->count, m->active, m->normalize,
                   job->experts + row * m->active, job->weights + row * m->active);
}

static Status route(Machine *machine, const Job *job, const Step *step, int rows) {
    const Op *op = job->op;
    const Mixture *m = &op->mixture;
    if (m->router.data) {
        Status status = multiply(machine, &(Product){
            .parts = &m->router, .part_count = 1, .src = op->src, .norm = op->norm, .rows = rows,
            .dst = job->results, .dst_width = m->count});
        if (status == OK) pool_run(machine->pool, route_row, job, rows);
        return status;
    }
    for (int visit = 0; visit < rows * m->active; visit++) {
        job->experts[visit] = step->routed_experts[visit];
        job->weights[visit] = step->routed_weights[visit];
        if (job->experts[visit] < 0 || job->experts[visit] >= m->count) return BAD_INDEX;
    }
    return OK;
}

// Returns the number of batches.
static int sort_visits(const Job *job, int visits) {
    const Mixture *m = &job->op->mixture;
    memset(job->next_place, 0, m->count * sizeof(int32_t));
    for (int visit = 0; visit < visits; visit++) job->next_place[job->experts[visit]]++;
    int batches = 0;
    for (int expert = 0, first = 0; expert < m->count; expert++) {
        int count = job->next_place[expert];
        job->next_place[expert] = first;
        for (int done = 0; done < count; done += TASK_TOKENS)
            job->batches[batches++] = (Batch){expert, first + done, min_int(TASK_TOKENS, count - done)};
        first += count;
    }
    for (int visit = 0; visit < visits; visit++) {
        job->place_of[visit] = job->next_place[job->experts[visit]]++;
        job->row_of[job->place_of[visit]] = visit / m->active;
    }
    return batches;
}

static void combine_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const Op *op = job->op;
    size_t width = op->dst_width;
    float *dst = op->dst + row * width;
    if (!op->accumulate) memset(dst, 0, width * sizeof(float));
    for (int visit = row * op->mixture.active; visit < (row + 1) * op->mixture.active; visit++)
        job->kernels->add_scaled(dst, job->results + job->place_of[visit] * width, job->weights[visit], op->dst_width);
}

Status mix_experts(Machine *machine, const Op *op, const Step *step, int rows) {
    const Mixture *m = &op->mixture;
    int visits = rows * m->active;
    size_t floats = (size_t)rows * max_int(m->active * op->dst_width, m->count);
    Job job = {.kernels = machine->kernels, .op = op};
    job.results = reserve(machine, PARTIALS, floats * sizeof(float));
    job.batches = reserve(machine, SCHEDULE, visits * sizeof(Batch) + (4 * visits + m->count) * sizeof(int32_t));
    if (!job.results || !job.batches) return OUT_OF_MEMORY;
    job.weights = (float *)(job.batches + visits);
    job.experts = (int32_t *)(job.weights + visits);
    job.place_of = job.experts + visits;
    job.row_of = job.place_of + visits;
    job.next_place = job.row_of + visits;

    Status status = route(machine, &job, step, rows);
    if (status != OK) return status;
    int batches = sort_visits(&job, visits);
    status = multiply(machine, &(Product){
        .parts = op->parts, .part_count = 2, .activation = op->activation, .src = op->src,
        .row_of = job.row_of, .norm = op->norm, .rows = visits, .batches = job.batches,
        .batch_count = batches, .next = &op->parts[2]});
    if (status != OK) return status;
    status = multiply(machine, &(Product){
        .parts = &op->parts[2], .part_count = 1, .rows = visits, .batches = job.batches,
        .batch_count = batches, .dst = job.results, .dst_width = op->dst_width});
    if (status == OK) pool_run(machine->pool, combine_row, &job, rows);
    return status;
}
