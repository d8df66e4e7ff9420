// Work along one row: norms, activations, softmax and conversions.
#pragma once

#include "functions.h"

// Of x - origin or its squares, to the same bit in every instruction set: 32 running sums whatever the
// vector width, folded in halves, and no fused multiply-add.
INLINE float exact_sum(const float *x, int count, float origin, bool squares) {
    enum { SUMS = 32, VECTORS = SUMS / LANES };
    Floats sums[VECTORS] = {{0}};
    int at = 0;
    for (; at + SUMS <= count; at += SUMS)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Floats value = load(x + at + v * LANES) - origin;
            sums[v] += squares ? value * value : value;
        }
    UNROLLED for (int half = VECTORS / 2; half; half /= 2)
        UNROLLED for (int v = 0; v < half; v++) sums[v] += sums[v + half];
    float total = sum_floats(sums[0]);
    for (; at < count; at++) total += squares ? (x[at] - origin) * (x[at] - origin) : x[at] - origin;
    return total;
}

static void normalize(const float *x, int count, const Norm *norm, float *out) {
    const float *weight = norm->weight, *bias = norm->bias;
    float mean = norm->centered ? exact_sum(x, count, 0, false) / (float)count : 0;
    float scale = 1 / sqrtf(exact_sum(x, count, mean, true) / (float)count + norm->eps);
    int at = 0;
    for (; at + LANES <= count; at += LANES) {
        Floats y = (load(x + at) - mean) * scale;
        if (weight) y *= load(weight + at);
        store(out + at, bias ? y + load(bias + at) : y);
    }
    for (; at < count; at++) {
        float y = (x[at] - mean) * scale * (weight ? weight[at] : 1);
        out[at] = bias ? y + bias[at] : y;
    }
}

// gate = activation(gate, up), for whole vectors. Each activation is x * sigmoid(something) * factor.
static void activate(Activation activation, float *gate, const float *up, int count) {
    const float clamp = 7, clamped_slope = 1.702f, limit = 10;
    for (int at = 0; at < count; at += LANES) {
        Floats x = load(gate + at), inner = x, factor = load(up + at);
        if (activation == GELU_TANH) inner = gelu_argument(x);
        if (activation == CLAMPED) {
            x = at_most(x, clamp);
            inner = x * clamped_slope;
            factor = 1 - at_most(-at_most(factor, clamp), clamp);
        }
        if (activation == LIMITED) {
            inner = x = at_most(x, limit);
            factor = -at_most(-at_most(factor, limit), limit);
        }
        Floats exponent = at_most(inner * -LOG2_E, 100);
        store(gate + at, x / (1 + power_of_two(exponent)) * factor);
    }
}

static void add_scaled(float *sum, const float *x, float factor, int count) {
    int at = 0;
    for (; at + LANES <= count; at += LANES) store(sum + at, load(sum + at) + load(x + at) * factor);
    for (; at < count; at++) sum[at] += x[at] * factor;
}

static void add_to_rows(float *totals, const float *sums, const int32_t *row_of, const float *weights, int count) {
    for (int at = 0; at < count; at++)
        add_scaled(totals + row_of[at] * TASK_ROWS, sums + at * TASK_ROWS, weights[at], TASK_ROWS);
}

// For whole vectors.
static void to_halves(const float *x, int count, uint16_t *out) {
    for (int at = 0; at < count; at += LANES) store_halves(out + at, load(x + at));
}

// A page's int8 keys [dim][position], with their scales [slice][position].
static void widen_keys(const int8_t *codes, const uint16_t *scales, int dim, float *out) {
    for (int first = 0; first < dim; first += SLICE, scales += PAGE_POSITIONS)
        for (int lane = 0; lane < PAGE_POSITIONS; lane += LANES) {
            Floats scale = load_halves(scales + lane);
            for (int d = first; d < min_int(first + SLICE, dim); d++) {
                int at = d * PAGE_POSITIONS + lane;
                store(out + at, to_floats(load_bytes(codes + at)) * scale);
            }
        }
}

// A page's int8 values [position][width], with their scales [slice][position].
static void widen_values(const int8_t *codes, const uint16_t *scales, int width, float *out) {
    for (int first = 0; first < width; first += SLICE, scales += PAGE_POSITIONS) {
        float factors[PAGE_POSITIONS];
        for (int at = 0; at < PAGE_POSITIONS; at += LANES) store(factors + at, load_halves(scales + at));
        for (int position = 0; position < PAGE_POSITIONS; position++)
            for (int d = first; d < min_int(first + SLICE, width); d += LANES) {
                int at = position * width + d;
                store(out + at, to_floats(load_bytes(codes + at)) * factors[position]);
            }
    }
}

