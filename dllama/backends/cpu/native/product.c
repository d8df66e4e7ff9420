// Matrix products, cut into tasks of a few strips by one batch of input rows. The norm before a
// product, and the bias, gate, formula, residual add or rounding after it, happen in the
// same job.
#include <string.h>

#include "product_job.h"
#include "thin_product.h"

// Up to this many rows, each thread prepares its own copy of the input, which saves a job.
enum { PRIVATE_ROWS = 2, NO_BATCH = -1 };
// On a Xeon, products lose up to a sixth when several cores keep reading the same lines. So each
// copies its batch, if that fits its cache and enough tasks follow.
enum { MAX_COPY_BYTES = 1 << 20, TASKS_PER_COPY = 8 };
// A float matrix of so few rows reads its input too seldom for a copy to pay.
enum { FEW_MATRIX_ROWS = 256 };
// Tasks are larger for matrix tiles, which would else wait for their input, and for a narrow matrix. But each
// thread needs several, since the cores may differ in speed.
enum { TILED_TOKENS = 256, TILED_ROWS = 128, NARROW_COLUMNS = 1024, TASKS_PER_THREAD = 4 };

// A product that is handed its input has the rows and batches of the one before, so the two agree.
static bool is_tiled(const Machine *machine, const Product *p, const Matrix *matrix) {
    return machine->kernels->multiply_tiles && matrix->int8 && p->rows >= TILED_FROM * max_int(1, p->batch_count);
}

// Strides are odd numbers of cache lines, so that the lines of a tile do not compete for one cache set.
// Rows that are only copied, and not `multiplied` where they lie, are each in one piece.
static Input input_for(const Machine *machine, const Product *p, const Matrix *matrix, int rows, bool multiplied) {
    size_t slices = matrix->columns / SLICE;
    bool tiled = is_tiled(machine, p, matrix);
    if (tiled && multiplied) {
        // The same slice of all rows lies together. A batch's last tile reads on past its rows.
        size_t slice_stride = ((rows + TILE_TOKENS) | 1) * (size_t)BF16_SLICE_BYTES;
        return (Input){BF16, BF16_SLICE_BYTES, slice_stride, .bytes = slices * slice_stride};
    }
    Input input = {matrix->format, slices * sizeof(Slice), .slice_stride = sizeof(Slice)};
    if (tiled) input = (Input){BF16, slices * BF16_SLICE_BYTES, .slice_stride = BF16_SLICE_BYTES};
    if (!matrix->int8)
        input = (Input){F32, round_up(matrix->columns * sizeof(float), 64) | 64, .slice_stride = SLICE * sizeof(float)};
    input.bytes = round_up(rows * input.stride, CACHE_LINE);
    return input;
}

static void claim_input(const Input *input, const uint8_t *row, int column, int count) {
    row += column / SLICE * input->slice_stride;
    if (input->format != BF16) prefetch_to_write(row, count * input->slice_stride / SLICE);
    else
        for (int slice = 0; slice < count / SLICE; slice++)
            prefetch_to_write(row + slice * input->slice_stride, BF16_SLICE_BYTES);
}

// Stores `count` values from `column` on in a prepared row.
static void put_input(const Kernels *kernels, Input input, const float *values, int column, int count,
                      uint8_t *row) {
    uint8_t *slice = row + column / SLICE * input.slice_stride;
    if (input.format == F32) memcpy((float *)row + column, values, count * sizeof(float));
    else if (input.format == BF16) kernels->to_bf16(values, count / SLICE, slice, input.slice_stride);
    else kernels->quantize(input.format, values, count / SLICE, (Slice *)slice);
}

static void prepare_row(const Job *job, int row, int thread, uint8_t *prepared) {
    const Product *p = &job->product;
    const Kernels *kernels = job->machine->kernels;
    int width = p->parts[0].columns;
    const float *x = p->src + (size_t)(p->row_of ? p->row_of[row] : row) * (width + p->src_gap);
    if (job->prepared_rows > PRIVATE_ROWS) {
        prefetch_past_row(x, width, job->machine->fanned);
        claim_input(job->inputs, prepared + row * job->inputs[0].stride, 0, width);
    }
    if (p->norm.weight) {
        float *normed = (float *)thread_scratch(job->machine, thread) + job->sums_count;
        kernels->normalize(x, width, &p->norm, normed);
        x = normed;
    }
    for (const Input *input = job->inputs; input < job->inputs + p->part_count; input++)
        if (!input->repeated) put_input(kernels, *input, x, 0, width, prepared + input->offset + row * input->stride);
}

