// Chooses experts. Nodes may have to choose the same, so this uses only IEEE operations, in a fixed
// order, and nothing from the maths library.
#include <math.h>

#include "thin_product.h"

typedef struct {
    const Machine *machine;
    const Op *op;
    const Step *step;
    const float *logits; // [row][expert]
} Job;

typedef struct {
    float id, weight;
} Choice;

// e^x for x <= 0, as (e^(x / 1024))^1024: doubles have the precision to spare.
static double exact_exp(double x) {
    if (x < -700) return 0;
    double small = x * (1.0 / 1024), power = 1;
    for (int term = 8; term; term--) power = 1 + power * (small * (1.0 / term));
    for (int i = 0; i < 10; i++) power *= power;
    return power;
}

// As kernels/functions.h has it.
static double exact_softplus(double x) {
    double power = exact_exp(x < 0 ? x : -x), ratio = power / (2 + power), series = 0;
    for (int term = 19; term > 0; term -= 2) series = series * ratio * ratio + 2.0 / term;
    return (x < 0 ? 0 : x) + ratio * series;
}

// A softmax's score is not yet divided by the sum of all.
static double score_of(const Route *route, double logit, double peak) {
    if (route->scoring == SCORING_SOFTMAX) return exact_exp(logit - peak);
    if (route->scoring == SCORING_ROOT_SOFTPLUS) return sqrt(exact_softplus(logit));
    double power = exact_exp(logit < 0 ? logit : -logit);
    return (logit < 0 ? power : 1) / (1 + power);
}

// The ids of the `wanted` largest, best first and the lowest on a tie.
static void find_best(const double *values, int count, int wanted, int *best) {
    for (int id = 0; id < count; id++) {
        int place = min_int(id, wanted);
        for (; place && values[id] > values[best[place - 1]]; place--)
            if (place < wanted) best[place] = best[place - 1];
        if (place < wanted) best[place] = id;
    }
}

static void drop_worse_groups(const Route *route, double *ranks, double *merits, int *best) {
    const int size = route->router->rows / route->groups, counted = min_int(size, 2);
    for (int group = 0; group < route->groups; group++) {
        const double *own = ranks + group * size;
        find_best(own, size, counted, best);
        merits[group] = own[best[0]] + (counted > 1 ? own[best[1]] : 0);
    }
    find_best(merits, route->groups, route->groups, best);
    for (int place = route->kept_groups; place < route->groups; place++)
        for (int id = best[place] * size; id < (best[place] + 1) * size; id++) ranks[id] = -INFINITY;
}

// Ranks by the scores themselves, for a router that shifts or adds them.
static void rank_by_scores(const Route *route, const float *logits, double *ranks, int *best) {
    const int count = route->router->rows;
    double peak = logits[0], total = 0;
    for (int id = 0; id < count; id++) peak = logits[id] > peak ? logits[id] : peak;
    for (int id = 0; id < count; id++) total += ranks[id] = score_of(route, logits[id], peak);
    for (int id = 0; route->scoring == SCORING_SOFTMAX && id < count; id++) ranks[id] /= total;
    for (int id = 0; route->selection_bias && id < count; id++) ranks[id] += route->selection_bias[id];
    if (route->kept_groups < route->groups) drop_worse_groups(route, ranks, ranks + count, best);
}

static void weigh(const Route *route, const float *logits, const int *best, Choice *choices) {
    const int summed = route->normalize ? route->active : route->scoring == SCORING_SOFTMAX ? route->router->rows : 0;
#define SUMMED(i) logits[route->normalize ? best[i] : i]
    double peak = logits[best[0]], total = summed ? 0 : 1;
    for (int i = 0; i < summed; i++) peak = SUMMED(i) > peak ? SUMMED(i) : peak;
    for (int i = 0; i < summed; i++) total += score_of(route, SUMMED(i), peak);
#undef SUMMED
    for (int place = 0; place < route->active; place++) {
        int id = best[place];
        double scale = (double)route->scale * (route->expert_scales ? route->expert_scales[id] : 1);
        choices[place] = (Choice){(float)id, (float)(score_of(route, logits[id], peak) / total * scale)};
    }
}

static void choose_experts(const void *argument, int row, int thread) {
    const Job *job = argument;
    const Route *route = &job->op->route;
    const int count = route->router->rows;
    const float *logits = job->logits + (size_t)row * count;
    double *ranks = thread_scratch(job->machine, thread);
    int *best = (int *)(ranks + count + route->groups);
    if (route->selection_bias || route->kept_groups < route->groups) rank_by_scores(route, logits, ranks, best);
    else
        for (int id = 0; id < count; id++) ranks[id] = logits[id];
    find_best(ranks, count, route->active, best);
    for (int place = 0; place < route->listed.width; place++) {
        float id = row_in(job->step, route->listed, row)[place];
        best[place] = id >= (float)count ? count - 1 : id > 0 ? (int)id : 0;
    }
    weigh(route, logits, best, (Choice *)row_in(job->step, job->op->dst, row));
}

Status run_route(Machine *machine, const Op *op, const Step *step) {
    const Route *route = &op->route;
    size_t count = route->router->rows;
    float *logits = reserve(machine, PARTIALS, step->rows * count * sizeof(float));
    if (!logits || !reserve_per_thread(machine, (count + route->groups) * sizeof(double) + count * sizeof(int)))
        return OUT_OF_MEMORY;
    Matrix router = *route->router;
    router.bias = route->bias;
    const Product product = {
        .parts = &router, .part_count = 1, .src = row_in(step, op->src, 0), .norm = route->norm,
        .rows = step->rows, .dst = logits, .dst_stride = route->router->rows, .exact = route->exact && !step->alone};
    Status status = routes_thinly(step->rows) ? multiply_thin(machine, &product) : multiply(machine, &product, 1);
    if (status == OK) pool_run(machine->pool, choose_experts, &(Job){machine, op, step, logits}, step->rows);
    return status;
}
