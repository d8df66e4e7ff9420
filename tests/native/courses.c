// A wrong prefetch changes no result, so this follows a reader through scattered experts on paper. Nearly
// every line must have been asked for before it is read, and few that are never read.
#include <stdio.h>
#include <string.h>

#include "course.h"

enum { STRIP = 32, LINES = 1 << 20, ASKED = 1, READ = 2 };
static const int VISITED[] = {1, 2, 5, 9, 10, 15}, VISITS = sizeof VISITED / sizeof *VISITED;
static const double MOST_MISSED = 0.02, MOST_WASTED = 0.04;

typedef struct {
    Format format;
    int strips, slices; // of an expert, and of a strip
} Shape;

static uint8_t marks[LINES];

// Returns how many of its lines nobody had asked for.
static int read_lap(Lap lap, Prefetch ahead, int passes) {
    int missed = 0;
    for (int pass = 0; pass < passes; pass++)
        for (int slice = 0; slice < lap.count; slice++, ahead.next += ahead.pace) {
            const uintptr_t block = lap.start + slice * lap.bytes, stop = block + lap.block * lap.bytes;
            for (uintptr_t at = block; !pass && slice % lap.block == 0 && at < stop; at += CACHE_LINE) {
                missed += !marks[at / CACHE_LINE];
                marks[at / CACHE_LINE] |= READ;
            }
            for (int line = 0; line < ceil_div(lap.bytes, CACHE_LINE); line++)
                marks[(ahead.next + line * ahead.spread) / CACHE_LINE] |= ASKED;
        }
    return missed;
}

static bool keeps_ahead(Shape shape, bool fanned, int passes) {
    const int bytes = LAYOUTS[shape.format].bytes * STRIP * SLICE / LAYOUTS[shape.format].values;
    const int block = LAYOUTS[shape.format].values / SLICE, in_leg = shape.strips * shape.slices;
    const size_t leg_bytes = (size_t)in_leg * bytes;
    int missed = 0, wasted = 0;
    memset(marks, 0, sizeof marks);
    for (int visit = 0; visit < VISITS; visit++) {
        const uintptr_t start = VISITED[visit] * leg_bytes, onward = VISITED[(visit + 1) % VISITS] * leg_bytes;
        const Course course = {.end = start + leg_bytes, .onward = onward, .horizon = UINTPTR_MAX, .fanned = fanned};
        for (int first = 0; first < in_leg;) {
            Lap lap = {start + (size_t)first * bytes, first, shape.slices - first % shape.slices, in_leg, bytes, block};
            const Prefetch ahead = aim(&course, &lap, passes, shape.slices);
            if (lap.count <= 0 || lap.count % block || lap.count > shape.slices - first % shape.slices) return false;
            const int late = read_lap(lap, ahead, passes);
            missed += visit ? late : 0; // nothing came before the first
            first += lap.count;
        }
    }
    for (int line = 0; line < LINES; line++) wasted += marks[line] == ASKED;
    const double lines = (double)VISITS * leg_bytes / CACHE_LINE;
    if (missed <= MOST_MISSED * lines && wasted <= MOST_WASTED * lines) return true;
    return printf("of %.0f lines, %d were missed and %d wasted\n", lines, missed, wasted), false;
}

int main(void) {
    static const Shape SHAPES[] = {
        {Q4_K, 6, 64}, {Q6_K, 64, 24}, {Q4_K_QUARTER, 64, 6}, {Q6_K_QUARTER, 8, 6}, {MXFP4, 22, 90}, {Q8_0, 3, 448}};
    int failures = 0;
    for (size_t shape = 0; shape < sizeof SHAPES / sizeof *SHAPES; shape++)
        for (int fanned = 0; fanned < 2; fanned++)
            for (int passes = 1; passes <= 4; passes++)
                if (!keeps_ahead(SHAPES[shape], fanned, passes))
                    failures++, printf("shape %zu failed: fanned %d, %d passes\n", shape, fanned, passes);
    return failures > 0;
}
