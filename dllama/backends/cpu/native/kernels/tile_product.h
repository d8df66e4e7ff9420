// Quantised weights times bf16 activations, in matrix tiles. int8 tiles would have to stop for a scale
// at every slice. So a run of a strip is widened to bf16, scales and all, and many tokens share it.
#pragma once

enum {
    PASS_TOKENS = 2 * TILE_TOKENS,
    RUN_SLICES = 16,        // widened at once; they stay in L1 during all passes
    BAND_BYTES = 256 << 10, // of inputs; they stay in L2 while each of a task's strips goes by
};

// A slice of a strip. Each lane of a vector has two neighbouring values of its row.
typedef struct {
    Words pairs[PANELS][SLICE / 2];
} Widened;

// Cutting a float to bf16 takes one operation less than rounding it. This makes up for the mean loss.
#define CUT_MAKEWEIGHT (1 + 0x3p-10f)

INLINE void widen_slice(Format format, const uint8_t *strip, unsigned slice, Widened *restrict out) {
    const Layout layout = LAYOUTS[format];
    const unsigned block_slices = layout.values / SLICE;
    const uint8_t *block = strip + slice / block_slices * layout.bytes * STRIP;
    Expanded looked_up;
    if (layout.grid_rows) EXPAND[format](strip, slice, 1, &looked_up);
    if (layout.grid_rows) block = (const uint8_t *)&looked_up;
    _Pragma("GCC unroll 1") for (int p = 0; p < PANELS; p++) {
        Floats scale = {0}, offset = {0};
        UNROLLED for (int j = 0; j < 8; j++) {
            Unpacked u = fetch(format, layout.grid_rows, block, p, slice % block_slices, j);
            if (4 * j % layout.group == 0) {
                scale = u.scale * CUT_MAKEWEIGHT;
                offset = multiply_add(scale, splat(-BYTE_ORIGIN - (float)zero_of(format)),
                                      layout.has_minimum ? u.minimum * CUT_MAKEWEIGHT : splat(0));
            }
            Floats values[4];
            UNROLLED for (int i = 0; i < 4; i++) values[i] = multiply_add(byte_above_origin(u.codes, i), scale, offset);
            out->pairs[p][2 * j] = cut_to_pairs(values[0], values[1]);
            out->pairs[p][2 * j + 1] = cut_to_pairs(values[2], values[3]);
        }
    }
}

typedef void Widen(const uint8_t *strip, unsigned slice, Widened *out);
#define DEFINE(F, LIKE) \
    static void widen_##F(const uint8_t *strip, unsigned slice, Widened *out) { widen_slice(F, strip, slice, out); }
#define ENTRY(F, LIKE) [F] = widen_##F,
EACH_QUANTIZED_FORMAT(DEFINE)
static Widen *const WIDEN[FORMAT_LIMIT] = {EACH_QUANTIZED_FORMAT(ENTRY)};
#undef DEFINE
#undef ENTRY

INLINE Lines take_lines(Lines *lines, int count) {
    Lines taken = {lines->first, lines->gap, count};
    lines->first += count * lines->gap;
    return taken;
}

// A widened run, and the tokens of one pass over it.
typedef struct {
    const Widened *weights;
    int slices;
    const uint8_t *x;
    size_t slice_stride;
    float *sums;
    bool accumulate;
    Lines ahead, later_x; // of the weights, and of the next band of inputs
} Pass;

// Tiles 0 to 3 hold sums, 4 and 5 two sets of tokens, and 6 and 7 the strip's panels.
INLINE void begin_sums(bool two_sets, const float *sums, size_t stride, bool accumulate) {
    const float *later = sums + TILE_TOKENS * stride;
    if (accumulate) {
        TILE_LOAD(0, sums, stride * sizeof(float));
        TILE_LOAD(1, sums + LANES, stride * sizeof(float));
        if (two_sets) TILE_LOAD(2, later, stride * sizeof(float));
        if (two_sets) TILE_LOAD(3, later + LANES, stride * sizeof(float));
    } else {
        TILE_ZERO(0);
        TILE_ZERO(1);
        TILE_ZERO(2);
        TILE_ZERO(3);
    }
}

INLINE void store_sums(bool two_sets, float *sums, size_t stride) {
    float *later = sums + TILE_TOKENS * stride;
    TILE_STORE(0, sums, stride * sizeof(float));
    TILE_STORE(1, sums + LANES, stride * sizeof(float));
    if (two_sets) TILE_STORE(2, later, stride * sizeof(float));
    if (two_sets) TILE_STORE(3, later + LANES, stride * sizeof(float));
}

