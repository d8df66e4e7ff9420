// Fetches long runs of weights ahead of their use.
//
// A core's own prefetcher follows each 4 kB page apart. On Sapphire Rapids one page keeps too few
// lines in flight, and eight at once read 1.5 times as fast. There, prefetches are `fanned`: those of
// a window of eight pages go to each page in turn, a window ahead of the reader. Zen 4 loses by it.
// Quantised products cannot spare the arithmetic for that order, and have their own in course.h.
#pragma once

#include "formats.h"

enum { CACHE_LINE = 64, PAGE_BYTES = 4096, WINDOW_PAGES = 8, WINDOW_BYTES = WINDOW_PAGES * PAGE_BYTES };

bool gains_by_fanning(void);
// Zen 4 reads a quarter faster unaided, if the reader goes in address order and does little else.
bool streams_best_unaided(void);

INLINE size_t lookahead(bool fanned) { return fanned ? WINDOW_BYTES + 2048 : 4096; }

// Reorders the lines within each window.
INLINE uintptr_t fan(uintptr_t address) {
    uintptr_t offset = address % WINDOW_BYTES;
    return address - offset + offset / CACHE_LINE % WINDOW_PAGES * PAGE_BYTES + offset / WINDOW_PAGES;
}

// Called with each line of a run in turn, it brings them all to L2. Any address will do.
INLINE void prefetch_run(uintptr_t address, bool fanned) {
    if (fanned) __builtin_prefetch((const void *)fan(address), 0, 2);
    else __builtin_prefetch((const void *)address, 0, 2);
}

// The first lines of several runs, which are fetched side by side.
typedef struct {
    uintptr_t first;
    size_t gap;
    int count;
} Lines;

INLINE void fetch_lines(Lines lines, size_t offset) {
    _Pragma("GCC unroll 1") for (int line = 0; line < lines.count; line++)
        prefetch_run(lines.first + line * lines.gap + offset, false);
}

// For a reader that takes rows one after another, and is about to start this one.
INLINE void prefetch_past_row(const float *row, int width, bool fanned) {
    for (size_t at = 0; at < width * sizeof(float); at += CACHE_LINE)
        prefetch_run((uintptr_t)row + at + lookahead(fanned), fanned);
}

// Asks for the lines that a reader who was already under way would have asked for by now.
INLINE void start_fanned_run(uintptr_t from, uintptr_t stop) {
    for (uintptr_t at = from - from % WINDOW_BYTES; at < from + lookahead(true); at += CACHE_LINE)
        if (fan(at) - from < stop - from) prefetch_run(at, true);
}

enum { CLAIMED_ROWS = 12 }; // how far the claims on a task's output run ahead of its writing

// Claims the lines that are about to be written. Stores would wait for them one after another.
INLINE void prefetch_to_write(const void *from, size_t bytes) {
    for (uintptr_t at = (uintptr_t)from & -CACHE_LINE; at < (uintptr_t)from + bytes; at += CACHE_LINE) {
#if defined(__x86_64__)
        __asm__ volatile("prefetchw (%0)" : : "r"(at)); // the builtin would only read
#else
        __builtin_prefetch((const void *)at, 1);
#endif
    }
}