static void prepare_shared_row(const void *jobs, int row, int thread) {
    const Job *job = jobs;
    for (; !job->prepares || row >= job->prepared_rows; job++) row -= job->prepares ? job->prepared_rows : 0;
    prepare_row(job, row, thread, job->shared);
}

// Past the sums and a row of floats: a copied batch, and then any inputs that the thread prepares itself.
static uint8_t *own_inputs(const Job *job, int thread) {
    return (uint8_t *)((float *)thread_scratch(job->machine, thread) + job->sums_count + job->row_count);
}

static const uint8_t *prepared_inputs(const Job *job, int thread) {
    if (job->shared) return job->shared;
    ThreadState *state = &job->machine->states[thread];
    uint8_t *own = own_inputs(job, thread) + job->copy_bytes;
    for (int row = 0; !state->has_prepared && row < job->prepared_rows; row++)
        prepare_row(job, row, thread, own);
    state->has_prepared = true;
    return own;
}

static const uint8_t *prepared_row(const Job *job, const uint8_t *prepared, int part, int row) {
    const Product *p = &job->product;
    return prepared + job->inputs[part].offset + (p->picks ? p->picks[row] : row) * job->inputs[part].stride;
}

static void copy_batch(const Job *job, const uint8_t *prepared, int part, Batch batch, uint8_t *to) {
    const Input *copy = &job->copies[part];
    const size_t bytes = job->inputs[part].stride;
    for (int row = batch.first; row < batch.first + batch.count; row++, to += copy->stride) {
        const uint8_t *from = prepared_row(job, prepared, part, row);
        if (copy->format != BF16) memcpy(to, from, bytes);
        else
            for (size_t slice = 0; slice < bytes / BF16_SLICE_BYTES; slice++)
                memcpy(to + slice * copy->slice_stride, from + slice * BF16_SLICE_BYTES, BF16_SLICE_BYTES);
    }
}

// A batch's rows as one part takes them, and their layout.
static const uint8_t *prepared_batch(const Job *job, int part, Batch batch, int thread, const Input **layout) {
    const uint8_t *prepared = prepared_inputs(job, thread);
    *layout = &job->inputs[part];
    if (!job->copied || (batch.count == 1 && (*layout)->format != BF16))
        return prepared_row(job, prepared, part, batch.first);
    ThreadState *state = &job->machine->states[thread];
    uint8_t *own = own_inputs(job, thread);
    if (state->copied_from != batch.first) {
        state->copied_from = batch.first;
        for (int each = 0; each < job->product.part_count; each++)
            if (!job->copies[each].repeated) copy_batch(job, prepared, each, batch, own + job->copies[each].offset);
    }
    *layout = &job->copies[part];
    return own + (*layout)->offset;
}

static Turn take_turn(const Job *job, int task, int thread) {
    Machine *machine = job->machine;
    const Product *p = &job->product;
    ThreadState *state = &machine->states[thread];
    int next = task / job->batch_tasks + 1;
    Turn turn = {.first = state->streaming_for != job->serial || state->next_task != task,
                 .later = machine->threads > 1 ? pool_tasks_left(machine->pool, thread) : ENDLESS,
                 .next_expert = p->batches ? p->batches[min_int(next, p->batch_count - 1)].expert : 1};
    // Products that run together take turns in a thread's scratch.
    if (state->streaming_for != job->serial) state->has_prepared = false, state->copied_from = NO_BATCH;
    state->streaming_for = job->serial;
    state->next_task = task + 1;
    return turn;
}

static Course course_from(const Job *job, int part, int first_row, Batch batch, Turn turn, uintptr_t weights) {
    const Matrix *matrix = &job->product.parts[part];
    const size_t stride = job->row_bytes[part], expert_bytes = job->expert_rows[part] * stride;
    const int rows = turn.band_rows ? turn.band_rows : job->expert_rows[part], before = first_row - turn.band_start;
    const bool in_order = LAYOUTS[matrix->format].values <= SLICE; // larger blocks are read back and forth
    const bool unaided = job->machine->unaided && in_order && batch.count == 1;
    return (Course){
        .rows = rows,
        .rows_before = before,
        .end = weights + (rows - before) * stride,
        .onward = (uintptr_t)matrix->data + turn.next_expert * expert_bytes + turn.band_start * stride,
        .horizon = unaided ? 0 : weights + (1 + turn.later) * job->height * stride,
        .starts = turn.first,
        .fanned = job->machine->fanned,
    };
}

