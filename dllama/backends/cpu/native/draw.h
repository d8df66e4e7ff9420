// Draws a token from a row of whole logits. cffi reads this file as it does api.h.
#pragma once

#include "api.h"

// What engine/penalties.py does to a few logits. Ids past the row's end are passed over.
typedef struct {
    const int32_t *touched, *banned;
    int touched_count, banned_count; // a banned token is touched too
    const float *factors, *added;    // of each touched token
} Penalties;

typedef struct {
    double temperature; // 0 takes the best token
    double top_p, min_p;
    int top_k; // 0: all
    Penalties penalties;
} Drawing;

// Lays `draw`, from 0 up to 1, over the kept tokens: best first, and of two equals the lower id.
// `allowed` may be NULL. Returns the token, or -1 if memory is refused.
EXPORT int dl_draw(const Kernels *kernels, const Drawing *drawing, const float *logits, const uint8_t *allowed,
                   int count, double draw);
