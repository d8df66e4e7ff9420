// Memory limits decoding, and lies idle while the host is at an all-reduce. So the threads use that time
// to bring the start of their next product into their caches.
#include "thin_product.h"

enum { PIECE_BYTES = WINDOW_BYTES }; // a piece delays what the thread is waiting for
enum { BURST_BYTES = 16 * CACHE_LINE }; // Zen drops most of a longer burst of prefetches
static const double MOMENT_SECONDS = 200e-6;

#define LOAD(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define STORE(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)

// The matrices of a job, in the order of its tasks. They follow one another in memory.
typedef struct {
    const Matrix *matrices[MAX_TOGETHER * MAX_PARTS];
    int heights[MAX_TOGETHER * MAX_PARTS];
    int count, tasks;
} Sweep;

static bool is_gated(const Op *op) { return op->kind == OP_MATMUL && op->matmul.activation; }

static Sweep sweep_of(const Machine *machine, const Op *first, int rows) {
    Sweep sweep = {0};
    for (const Op *op = first; op <= first + first->companions; op++) {
        bool routes = op->kind == OP_ROUTE;
        const Matrix *parts = routes ? op->route.router : op->matmul.parts;
        int count = routes ? 1 : op->matmul.part_count, height = task_height(machine, parts, count, rows);
        if (routes && routes_thinly(rows)) height = 1; // its tasks are finer than strips, and in the same order
        for (int part = 0; part < (is_gated(op) ? 1 : count); part++, sweep.count++) {
            sweep.matrices[sweep.count] = &parts[part];
            sweep.heights[sweep.count] = height;
            sweep.tasks += ceil_div(parts[part].rows, height);
        }
    }
    return sweep;
}

static uintptr_t task_start(const Sweep *sweep, int task) {
    int i = 0;
    for (; i < sweep->count - 1 && task * sweep->heights[i] >= sweep->matrices[i]->rows; i++)
        task -= ceil_div(sweep->matrices[i]->rows, sweep->heights[i]);
    const Matrix *matrix = sweep->matrices[i];
    return (uintptr_t)matrix->data + (size_t)task * sweep->heights[i] * row_bytes(matrix->format, matrix->columns);
}

// Deals the tasks as the pool will. Returns the most bytes that a thread got.
static size_t plan_product(Machine *machine, const Op *product, int rows, int index, size_t room) {
    Sweep sweep = sweep_of(machine, product, rows);
    const Matrix *parts = product->matmul.parts;
    uintptr_t twin = is_gated(product) ? (uintptr_t)parts[1].data - (uintptr_t)parts[0].data : 0;
    size_t runs = twin ? 2 : 1, longest = 0;
    int dealt = min_int(sweep.tasks, machine->threads);
    for (int thread = 0; thread < dealt; thread++) {
        uintptr_t from = task_start(&sweep, (int64_t)sweep.tasks * thread / dealt);
        size_t bytes = task_start(&sweep, (int64_t)sweep.tasks * (thread + 1) / dealt) - from;
        if (bytes > room / runs) bytes = room / runs;
        if (bytes > longest) longest = bytes;
        Upcoming *upcoming = &machine->states[thread].upcoming[index];
        STORE(upcoming->next, from - from % WINDOW_BYTES);
        STORE(upcoming->twin, twin);
        STORE(upcoming->stop, from + bytes);
    }
    return runs * longest;
}

Status plan_read_ahead(Machine *machine, const Op *op, const Step *step) {
    const ReadAhead *ahead = &op->read_ahead;
    size_t room = step->rows > TASK_TOKENS ? 0 : ahead->cache_bytes;
    for (int index = 0; room > PIECE_BYTES && index < READ_AHEAD_PRODUCTS && ahead->products[index]; index++)
        room -= plan_product(machine, ahead->products[index], step->rows, index, room);
    return OK;
}

static bool fetch_piece(Upcoming *upcoming, bool fanned) {
    uintptr_t at = LOAD(upcoming->next), stop = LOAD(upcoming->stop), twin = LOAD(upcoming->twin);
    if (at >= stop) return false;
    uintptr_t end = at + PIECE_BYTES / (twin ? 2 : 1);
    STORE(upcoming->next, end);
    for (; at < end; at += CACHE_LINE) {
        prefetch_run(at, fanned);
        if (twin) prefetch_run(at + twin, fanned);
#if defined(__x86_64__)
        if (!fanned && at % (BURST_BYTES >> !!twin) == 0) __builtin_ia32_pause();
#endif
    }
    return true;
}

bool read_ahead(void *owner, int thread) {
    Machine *machine = owner;
    for (int index = 0; index < READ_AHEAD_PRODUCTS; index++)
        if (fetch_piece(&machine->states[thread].upcoming[index], machine->fanned)) return true;
    return false;
}

void drop_first_upcoming(ThreadState *state) {
    Upcoming *upcoming = state->upcoming;
    for (; upcoming < state->upcoming + READ_AHEAD_PRODUCTS - 1; upcoming++) {
        STORE(upcoming->next, LOAD(upcoming[1].next));
        STORE(upcoming->twin, LOAD(upcoming[1].twin));
        STORE(upcoming->stop, LOAD(upcoming[1].stop));
    }
    STORE(upcoming->stop, 0);
}

void bide_time(Machine *machine) {
    pool_keep_awake(machine->pool);
    read_ahead(machine, 0);
}

void dl_read_ahead(Machine *machine, int descriptor) {
    double deadline = seconds_now() + MOMENT_SECONDS;
    do {
        yield_core(); // whoever makes it readable may need this very core
        if (is_readable(descriptor)) return;
        bide_time(machine);
    } while (seconds_now() < deadline);
}