void multiply_part(const Job *job, int part, int first_row, int rows, Batch batch, Turn turn, int thread, float *sums) {
    const Kernels *kernels = job->machine->kernels;
    const Matrix *matrix = &job->product.parts[part];
    const Input *input;
    const uint8_t *x = prepared_batch(job, part, batch, thread, &input);
    const uint8_t *weights = matrix->data + ((size_t)batch.expert * job->expert_rows[part] + first_row) * job->row_bytes[part];
    const Course course = course_from(job, part, first_row, batch, turn, (uintptr_t)weights);
    if (course.fanned && turn.first && input->format == F32) start_fanned_run((uintptr_t)weights, course.horizon);
    Strips strips = {
        .format = matrix->format,
        .weights = weights,
        .course = course,
        .rows = rows,
        .columns = matrix->columns,
        .tokens = batch.count,
        .x = x,
        .x_stride = input->stride,
        .slice_stride = input->slice_stride,
        .sums = sums,
    };
    if (job->product.exact) kernels->multiply_exactly(&strips);
    else if (input->format == F32) kernels->multiply_floats(&strips);
    else if (input->format == BF16) kernels->multiply_tiles(&strips);
    else kernels->multiply_slices(&strips);
}

static Batch batch_at(const Job *job, int index) {
    const Product *p = &job->product;
    if (p->batches) return p->batches[index];
    return (Batch){0, index * job->tokens, min_int(job->tokens, p->rows - index * job->tokens)};
}

void scale_and_bias(const Job *job, int part, int first_row, int rows, Batch batch, float *sums) {
    const Matrix *matrix = &job->product.parts[part];
    if (matrix->scale) {
        float scale = matrix->scale[batch.expert];
        for (int token = 0; token < batch.count; token++)
            for (int row = 0; row < rows; row++) sums[token * TASK_ROWS + row] *= scale;
    }
    if (!matrix->bias) return;
    const float *bias = matrix->bias + (size_t)batch.expert * matrix->rows + first_row;
    for (int token = 0; token < batch.count; token++)
        job->machine->kernels->add_scaled(sums + token * TASK_ROWS, bias, 1, rows);
}

// A task writes a few lines to each row, which no prefetcher foresees.
static void claim_output(const Job *job, size_t row, ptrdiff_t column, int count) {
    const Product *p = &job->product;
    if (!p->next) {
        prefetch_to_write(p->dst + (row * p->dst_stride + column), count * sizeof(float));
        return;
    }
    const uint8_t *handed = job->machine->scratch[HANDED_OVER].data;
    claim_input(&job->handed, handed + row * job->handed.stride, column, count);
}

// All that follows the multiplication, for up to TASK_ROWS matrix rows.
static void finish_sums(const Job *job, int part, int first_row, int rows, Batch batch, ptrdiff_t column,
                        float *sums, float *up) {
    const Product *p = &job->product;
    const Kernels *kernels = job->machine->kernels;
    scale_and_bias(job, part, first_row, rows, batch, sums);
    if (p->activation) scale_and_bias(job, 1, first_row, rows, batch, up);
    if (p->then) kernels->evaluate(p->then, (const float *[]){sums}, NULL, batch.count * TASK_ROWS, sums);
    if (p->outbox) {
        pack_patch(p->outbox, &(Patch){sums, TASK_ROWS, batch.first, batch.count, column, rows});
        return;
    }

    uint8_t *handed = job->machine->scratch[HANDED_OVER].data;
    size_t stop = batch.first + batch.count, claimed = batch.first + 1;
    for (size_t row = batch.first; row < stop; row++) {
        for (; claimed < stop && claimed <= row + CLAIMED_ROWS; claimed++) claim_output(job, claimed, column, rows);
        if (p->activation) kernels->activate(p->activation, sums, up, rows);
        if (p->next) put_input(kernels, job->handed, sums, column, rows, handed + row * job->handed.stride);
        else if (p->accumulate) kernels->add_scaled(p->dst + (row * p->dst_stride + column), sums, 1, rows);
        else memcpy(p->dst + (row * p->dst_stride + column), sums, rows * sizeof(float));
        sums += TASK_ROWS;
        up += TASK_ROWS;
    }
}

