#include "mixed_product.h"

#include <string.h>

#include "product_job.h"

// Each band reads all the inputs again, which wider experts do not make up for.
enum { MOST_COLUMNS = 512, WIDEST_BAND = 4 * TASK_ROWS, BANDS_PER_THREAD = 4 };
enum { CACHED_BYTES = 1 << 20 }; // of results or totals, for each thread
enum { CLAIMED_DST_ROWS = 4 };

typedef struct {
    Job job;
    Mixing mixing;
} MixedJob;

int mixing_band(const Machine *machine, const Matrix *matrix, int visits, int rows) {
    size_t result_bytes = (size_t)visits * matrix->rows * sizeof(float);
    if (matrix->columns > MOST_COLUMNS || result_bytes <= (size_t)CACHED_BYTES * machine->threads) return 0;
    for (int band = WIDEST_BAND; band >= TASK_ROWS; band /= 2)
        if ((size_t)rows * band * sizeof(float) <= CACHED_BYTES && matrix->rows / band >= BANDS_PER_THREAD * machine->threads)
            return band;
    return 0;
}

static void fetch_inputs(const Job *job, Batch batch) {
    const Input *input = job->inputs;
    const int runs = input->format == BF16 ? job->product.parts->columns / SLICE : 1;
    const uintptr_t first = (uintptr_t)job->shared + batch.first * input->stride;
    for (int run = 0; run < runs; run++)
        for (size_t at = 0; at < batch.count * input->stride; at += CACHE_LINE)
            prefetch_run(first + run * input->slice_stride + at, false);
}

static void mix_batch(const MixedJob *mixed, int index, int first, int stop, int thread, float *totals) {
    const Job *job = &mixed->job;
    const Product *p = &job->product;
    const Batch batch = p->batches[index], next = p->batches[(index + 1) % p->batch_count];
    const Turn turn = {.later = ENDLESS, .next_expert = next.expert, .band_start = first, .band_rows = stop - first};
    float *sums = thread_scratch(job->machine, thread);
    fetch_inputs(job, next);
    for (int row = first; row < stop; row += TASK_ROWS, totals += mixed->mixing.rows * TASK_ROWS) {
        const int rows = min_int(TASK_ROWS, stop - row);
        multiply_part(job, 0, row, rows, batch, turn, thread, sums);
        scale_and_bias(job, 0, row, rows, batch, sums);
        job->machine->kernels->add_to_rows(totals, sums, mixed->mixing.row_of + batch.first,
                                           mixed->mixing.weights + batch.first, batch.count);
    }
}

// Between dst and totals, which are [TASK_ROWS columns][row][TASK_ROWS].
static void copy_band(const MixedJob *mixed, int first, int stop, float *totals, bool to_dst) {
    const Product *p = &mixed->job.product;
    const size_t rows = mixed->mixing.rows;
    for (size_t row = 0; row < rows; row++) {
        float *dst = p->dst + row * p->dst_stride;
        if (row + CLAIMED_DST_ROWS < rows)
            prefetch_to_write(dst + CLAIMED_DST_ROWS * p->dst_stride + first, (stop - first) * sizeof(float));
        for (int column = first; column < stop; column += TASK_ROWS) {
            float *total = totals + (column - first) * rows + row * TASK_ROWS;
            size_t bytes = min_int(TASK_ROWS, stop - column) * sizeof(float);
            to_dst ? memcpy(dst + column, total, bytes) : memcpy(total, dst + column, bytes);
        }
    }
}

static void send_band(const MixedJob *mixed, int first, int stop, const float *totals) {
    const int rows = mixed->mixing.rows;
    for (int column = first; column < stop; column += TASK_ROWS, totals += rows * TASK_ROWS)
        pack_patch(mixed->job.product.outbox, &(Patch){totals, TASK_ROWS, 0, rows, column, min_int(TASK_ROWS, stop - column)});
}

static size_t totals_count(Mixing mixing) { return (size_t)mixing.rows * mixing.band; }

static void mix_band(const void *argument, int task, int thread) {
    const MixedJob *mixed = argument;
    const Job *job = &mixed->job;
    const int first = task * mixed->mixing.band, stop = min_int(first + mixed->mixing.band, job->product.parts->rows);
    float *totals = (float *)thread_scratch(job->machine, thread) + job->sums_count;
    if (job->product.accumulate) copy_band(mixed, first, stop, totals, false);
    else memset(totals, 0, totals_count(mixed->mixing) * sizeof(float));
    for (int index = 0; index < job->product.batch_count; index++) mix_batch(mixed, index, first, stop, thread, totals);
    if (job->product.outbox) send_band(mixed, first, stop, totals);
    else copy_band(mixed, first, stop, totals, true);
}

Status multiply_mixed(Machine *machine, const Product *product, Mixing mixing) {
    MixedJob mixed = {.mixing = mixing};
    if (!plan_job(machine, product, &mixed.job) ||
        !reserve_per_thread(machine, (mixed.job.sums_count + totals_count(mixing)) * sizeof(float)))
        return OUT_OF_MEMORY;
    pool_run(machine->pool, mix_band, &mixed, ceil_div(product->parts->rows, mixing.band));
    return OK;
}
