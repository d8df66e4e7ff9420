// Where a reader of weights goes next, and the prefetches that keep ahead of it.
#pragma once

#include "prefetch.h"

// A reader goes straight through a leg: a matrix, an expert, or a band of one. The next leg may lie anywhere.
typedef struct {
    int rows, rows_before; // of this leg: all, and those that are behind the reader
    uintptr_t end, onward; // of this leg, and the start of the next
    uintptr_t horizon;     // where the reader would stop if it went straight on; 0: it prefetches nothing
    bool starts;           // with these rows: nothing has been fetched for them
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
    bool is_first;            // that the reader takes
} Lap;

// Asks for the first `bytes` of each of a slice's runs of lines.
INLINE void fetch_runs(const Lap *lap, uintptr_t first, size_t spread, size_t bytes) {
    const Lines lines = {first, spread, ceil_div(lap->bytes, CACHE_LINE)};
    for (size_t at = 0; at < bytes; at += CACHE_LINE) fetch_lines(lines, at);
}

// A leg falls into sections. The next one is fetched as several runs side by side, of up to a page each.
// They are as even as whole blocks allow, since a shorter one has to skip lines of a longer.
INLINE int section_slices(const Lap *lap) {
    enum { MOST = PAGE_BYTES / CACHE_LINE };
    if (lap->in_leg % MOST == 0) return MOST;
    return (int)round_up(ceil_div(lap->in_leg, ceil_div(lap->in_leg, MOST)), lap->block);
}

// Of `count` slices from `start` on, those before the horizon.
INLINE int slices_in_sight(const Course *course, const Lap *lap, uintptr_t start, int count) {
    if (start + (size_t)count * lap->bytes <= course->horizon) return count;
    return start < course->horizon ? ceil_div((int)(course->horizon - start), lap->bytes) : 0;
}

INLINE Prefetch aim_fanned(const Course *course, Lap *lap, int passes) {
    const int section = section_slices(lap), done = lap->first % section;
    const int left = min_int(section - done, lap->in_leg - lap->first), later = lap->in_leg - lap->first - left;
    const uintptr_t end = lap->start + (size_t)left * lap->bytes, next = along(course, end);
    const int spread = slices_in_sight(course, lap, end, later ? min_int(later, section) : section) * CACHE_LINE;
    const int pace = ceil_div(spread, done + left);
    if (lap->is_first) { // what a reader who was under way would have asked for by now
        const size_t own = slices_in_sight(course, lap, lap->start, left) * CACHE_LINE;
        fetch_runs(lap, lap->start, own, own);
        fetch_runs(lap, next, spread, done * pace);
    }
    lap->count = min_int(lap->count, left);
    return (Prefetch){spread ? next + done * pace : lap->start, ceil_div(pace, passes), spread};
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