static void multiply_task(const void *jobs, int task, int thread) {
    const Job *job = jobs;
    ThreadState *state = &job->machine->states[thread];
    if (state->streaming_for < job->serial) drop_first_upcoming(state);
    for (; task >= job->tasks; job++) task -= job->tasks;
    const Product *p = &job->product;
    Batch batch = batch_at(job, task / job->batch_tasks);
    int part = 0, first_row = task % job->batch_tasks * job->height;
    ptrdiff_t column = batch.expert * p->expert_shift;
    for (; first_row >= p->parts[part].rows; part++) {
        first_row -= ceil_div(p->parts[part].rows, job->height) * job->height;
        column += p->parts[part].rows;
    }
    column += first_row;
    int rows = min_int(job->height, p->parts[part].rows - first_row);

    float *sums = thread_scratch(job->machine, thread), *up = sums + job->sums_count / 2;
    Turn turn = take_turn(job, task, thread);
    multiply_part(job, part, first_row, rows, batch, turn, thread, sums);
    if (p->activation) multiply_part(job, 1, first_row, rows, batch, turn, thread, up);
    for (int row = 0; row < rows; row += TASK_ROWS) {
        size_t at = sums_place(row, batch.count);
        finish_sums(job, part, first_row + row, min_int(TASK_ROWS, rows - row), batch, column + row, sums + at, up + at);
    }
}

// Places each distinct kind of input, and returns the bytes that they take together.
static size_t lay_out_inputs(const Job *job, int rows, bool multiplied, Input *inputs) {
    size_t bytes = 0;
    for (int part = 0; part < job->product.part_count; part++) {
        Input input = input_for(job->machine, &job->product, &job->product.parts[part], rows, multiplied);
        input.offset = bytes;
        for (int earlier = 0; earlier < part; earlier++)
            if (inputs[earlier].format == input.format) {
                input = inputs[earlier];
                input.repeated = true;
            }
        if (!input.repeated) bytes += input.bytes;
        inputs[part] = input;
    }
    return bytes;
}

int task_height(const Machine *machine, const Matrix *parts, int part_count, int rows) {
    bool is_tall = parts->columns <= NARROW_COLUMNS && parts->rows / TASK_ROWS >= TASKS_PER_THREAD * machine->threads;
    int height = rows > 16 || is_tall ? TASK_ROWS : SLICE;
    for (int part = 0; part < part_count; part++)
        height = max_int(height, strip_rows(machine->kernels->lanes, parts[part].format));
    return height;
}

static bool gains_by_copies(const Job *job, int batches) {
    const Product *p = &job->product;
    int threads = job->machine->threads;
    bool one_kind = job->input_bytes == job->inputs[0].bytes && job->inputs[0].format != BF16;
    bool large_caches = job->machine->kernels->lanes == MAX_LANES; // AVX-512 comes with 1 MB or more
    return large_caches && one_kind && !p->batches && p->rows > 16 && batches < threads &&
           batches * job->batch_tasks >= TASKS_PER_COPY * threads &&
           min_int(p->rows, TASK_TOKENS) * job->inputs[0].stride <= MAX_COPY_BYTES;
}

static bool writes_over_input(const Product *p) {
    return (uintptr_t)p->dst - (uintptr_t)p->src < p->parts[0].columns * sizeof(float);
}

static bool reads_in_place(const Product *p) {
    return p->part_count == 1 && !p->parts[0].int8 && p->parts[0].rows <= FEW_MATRIX_ROWS && !p->norm.weight &&
           !p->row_of && !p->picks && !writes_over_input(p);
}

static int count_batch_tasks(const Product *p, int height) {
    int tasks = 0;
    for (int part = 0; part < (p->activation ? 1 : p->part_count); part++) tasks += ceil_div(p->parts[part].rows, height);
    return tasks;
}

static void size_tiled_tasks(Job *job) {
    const Product *p = &job->product;
    int wanted = TASKS_PER_THREAD * job->machine->threads, batches = ceil_div(p->rows, TILED_TOKENS);
    job->height = batches * count_batch_tasks(p, TILED_ROWS) >= wanted ? TILED_ROWS : TASK_ROWS;
    if (batches * count_batch_tasks(p, TASK_ROWS) < wanted) batches = ceil_div(p->rows, TILED_TOKENS / 2);
    job->tokens = (int)round_up(ceil_div(p->rows, batches), 2 * TILE_TOKENS);
}

