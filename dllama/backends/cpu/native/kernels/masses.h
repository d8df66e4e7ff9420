// The passes of draw.c over whole logits and their masses.
#pragma once

#include "functions.h"

enum { RUN_VECTORS = MASS_RUN / LANES };

// Fills whole runs. Neither row is likely to be in the core's cache.
static void copy_allowed(const float *logits, const uint8_t *allowed, int count, float *out) {
    int at = 0;
    for (; at + LANES <= count; at += LANES) {
        prefetch_past_row(logits + at, LANES, true);
        prefetch_past_row(out + at, LANES, true);
        Floats x = load(logits + at);
        store(out + at, allowed ? choose(load_bytes((const int8_t *)allowed + at) != 0, x, splat(-INFINITY)) : x);
    }
    for (; at % MASS_RUN || at < count; at++) out[at] = at < count && (!allowed || allowed[at]) ? logits[at] : -INFINITY;
}

static float largest(const float *logits, int count) {
    Floats peaks[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
    for (int at = 0; at < count; at += 4 * LANES)
        UNROLLED for (int v = 0; v < 4; v++) peaks[v] = larger(peaks[v], load(logits + at + v * LANES));
    return largest_float(larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])));
}

// Only a run is summed in f32: a flat row's tokens have a millionth of its total each.
static Weighing weigh(float *row, int count, float peak, float factor) {
    double total = 0;
    Floats depths = {0}, squares = {0};
    for (float *run = row; run < row + count; run += MASS_RUN) {
        Floats sums = {0};
        _Pragma("GCC unroll 2") for (int v = 0; v < RUN_VECTORS; v++) {
            Floats power = larger((load(run + v * LANES) - peak) * factor, splat(-101)), mass = power_of_two(power);
            store(run + v * LANES, mass);
            sums += mass;
            depths += mass * power;
            squares = multiply_add(mass * power, power, squares);
        }
        total += sum_floats(sums);
    }
    double mean = sum_floats(depths) / total;
    return (Weighing){total, mean, sqrt(fabs(sum_floats(squares) / total - mean * mean))};
}

INLINE void sum_above_by(Measure measure, const float *masses, int count, const float *bars, double *above) {
    const Floats limits[2] = {splat(bars[0]), splat(bars[1])};
    double totals[2] = {0};
    for (const float *run = masses; run < masses + count; run += MASS_RUN) {
        Floats sums[2] = {{0}, {0}};
        UNROLLED for (int v = 0; v < RUN_VECTORS; v++) {
            Floats mass = load(run + v * LANES), added = measure == BY_COUNT ? splat(1) : mass;
            UNROLLED for (int i = 0; i < 2; i++) sums[i] += (Floats)((mass > limits[i]) & (Ints)added);
        }
        UNROLLED for (int i = 0; i < 2; i++) totals[i] += sum_floats(sums[i]);
    }
    memcpy(above, totals, sizeof totals);
}

static void sum_above(const float *masses, int count, Measure measure, const float *bars, double *above) {
    if (measure == BY_COUNT) sum_above_by(BY_COUNT, masses, count, bars, above);
    else sum_above_by(BY_MASS, masses, count, bars, above);
}

enum { MARKED_VECTORS = 16, MARKED_RUNS = 16 };

// Bit v of each lane tells of vector v. Of two lanes at a time, only those with a bit are kept.
typedef struct {
    uint64_t bits;
    int first;
} Marks;

INLINE int mark_between(const float *masses, int first, int stop, float low, float high, Marks *marks) {
    int count = 0;
    for (int at = first; at < stop; at += MARKED_VECTORS * LANES) {
        Ints hits = {0};
        UNROLLED for (int v = 0; v < MARKED_VECTORS; v++) {
            Floats mass = load(masses + at + v * LANES);
            hits |= (mass > low) & (mass <= high) & 1 << v;
        }
        uint64_t pairs[LANES / 2];
        memcpy(pairs, &hits, sizeof pairs);
        __asm__("" : "+m"(pairs)); // or each would take two shuffles out of the vector
        UNROLLED for (int pair = 0; pair < LANES / 2; pair++) {
            marks[count] = (Marks){pairs[pair], at + 2 * pair};
            count += pairs[pair] != 0;
        }
    }
    return count;
}

// Returns how many it found. Hits are rare, so a branch for each would be mispredicted.
static int collect_between(const float *masses, int count, float low, float high, int32_t *ids) {
    Marks marks[MARKED_RUNS * MASS_RUN / MARKED_VECTORS / 2];
    int filled = 0;
    for (int first = 0; first < count; first += MARKED_RUNS * MASS_RUN) {
        int marked = mark_between(masses, first, min_int(count, first + MARKED_RUNS * MASS_RUN), low, high, marks);
        for (const Marks *m = marks; m < marks + marked; m++)
            for (uint64_t bits = m->bits; bits; bits &= bits - 1)
                ids[filled++] = m->first + __builtin_ctzll(bits) % 32 * LANES + __builtin_ctzll(bits) / 32;
    }
    return filled;
}
