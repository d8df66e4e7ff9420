// Where a reader of weights goes next, and the prefetches that keep ahead of it.
#pragma once

#include "prefetch.h"

// A reader goes straight through a leg: a matrix, an expert, or a band of one. The next leg may be anywhere.
typedef struct {
    int rows, rows_before; // of this leg: all, and those that are behind the reader
    uintptr_t end, onward; // of this leg, and the start of the next
    uintptr_t horizon;     // where the reader stops, had it gone straight on; 0: it prefetches nothing
    bool fanned;
} Course;

// Where a reader is by then, who would be at this address had it gone straight on.
INLINE uintptr_t along(const Course *course, uintptr_t address) {
    return address < course->end ? address : address - course->end + course->onward;
}

// With each slice go a few lines, `spread` apart. The next slice's are `pace` further on.
typedef struct {
    uintptr_t next;
    size_t pace, spread;
} Prefetch;

// Slices that follow one another in a leg.
typedef struct {
    uintptr_t start;
    int first, count, in_leg;
    int bytes, block; // of one, and how many a block has
} Lap;

// Both shorten the lap to the whole blocks for which their prefetches are right.

// A leg's slices are fanned in windows. During one, each line of a slice works through a page of the next.
INLINE Prefetch aim_fanned(const Course *course, Lap *lap) {
    enum { WINDOW = PAGE_BYTES / CACHE_LINE };
    const int done = lap->first % WINDOW, left = min_int(WINDOW - done, lap->in_leg - lap->first);
    const int later = lap->in_leg - lap->first - left;
    const uintptr_t target = lap->start + (size_t)left * lap->bytes;
    lap->count = min_int(lap->count, left);
    if (target >= course->horizon) return (Prefetch){lap->start, 0, 0};
    const int spread = min_int(WINDOW, later ? later : lap->in_leg) * CACHE_LINE, pace = spread / (done + left);
    return (Prefetch){along(course, target) + done * pace, pace, spread};
}

INLINE Prefetch aim_straight(const Course *course, Lap *lap, size_t distance) {
    if (!course->horizon) return (Prefetch){lap->start, 0, 0};
    const uintptr_t target = lap->start + distance;
    if (target < course->end && course->end - target < (size_t)lap->count * lap->bytes)
        lap->count = ceil_div((int)(course->end - target), lap->block * lap->bytes) * lap->block;
    return (Prefetch){along(course, target), lap->bytes, CACHE_LINE};
}
