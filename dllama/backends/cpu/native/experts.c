// A mixture of experts. Each (row, choice) is a visit. Visits are sorted by expert, so that an
// expert's weights are read once for all its rows, and all experts run in the same two products.
#include <string.h>

#include "mixed_product.h"

enum { ELSEWHERE = -1 }; // a visit to an expert that this op does not hold
// A row's results have left the caches, and arrive sooner side by side. So they are added in pieces.
enum { PIECE = 128, PIECE_BYTES = PIECE * sizeof(float) };

typedef struct {
    const Kernels *kernels;
    const Op *op;
    const Step *step;
    const Outbox *outbox;
    int32_t *row_of;     // by place
    float *weights;      // likewise
    int32_t *places_of;  // [row][up to `active`], ascending
    int32_t *visited;    // by row: how many those are
    int32_t *next_place; // by expert
    Batch *batches;
    int batch_count, places;
    float *results; // [place][width], unless they are mixed at once
} Job;

static int held_expert(const Experts *experts, float id) {
    bool held = id >= (float)experts->first && id < (float)(experts->first + experts->held) && id == (float)(int)id;
    return held ? (int)id - experts->first : ELSEWHERE;
}

static void sort_visits(Job *job) {
    const Experts *e = &job->op->experts;
    const float *routes = row_in(job->step, e->routes, 0);
    int visits = job->step->rows * e->active;
    memset(job->next_place, 0, e->held * sizeof(int32_t));
    for (int visit = 0; visit < visits; visit++) {
        int expert = held_expert(e, routes[2 * visit]);
        if (expert != ELSEWHERE) job->next_place[expert]++;
    }
    for (int expert = 0; expert < e->held; expert++) {
        int count = job->next_place[expert];
        job->next_place[expert] = job->places;
        for (int done = 0; done < count; done += TASK_TOKENS)
            job->batches[job->batch_count++] = (Batch){expert, job->places + done, min_int(TASK_TOKENS, count - done)};
        job->places += count;
    }
    for (int visit = 0; visit < visits; visit++) {
        int expert = held_expert(e, routes[2 * visit]);
        if (expert == ELSEWHERE) continue;
        int place = job->next_place[expert]++;
        job->row_of[place] = visit / e->active;
        job->weights[place] = routes[2 * visit + 1];
    }
}

// So a row adds its results in the order in which a mixed product does, and gets the same bits.
static void list_places(const Job *job) {
    memset(job->visited, 0, job->step->rows * sizeof(int32_t));
    for (int place = 0; place < job->places; place++) {
        int row = job->row_of[place];
        job->places_of[row * job->op->experts.active + job->visited[row]++] = place;
    }
}

static void combine_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const Experts *e = &job->op->experts;
    float *dst = row_in(job->step, job->op->dst, row);
    int width = job->op->dst.width;
    if (!e->accumulate) memset(dst, 0, width * sizeof(float));
    for (int first = 0; first < width; first += PIECE)
        for (int visit = 0; visit < job->visited[row]; visit++) {
            int place = job->places_of[row * e->active + visit];
            const float *result = job->results + (size_t)place * width + first;
            for (int at = 2 * PIECE_BYTES; at < 3 * PIECE_BYTES; at += CACHE_LINE) prefetch_run((uintptr_t)result + at, false);
            job->kernels->add_scaled(dst + first, result, job->weights[place], min_int(PIECE, width - first));
        }
    if (job->outbox) pack_patch(job->outbox, &(Patch){dst, width, row, 1, 0, width});
}

static Status hand_over_channels(Machine *machine, const Job *job) {
    const Experts *e = &job->op->experts;
    return multiply(machine, &(Product){
        .parts = e->parts, .part_count = e->part_count, .activation = e->activation,
        .then = e->then.term_count ? &e->then : NULL, .src = row_in(job->step, job->op->src, 0),
        .picks = job->row_of, .picked_from = job->step->rows, .norm = e->norm, .rows = job->places,
        .batches = job->batches, .batch_count = job->batch_count, .next = &e->down}, 1);
}

static Status add_results(Machine *machine, Job *job) {
    const Op *op = job->op;
    const int rows = job->step->rows, band = mixing_band(machine, &op->experts.down, job->places, rows);
    Product down = {.parts = &op->experts.down, .part_count = 1, .rows = job->places, .batches = job->batches,
                    .batch_count = job->batch_count};
    if (band) {
        down.dst = row_in(job->step, op->dst, 0), down.dst_stride = op->dst.stride;
        down.accumulate = op->experts.accumulate, down.outbox = job->outbox;
        return multiply_mixed(machine, &down, (Mixing){job->row_of, job->weights, rows, band});
    }
    size_t most_bytes = (size_t)rows * op->experts.active * op->dst.width * sizeof(float);
    down.dst = job->results = reserve(machine, PARTIALS, most_bytes), down.dst_stride = op->dst.width;
    Status status = !job->results ? OUT_OF_MEMORY : job->places ? multiply(machine, &down, 1) : OK;
    if (status != OK) return status;
    list_places(job);
    pool_run(machine->pool, combine_row, job, rows);
    return OK;
}

Status run_experts(Machine *machine, const Op *op, const Step *step) {
    size_t visits = step->rows * op->experts.active, counts = 2 * visits + step->rows + op->experts.held;
    Job job = {.kernels = machine->kernels, .op = op, .step = step, .outbox = outbox_of(op, step)};
    job.batches = reserve(machine, SCHEDULE, visits * (sizeof(Batch) + sizeof(float)) + counts * sizeof(int32_t));
    if (!job.batches) return OUT_OF_MEMORY;
    job.weights = (float *)(job.batches + visits);
    job.row_of = (int32_t *)(job.weights + visits);
    job.places_of = job.row_of + visits;
    job.visited = job.places_of + visits;
    job.next_place = job.visited + step->rows;

    sort_visits(&job);
    Status status = job.places ? hand_over_channels(machine, &job) : OK;
    return status == OK ? add_results(machine, &job) : status;
}
