// A wrong prefetch changes no result, so this follows a reader through scattered experts on paper. Nearly
// every line must have been asked for before it is read, and few that are never read.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { STRIP = 32, LINES = 1 << 19, ASKED = 1, READ = 2 };
static uint8_t marks[LINES];

#define __builtin_prefetch(address, ...) (marks[(uintptr_t)(address) / CACHE_LINE] |= ASKED)
#include "course.h"

static const int VISITED[] = {1, 2, 5, 9, 10, 15, 17}, VISITS = 6; // it stops before the last
static const double MOST_MISSED = 0.02, MOST_WASTED = 0.04;

typedef struct {
    Format format;
    int strips, slices; // of an expert, and of a strip
} Shape;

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
                prefetch_run(ahead.next + line * ahead.spread, false);
        }
    return missed;
}

// The reader starts at its first expert's second strip, and leaves out its last expert's last.
static bool keeps_ahead(Shape shape, bool fanned, int passes) {
    const int bytes = LAYOUTS[shape.format].bytes * STRIP * SLICE / LAYOUTS[shape.format].values;
    const int block = LAYOUTS[shape.format].values / SLICE, in_leg = shape.strips * shape.slices;
    const int begin = shape.slices, stop = VISITS * in_leg - shape.slices;
    const size_t leg_bytes = (size_t)in_leg * bytes;
    int missed = 0, wasted = 0;
    memset(marks, 0, sizeof marks);
    for (int at = begin; at < stop;) {
        const int visit = at / in_leg, first = at % in_leg, in_strip = shape.slices - first % shape.slices;
        const uintptr_t leg = VISITED[visit] * leg_bytes, start = leg + (size_t)first * bytes;
        const Course course = {.end = leg + leg_bytes, .onward = VISITED[visit + 1] * leg_bytes,
                               .horizon = start + (size_t)(stop - at) * bytes, .fanned = fanned};
        Lap lap = {start, first, in_strip, in_leg, bytes, block, .is_first = at == begin};
        const Prefetch ahead = aim(&course, &lap, passes, shape.slices);
        if (lap.count <= 0 || lap.count % block || lap.count > in_strip) return false;
        missed += read_lap(lap, ahead, passes);
        at += lap.count;
    }
    for (int line = 0; line < LINES; line++) wasted += marks[line] == ASKED;
    // Straight prefetches keep their distance from the start to the end.
    const int distance = fanned ? 0 : ((passes > 1 ? shape.slices : block) * bytes + lookahead(false)) / CACHE_LINE;
    const double lines = (double)(stop - begin) * bytes / CACHE_LINE;
    if (missed - distance <= MOST_MISSED * lines && wasted - distance <= MOST_WASTED * lines) return true;
    return printf("of %.0f lines, %d were missed and %d wasted\n", lines, missed, wasted), false;
}

int main(void) {
    static const Shape SHAPES[] = {{Q4_K, 6, 64},  {Q6_K, 64, 24}, {Q4_K_QUARTER, 64, 6}, {Q6_K_QUARTER, 8, 6},
                                   {MXFP4, 22, 90}, {Q8_0, 3, 448}, {Q8_0, 16, 6},         {Q4_0, 8, 9}};
    int failures = 0;
    for (size_t shape = 0; shape < sizeof SHAPES / sizeof *SHAPES; shape++)
        for (int fanned = 0; fanned < 2; fanned++)
            for (int passes = 1; passes <= 4; passes++)
                if (!keeps_ahead(SHAPES[shape], fanned, passes))
                    failures++, printf("shape %zu failed: fanned %d, %d passes\n", shape, fanned, passes);
    return failures > 0;
}
