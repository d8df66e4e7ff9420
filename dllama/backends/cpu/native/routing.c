// Chooses experts. Every node must choose the same, so this uses only IEEE operations, in a fixed
// order, and nothing from the maths library but the square root, which is exactly rounded.
#include <math.h>
#include <stdlib.h>

#include "machine.h"

// e^x for x <= 0, as (e^(x / 1024))^1024: doubles have the precision to spare.
static double exact_exp(double x) {
    if (x < -100) return 0;
    double small = x * (1.0 / 1024), power = 1;
    for (int term = 8; term; term--) power = 1 + power * (small / term);
    for (int i = 0; i < 10; i++) power *= power;
    return power;
}

static bool is_among(const int32_t *ids, int count, int id) {
    for (int i = 0; i < count; i++)
        if (ids[i] == id) return true;
    return false;
}

void choose_experts(const float *scores, int count, int active, bool normalize, int32_t *experts,
                    float *weights) {
    for (int place = 0; place < active; place++) {
        int best = -1;
        for (int id = 0; id < count; id++)
            if ((best < 0 || scores[id] > scores[best]) && !is_among(experts, place, id)) best = id;
        experts[place] = best;
    }
    double peak = scores[experts[0]], total = 0;
    for (int i = 0; i < (normalize ? active : count); i++)
        total += exact_exp(scores[normalize ? experts[i] : i] - peak);
    for (int place = 0; place < active; place++)
        weights[place] = (float)(exact_exp(scores[experts[place]] - peak) / total);
}

Status dl_route(const Kernels *kernels, const float *x, int rows, int width, const float *norm,
                float eps, const float *router, int count, int active, bool normalize,
                int32_t *experts, float *weights) {
    float *normed = malloc(((size_t)width + count) * sizeof(float));
    if (!normed) return OUT_OF_MEMORY;
    float *scores = normed + width;
    for (int row = 0; row < rows; row++, x += width, experts += active, weights += active) {
        float squares;
        kernels->exact_dots(x, x, 1, width, &squares);
        float scale = 1 / sqrtf(squares / (float)width + eps);
        for (int i = 0; i < width; i++) normed[i] = x[i] * scale * norm[i];
        kernels->exact_dots(normed, router, count, width, scores);
        choose_experts(scores, count, active, normalize, experts, weights);
    }
    free(normed);
    return OK;
}
