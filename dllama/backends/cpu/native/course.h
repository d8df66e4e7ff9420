// Where a reader of weights goes next, and the prefetches that keep ahead of it.
#pragma once

#include "prefetch.h"

// A reader goes straight through a leg: a matrix, an expert, or a band of one. The next leg may lie anywhere.
typedef struct {
    int rows, rows_before; // of this leg: all, and those that are behind the reader
    uintptr_t end, onward; // of this leg, and the start of the next
    uintptr_t horizon;     // where the reader would stop if it went straight on; 0: it prefetches nothing
    bool fanned;
} Course;

// Where a reader really is when going straight on would have brought it to this address.
INLINE uintptr_t along(const Course *course, uintptr_t address) {
    return address < course->end ? address : address - course->end + course->onward;
}

// With each slice go a few lines, `spread` apart. The next slice's are `pace` further on.
typedef struct {
    uintptr_t next;
    size_t pace, spread;
} Prefetch;

// Slices of a strip, over which the same Prefetch holds.
typedef struct {
    uintptr_t start;
    int first, count, in_leg; // the first is counted from the leg's start
    int bytes, block;         // of a slice, and the slices in a block
} Lap;

// A leg's slices fall into windows. During one, each of a slice's lines works through a page of the next.
INLINE Prefetch aim_fanned(const Course *course, Lap *lap, int passes) {
    enum { WINDOW = PAGE_BYTES / CACHE_LINE };
    const int done = lap->first % WINDOW, left = min_int(WINDOW - done, lap->in_leg - lap->first);
    const int later = lap->in_leg - lap->first - left;
    const uintptr_t target = lap->start + (size_t)left * lap->bytes;
    lap->count = min_int(lap->count, left);
    if (target >= course->horizon) return (Prefetch){lap->start, 0, 0};
    const int spread = min_int(WINDOW, later ? later : lap->in_leg) * CACHE_LINE, pace = ceil_div(spread, done + left);
    return (Prefetch){along(course, target) + done * pace, ceil_div(pace, passes), spread};
}

// A block is not read in order (its scales come last), so all of it has to arrive before its turn.
// With several passes, so does the whole strip.
INLINE Prefetch aim_straight(const Course *course, Lap *lap, int passes, int strip_slices) {
    if (!course->horizon) return (Prefetch){lap->start, 0, 0};
    const uintptr_t target = lap->start + (size_t)(passes > 1 ? strip_slices : lap->block) * lap->bytes + lookahead(false);
    if (target < course->end && course->end - target < (size_t)lap->count * lap->bytes)
        lap->count = ceil_div((int)(course->end - target), lap->block * lap->bytes) * lap->block;
    return (Prefetch){along(course, target), ceil_div(lap->bytes, passes), CACHE_LINE / passes};
}

// For the first of so many passes over the lap, each of which goes on where the last one stopped.
// It may shorten the lap, to whole blocks.
INLINE Prefetch aim(const Course *course, Lap *lap, int passes, int strip_slices) {
    return course->fanned ? aim_fanned(course, lap, passes) : aim_straight(course, lap, passes, strip_slices);
}
