// Work along one row: norms, activations, softmax and conversions.
#pragma once

#define LOG2_E 1.44269504088896341f

// 2^x for x up to 127. It is zero below 2^-100, which keeps slow denormals out, and keeps a NaN.
INLINE Floats power_of_two(Floats x) {
    Floats shifted = x + ROUNDER, rest = x - (shifted - ROUNDER);
    static const float terms[] = {1.5403530e-4f, 1.3390863e-3f, 9.6181291e-3f, 5.5503571e-2f,
                                  2.4022651e-1f, 6.9314719e-1f, 1.0f};
    Floats power = splat(terms[0]);
    UNROLLED for (int i = 1; i < 7; i++) power = multiply_add(power, rest, splat(terms[i]));
    power *= (Floats)(((Words)shifted + 127) << 23);
    return (Floats)((Ints)power & ~(x < -100));
}

static void normalize(const float *x, int count, Norm norm, float *out) {
    Floats even = {0}, odd = {0};
    int at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES) {
        even = multiply_add(load(x + at), load(x + at), even);
        odd = multiply_add(load(x + at + LANES), load(x + at + LANES), odd);
    }
    float squares = sum_floats(even + odd);
    for (; at < count; at++) squares += x[at] * x[at];
    float scale = 1 / sqrtf(squares / (float)count + norm.eps);
    for (at = 0; at + LANES <= count; at += LANES)
        store(out + at, load(x + at) * scale * load(norm.weight + at));
    for (; at < count; at++) out[at] = x[at] * scale * norm.weight[at];
}

// gate = activation(gate) * up, for whole vectors. Both activations are x * sigmoid(something).
static void activate(Activation activation, float *gate, const float *up, int count) {
    for (int at = 0; at < count; at += LANES) {
        Floats x = load(gate + at);
        Floats inner = activation == SILU ? x : x * (x * x * 0.0713548163f + 1.5957691216f);
        Floats exponent = inner * -LOG2_E;
        exponent = choose(exponent > 100, splat(100), exponent);
        store(gate + at, x / (1 + power_of_two(exponent)) * load(up + at));
    }
}

static void add_scaled(float *sum, const float *x, float factor, int count) {
    int at = 0;
    for (; at + LANES <= count; at += LANES) store(sum + at, load(sum + at) + load(x + at) * factor);
    for (; at < count; at++) sum[at] += x[at] * factor;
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

// out[row] = rows[row] . x, to the same bit in every instruction set: sixteen running sums, whatever
// the vector width, and no fused multiply-add.
static void exact_dots(const float *x, const float *rows, int count, int width, float *out) {
    enum { SUMS = 16, VECTORS = SUMS / LANES, TOGETHER = LANES / 4 };
    for (int first = 0; first < count; first += TOGETHER) {
        Floats sums[TOGETHER][VECTORS] = {{{0}}};
        const float *row[TOGETHER];
        for (int r = 0; r < TOGETHER; r++) row[r] = rows + (size_t)min_int(first + r, count - 1) * width;
        int whole = width / SUMS * SUMS;
        for (int at = 0; at < whole; at += SUMS)
            UNROLLED for (int r = 0; r < TOGETHER; r++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    sums[r][v] += load(row[r] + at + v * LANES) * load(x + at + v * LANES);
        for (int r = 0; r < TOGETHER && first + r < count; r++) {
            float total = 0;
            for (int i = 0; i < SUMS; i++) total += sums[r][i / LANES][i % LANES];
            for (int at = whole; at < width; at++) total += row[r][at] * x[at];
            out[first + r] = total;
        }
    }
}

// Streams whole cache lines as the products do, with no arithmetic to speak of.
static uint32_t read_memory(const uint8_t *memory, size_t bytes, bool fanned) {
    Words seen = {0};
    for (const uint8_t *line = memory; line < memory + bytes; line += CACHE_LINE) {
        prefetch_run((uintptr_t)line + lookahead(fanned), fanned);
        UNROLLED for (int at = 0; at < CACHE_LINE; at += VECTOR_BYTES) seen |= load_words(line + at);
    }
    return (uint32_t)largest_int((Ints)seen);
}
