// Compiles the kernels with the including file's primitives, into its table KERNELS.
#pragma once

#include "unpack.h"

#include "grids.h"

#include "expand.h"

#include "int_product.h"

#include "float_product.h"
#include "formula.h"
#include "masses.h"
#include "recurrence.h"
#include "repack.h"
#include "rows.h"

// What a set that only adds instructions for large batches takes over.
#define COMMON_KERNELS \
    .lanes = LANES, \
    .repack = repack, \
    .dequantize = dequantize, \
    .multiply_floats = multiply_floats, \
    .multiply_exactly = multiply_exactly, \
    .float_product = float_product, \
    .normalize = normalize, \
    .evaluate = evaluate, \
    .advance_head = advance_head, \
    .advance_rated = advance_rated, \
    .convolve = convolve, \
    .advance_averages = advance_averages, \
    .advance_means = advance_means, \
    .quantize = quantize, \
    .activate = activate, \
    .add_scaled = add_scaled, \
    .add_to_rows = add_to_rows, \
    .to_halves = to_halves, \
    .widen_keys = widen_keys, \
    .widen_values = widen_values, \
    .transpose = transpose, \
    .cap_scores = cap_scores, \
    .soften = soften, \
    .summarize = summarize, \
    .copy_allowed = copy_allowed, \
    .largest = largest, \
    .weigh = weigh, \
    .sum_above = sum_above, \
    .collect_between = collect_between, \
    .read = read_memory

const Kernels KERNELS = {.name = NAME, .multiply_slices = multiply_slices, COMMON_KERNELS};