// Lane by lane from each in turn, starting at `first`.
INLINE Floats zip_lanes(Floats a, Floats b, int first) {
#ifdef __clang__
    Floats both = a;
    UNROLLED for (int lane = 0; lane < LANES; lane++) both[lane] = (lane % 2 ? b : a)[first + lane / 2];
    return both;
#else
    return __builtin_shuffle(a, b, first + (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES);
#endif
}

INLINE void transpose_square(Format format, const uint8_t *from, size_t stride, float *out) {
    Floats rows[LANES], mixed[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = load_as(format, from + i * stride);
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        UNROLLED for (int i = 0; i < LANES; i++)
            mixed[i] = zip_lanes(rows[i / 2], rows[(LANES + i) / 2], i % 2 * LANES / 2);
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++) store(out + i * PAGE_POSITIONS, rows[i]);
}

// Some columns of a page's values, to [column][position]. It takes whole vectors both ways.
static void transpose(const FloatProduct *rows, int first_column, int columns, float *out) {
    const size_t size = LAYOUTS[rows->format].bytes, stride = rows->w_stride * size;
    for (int position = 0; position < rows->depth; position += LANES)
        for (int column = 0; column < columns; column += LANES) {
            const uint8_t *from = rows->w + position * stride + (first_column + column) * size;
            float *to = out + column * PAGE_POSITIONS + position;
            if (rows->format == F16) transpose_square(F16, from, stride, to);
            else transpose_square(F32, from, stride, to);
        }
}

// For whole vectors.
static void cap_scores(float *scores, int count, float cap) {
    float inverse = 1 / cap;
    for (int at = 0; at < count; at += LANES) store(scores + at, hyperbolic_tangent(load(scores + at) * inverse) * cap);
}

// Turns each query's scores on one page into weights, and rescales its output if its peak rose.
static void soften(Softmax *softmax, int queries, int page_start, float *scores, float *out, int width) {
    for (; queries--; softmax++, scores += PAGE_POSITIONS, out += width) {
        int first = softmax->first - page_start, stop = softmax->stop - page_start;
        if (first > 0 || stop < PAGE_POSITIONS)
            for (int at = 0; at < PAGE_POSITIONS; at += LANES) {
                Ints slots = lane_numbers() + at;
                store(scores + at, choose((slots >= first) & (slots < stop), load(scores + at), splat(-INFINITY)));
            }
        Floats peaks = load(scores), totals = load(softmax->totals);
        UNROLLED for (int at = LANES; at < PAGE_POSITIONS; at += LANES) peaks = larger(peaks, load(scores + at));
        // The peak only has to keep the powers in range, so it may lag: that spares most rescaling.
        float peak = largest_float(peaks);
        if (peak > softmax->peak + 8) {
            Floats shrink = power_of_two(splat(softmax->peak - peak));
            for (int at = 0; at < width; at += LANES) store(out + at, load(out + at) * shrink);
            totals *= shrink;
            softmax->peak = peak;
        }
        Floats base = splat(softmax->peak);
        UNROLLED for (int at = 0; at < PAGE_POSITIONS; at += LANES) {
            Floats weights = power_of_two(load(scores + at) - base);
            store(scores + at, weights);
            totals += weights;
        }
        store(softmax->totals, totals);
    }
}

static LogitRun summarize(const float *logits, int count, float temperature) {
    float padded[LOGIT_RUN];
    if (count < LOGIT_RUN) {
        for (int at = 0; at < LOGIT_RUN; at++) padded[at] = at < count ? logits[at] : -INFINITY;
        logits = padded;
    }
    Floats peaks = splat(-FLT_MAX), totals = {0};
    for (int at = 0; at < LOGIT_RUN; at += LANES) peaks = larger(peaks, load(logits + at));
    float peak = largest_float(peaks), factor = fminf(LOG2_E / temperature, FLT_MAX);
    for (int at = 0; at < LOGIT_RUN; at += LANES) totals += power_of_two((load(logits + at) - peak) * factor);
    return (LogitRun){peak, sum_floats(totals)};
}

// Streams whole cache lines as the products do, with no arithmetic to speak of.
static uint32_t read_memory(const uint8_t *memory, size_t bytes, bool fanned, bool unaided) {
    Words seen = {0};
    for (const uint8_t *line = memory; line < memory + bytes; line += CACHE_LINE) {
        if (!unaided) prefetch_run((uintptr_t)line + lookahead(fanned), fanned);
        UNROLLED for (int at = 0; at < CACHE_LINE; at += VECTOR_BYTES) seen |= load_words(line + at);
    }
    return (uint32_t)largest_int((Ints)seen);
}