// Returns the number of batches.
static int cut_into_tasks(Job *job) {
    const Product *p = &job->product;
    int tiled_parts = 0;
    for (int part = 0; part < p->part_count; part++) tiled_parts += job->inputs[part].format == BF16;
    job->tokens = min_int(p->rows, TASK_TOKENS);
    job->height = task_height(job->machine, p->parts, p->part_count, job->tokens);
    if (tiled_parts == p->part_count && !p->batches) size_tiled_tasks(job);
    int batches = p->batches ? p->batch_count : ceil_div(p->rows, job->tokens);
    job->batch_tasks = count_batch_tasks(p, job->height);
    job->tasks = batches * job->batch_tasks;
    job->sums_count = 2 * round_up(job->tokens, tiled_parts ? TILE_TOKENS : 1) * max_int(job->height, TASK_ROWS);
    return batches;
}

bool plan_job(Machine *machine, const Product *p, Job *job) {
    *job = (Job){.machine = machine, .product = *p, .serial = ++machine->products};
    for (int part = 0; part < p->part_count; part++) {
        const Matrix *matrix = &p->parts[part];
        job->row_bytes[part] = row_bytes(matrix->format, matrix->columns);
        job->expert_rows[part] = held_rows(machine, matrix);
    }
    job->row_count = round_up(p->parts[0].columns, MAX_LANES);
    job->prepared_rows = p->picks ? p->picked_from : p->rows;
    job->input_bytes = lay_out_inputs(job, job->prepared_rows, !p->picks, job->inputs);
    job->copied = gains_by_copies(job, cut_into_tasks(job)) || p->picks;
    if (job->copied) job->copy_bytes = lay_out_inputs(job, job->tokens, true, job->copies);

    size_t own_bytes = job->copy_bytes;
    if (!p->src) {
        job->shared = machine->scratch[HANDED_OVER].data;
    } else if (reads_in_place(p)) {
        job->shared = (uint8_t *)p->src;
        job->inputs[0].stride = p->parts[0].columns * sizeof(float);
    } else if (job->prepared_rows <= PRIVATE_ROWS && !writes_over_input(p)) {
        own_bytes += job->input_bytes;
    } else {
        job->prepares = true;
    }
    if (p->next) {
        job->handed = input_for(machine, p, p->next, p->rows, true);
        if (!reserve(machine, HANDED_OVER, job->handed.bytes)) return false;
    }
    return reserve_per_thread(machine, (job->sums_count + job->row_count) * sizeof(float) + own_bytes);
}

Status multiply(Machine *machine, const Product *products, int count) {
    Job jobs[MAX_TOGETHER];
    size_t prepared_bytes = 0;
    int prepared_rows = 0, tasks = 0;
    for (int i = 0; i < count; i++) {
        if (!plan_job(machine, &products[i], &jobs[i])) return OUT_OF_MEMORY;
        tasks += jobs[i].tasks;
        prepared_bytes += jobs[i].prepares ? jobs[i].input_bytes : 0;
    }
    uint8_t *prepared = reserve(machine, PREPARED, prepared_bytes);
    if (!prepared) return OUT_OF_MEMORY;
    for (Job *job = jobs; job < jobs + count; job++)
        if (job->prepares) {
            job->shared = prepared;
            prepared += job->input_bytes;
            prepared_rows += job->prepared_rows;
        }
    pool_run(machine->pool, prepare_shared_row, jobs, prepared_rows);
    pool_run(machine->pool, multiply_task, jobs, tasks);
    return OK;
}

// As the mixer of several streams is. Cut by rows, it would be one thread's work.
static bool is_thin(const Product *p) {
    const Matrix *matrix = p->parts;
    bool plain = p->part_count == 1 && p->src && !(p->then || p->accumulate || p->next || p->outbox || matrix->scale);
    return plain && p->rows <= THIN_TOKENS && matrix->format == F32 && matrix->rows <= 32 && matrix->columns >= 8192;
}

Status run_matmuls(Machine *machine, const Op *first, const Step *step) {
    Product products[MAX_TOGETHER];
    for (const Op *op = first; op <= first + first->companions; op++) {
        const MatMul *m = &op->matmul;
        products[op - first] = (Product){
            .parts = m->parts,
            .part_count = m->part_count,
            .activation = m->activation,
            .then = m->then.term_count ? &m->then : NULL,
            .src = m->is_handed ? NULL : row_in(step, op->src, 0),
            .norm = m->norm,
            .rows = step->rows,
            .dst = row_in(step, op->dst, 0),
            .dst_stride = op->dst.stride,
            .accumulate = m->accumulate,
            .next = m->hands_over ? op[1].matmul.parts : NULL,
            .outbox = outbox_of(op, step),
        };
    }
    if (!first->companions && !step->exact && is_thin(products)) return multiply_thin(machine, products);
    return multiply(machine, products, 1 + first->companions);
}