INLINE void multiply_pass(bool two_sets, Pass p) {
    begin_sums(two_sets, p.sums, TASK_ROWS, p.accumulate);
    for (int slice = 0; slice < p.slices; slice++, p.x += p.slice_stride) {
        TILE_STREAM(4, p.x, BF16_SLICE_BYTES);
        TILE_LOAD(6, p.weights[slice].pairs[0], VECTOR_BYTES);
        TILE_MULTIPLY(0, 4, 6);
        TILE_LOAD(7, p.weights[slice].pairs[1], VECTOR_BYTES);
        TILE_MULTIPLY(1, 4, 7);
        if (two_sets) {
            TILE_STREAM(5, p.x + TILE_TOKENS * BF16_SLICE_BYTES, BF16_SLICE_BYTES);
            TILE_MULTIPLY(2, 5, 6);
            TILE_MULTIPLY(3, 5, 7);
        }
        fetch_lines(p.ahead, slice * CACHE_LINE);
        fetch_lines(p.later_x, slice * p.slice_stride);
    }
    store_sums(two_sets, p.sums, TASK_ROWS);
}

// Slices `first` to `stop` of the strip that starts at `row`. Meanwhile the widening and the passes
// share the fetching of as many bytes from `upcoming` on, in several streams as Xeons like it.
// The task's strips share the fetching of the inputs' next band, or at its end the first.
static void multiply_band(const Strips *s, int row, int first, int stop, uintptr_t upcoming) {
    const int next = stop * SLICE < s->columns ? stop : 0;
    const int x_lines = next == first ? 0 : ceil_div(PASS_TOKENS, ceil_div(s->rows, STRIP));
    const ptrdiff_t x_ahead = (next - first) * (ptrdiff_t)s->slice_stride + row / STRIP * x_lines * CACHE_LINE;
    const int lines = ceil_div(slice_bytes(s->format), CACHE_LINE), passes = ceil_div(s->tokens, PASS_TOKENS);
    const int pass_lines = lines / (passes + 1);
    const uint8_t *strip = s->weights + row * row_bytes(s->format, s->columns);
    float *sums = s->sums + sums_place(row, s->tokens);
    Widened run[RUN_SLICES];
    for (int slice = first; slice < stop; slice += RUN_SLICES) {
        const int count = min_int(RUN_SLICES, stop - slice);
        Lines ahead = {upcoming + (slice - first) * CACHE_LINE, (stop - first) * CACHE_LINE, 0};
        Lines while_widening = take_lines(&ahead, lines - passes * pass_lines);
        for (int at = 0; at < count; at++) {
            fetch_lines(while_widening, at * CACHE_LINE);
            WIDEN[s->format](strip, slice + at, run + at);
        }
        for (int token = 0; token < s->tokens; token += PASS_TOKENS) {
            const uint8_t *x = s->x + slice * s->slice_stride + token * BF16_SLICE_BYTES;
            Pass pass = {run, count, x, s->slice_stride, sums + token * TASK_ROWS, slice > 0,
                         take_lines(&ahead, pass_lines), {(uintptr_t)x + x_ahead, CACHE_LINE, x_lines}};
            if (token + TILE_TOKENS < s->tokens) multiply_pass(true, pass);
            else multiply_pass(false, pass);
        }
    }
}

static void multiply_tiles(const Strips *s) {
    const int slices = s->columns / SLICE;
    const int band = max_int(1, BAND_BYTES / (s->tokens * RUN_SLICES * BF16_SLICE_BYTES)) * RUN_SLICES;
    const size_t stride = row_bytes(s->format, s->columns), per_slice = slice_bytes(s->format);
    start_tiles();
    for (int first = 0; first < slices; first += band)
        for (int row = 0, stop = min_int(first + band, slices); row < s->rows; row += STRIP) {
            // The band's next strip, else the next band's first, else the start of the next task.
            size_t upcoming = (row + STRIP) * stride;
            if (row + STRIP < s->rows) upcoming += first * per_slice;
            else if (stop < slices) upcoming = stop * per_slice;
            multiply_band(s, row, first, stop, along(&s->course, (uintptr_t)s->weights + upcoming));
        }
    stop_tiles();
}

static void to_bf16(const float *x, int slices, uint8_t *out, size_t slice_stride) {
    for (; slices--; x += SLICE, out += slice_stride)
        UNROLLED for (int at = 0; at < SLICE; at += 2 * LANES)
            store_bf16(out + 2 * at, load(x + at), load(x + at + LANES));
}
