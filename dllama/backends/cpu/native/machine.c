// Opens and closes a machine, loads weights, and times its memory.
#include "machine.h"

#include <string.h>

Machine *dl_open(const Kernels *kernels, int threads) {
    size_t bytes = sizeof(Machine) + threads * sizeof(ThreadState);
    Machine *machine = allocate(bytes);
    if (!machine) return NULL;
    memset(machine, 0, bytes);
    machine->kernels = kernels;
    // A lane adds its products in the same order everywhere, except in matrix tiles.
    machine->exact = kernels == &portable_kernels ? fused_portable_kernels : *kernels;
    machine->exact.multiply_tiles = NULL;
    machine->threads = threads;
    machine->fanned = gains_by_fanning();
    machine->unaided = streams_best_unaided();
    machine->pool = pool_open(threads, read_ahead, machine);
    if (machine->pool) return machine;
    release(machine);
    return NULL;
}

void dl_close(Machine *machine) {
    pool_close(machine->pool);
    for (int area = 0; area < SCRATCH_COUNT; area++) release(machine->scratch[area].data);
    release(machine);
}

void *reserve(Machine *machine, int area, size_t bytes) {
    Scratch *scratch = &machine->scratch[area];
    if (!scratch->data || bytes > scratch->bytes) {
        release(scratch->data);
        *scratch = (Scratch){allocate_lasting(bytes), bytes};
    }
    return scratch->data;
}

void *reserve_per_thread(Machine *machine, size_t bytes) {
    // The stride never shrinks, so each thread keeps finding its part in its own cache.
    if (bytes > machine->thread_bytes) machine->thread_bytes = round_up(bytes, 128);
    return reserve(machine, PER_THREAD, machine->threads * machine->thread_bytes);
}

size_t dl_matrix_bytes(const Machine *machine, const Matrix *matrix) {
    return held_rows(machine, matrix) * row_bytes(matrix->format, matrix->columns);
}

typedef struct {
    const Kernels *kernels;
    const Matrix *matrix;
    const uint8_t *raw;
    ptrdiff_t stride;
    int rows, height;
    uint8_t *out;
} Loading;

static void load_strip(const void *job, int strip, int thread) {
    const Loading *l = job;
    Format format = l->matrix->format;
    int first = strip * l->height, columns = l->matrix->columns;
    l->kernels->repack(format, l->raw + first * l->stride, l->stride, min_int(l->height, l->rows - first),
                       columns / LAYOUTS[format].values, l->out + first * row_bytes(format, columns));
}

void dl_load(Machine *machine, const Matrix *matrix, int expert, int first_row, int rows,
             const uint8_t *raw, ptrdiff_t row_stride) {
    int height = strip_rows(machine->kernels->lanes, matrix->format);
    uint8_t *out = matrix->data + expert * dl_matrix_bytes(machine, matrix) +
                   first_row * row_bytes(matrix->format, matrix->columns);
    Loading loading = {machine->kernels, matrix, raw, row_stride, rows, height, out};
    pool_run(machine->pool, load_strip, &loading, ceil_div(rows, height));
}

void dl_dequantize(const Kernels *kernels, Format format, const uint8_t *raw, size_t blocks, float *values) {
    kernels->dequantize(format, raw, blocks, values);
}

enum { READ_BYTES = 1 << 18 };

typedef struct {
    const Kernels *kernels;
    uint8_t *memory;
    bool fanned, unaided;
} Reading;

static void write_piece(const void *job, int piece, int thread) {
    memset(((const Reading *)job)->memory + (size_t)piece * READ_BYTES, piece | 1, READ_BYTES);
}

static void read_piece(const void *job, int piece, int thread) {
    const Reading *reading = job;
    const uint8_t *memory = reading->memory + (size_t)piece * READ_BYTES;
    volatile uint32_t seen = reading->kernels->read(memory, READ_BYTES, reading->fanned, reading->unaided);
    (void)seen;
}

double dl_time_read(Machine *machine, uint8_t *memory, size_t bytes, int passes) {
    Reading reading = {machine->kernels, memory, machine->fanned, machine->unaided};
    int pieces = (int)(bytes / READ_BYTES);
    pool_run(machine->pool, write_piece, &reading, pieces);
    double best = 0;
    for (int pass = 0; pass < passes; pass++) {
        double start = seconds_now();
        pool_run(machine->pool, read_piece, &reading, pieces);
        double seconds = seconds_now() - start;
        if (!pass || seconds < best) best = seconds;
    }
    return best;
}
