// A narrow expert takes less time to multiply than its results take to go to memory and back. So a task
// takes a band of every expert's matrix rows, and adds their results up in its cache.
#pragma once

#include "product.h"

typedef struct {
    const int32_t *row_of; // the row of dst that takes each input row's result
    const float *weights;  // and by what factor
    int rows;              // of dst
    int band;              // matrix rows a task
} Mixing;

// The band that suits so many visits to the experts of `matrix`; 0 if mixing would not pay.
int mixing_band(const Machine *machine, const Matrix *matrix, int visits, int rows);
// Like `multiply`, for one part whose input was handed over. A row of dst adds its results in their order.
Status multiply_mixed(Machine *machine, const Product *product, Mixing mixing);
