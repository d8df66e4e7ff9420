// Quantised weights times int8 activations. One tile routine serves every format and batch size: a
// few tokens unpack the weights as they stream in, and many share a copy that was unpacked into L1.
// Both add in the same order, so a token's result does not depend on its batch.
#pragma once

enum {
    STREAM_TOKENS = 4,  // the most tokens in a tile that unpacks
    EXPAND_FROM = 17,   // from this many tokens on, the copy pays;
    EXPAND_K_FROM = 12, // sooner for blocks of several slices, whose scales are packed too
    EXPAND_SLICES = 16, // its length: whole blocks of any format
};

typedef struct {
    Format format;
    const uint8_t *weights; // a strip's blocks, or Expanded slices
    const uint8_t *x;
    size_t x_stride;
    float *sums;
    int slices;
    bool accumulate;
    Prefetch prefetch;
} Tile;

// With fused multiply-adds, a dot product that starts from ROUNDER_BITS is already a float.
INLINE int32_t dot_origin(void) { return FUSED ? ROUNDER_BITS : 0; }

INLINE Floats scaled_dot(Ints dot, Floats scale) {
    return FUSED ? multiply_add((Floats)dot, scale, scale * -ROUNDER) : to_floats(dot) * scale;
}

// How many steps of two products each fit in 16 bits, for instruction sets that add there first.
INLINE int dot_run(Format format) {
    int bits = LAYOUTS[format].bits;
    return min_int(bits == 8 ? 1 : 128 >> bits, LAYOUTS[format].group / 4);
}

INLINE Unpacked fetch(Format format, bool expanded, const uint8_t *block, int panel, int slice, int j) {
    if (!expanded) return unpack(format, block, panel, slice, j);
    const Expanded *e = (const Expanded *)block;
    int group = 4 * j / LAYOUTS[format].group;
    return (Unpacked){e->codes[j][panel], e->groups[group].scale[panel], e->groups[group].minimum[panel]};
}

INLINE int slice_bytes(Format format) { return LAYOUTS[format].bytes * STRIP * SLICE / LAYOUTS[format].values; }

// Step j's part of a slice's prefetches. In one burst, or into L1, they halve Zen's rate on K-quants.
INLINE void prefetch_for_step(Format format, int j, Prefetch *ahead) {
    const int lines = ceil_div(slice_bytes(format), CACHE_LINE);
    UNROLLED for (int line = j * lines / 8; line < (j + 1) * lines / 8; line++) {
        prefetch_run(ahead->next, false);
        ahead->next += ahead->spread;
        __asm__("" : "+r"(ahead->next)); // or GCC keeps each line's address apart, and runs out of registers
    }
}

// Likewise in one of the passes over an unpacked copy, which share that work.
INLINE void prefetch_for_pass(int j, Prefetch ahead) {
    if (j % 2) prefetch_run(ahead.next + j / 2 * (ahead.pace / 4), false);
}

INLINE void multiply_slice(Format format, bool expanded, int tokens, const uint8_t *block, int slice,
                           const uint8_t *x, size_t x_stride, Prefetch ahead, Floats sums[][PANELS]) {
    const int steps = LAYOUTS[format].group / 4, run = dot_run(format);
    const bool is_signed = LAYOUTS[format].bits == 8, on_grid = !expanded && LAYOUTS[format].grid_rows;
    Expanded looked_up;
    if (on_grid) {
        // Only a lone token gains enough from a copy of this code to make up for compiling it.
        if (tokens == 1) expand_from_grid(format, block, slice, &looked_up);
        else EXPAND[format](block, slice, 1, &looked_up);
        block = (const uint8_t *)&looked_up;
    }
    UNROLLED for (int group = 0; group < 8 / steps; group++) {
        Dot dots[MAX_TILE_TOKENS][PANELS];
#define INPUT(token) ((const Slice *)(x + (token) * x_stride))
#define START(token) (zero_of(format) ? INPUT(token)->groups[group].start : dot_origin())
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int p = 0; p < PANELS; p++) dots[t][p] = dot_begin(START(t));
        UNROLLED for (int step = 0; step < steps; step++) {
            int j = group * steps + step;
            expanded ? prefetch_for_pass(j, ahead) : prefetch_for_step(format, j, &ahead);
            Words codes[PANELS];
            UNROLLED for (int p = 0; p < PANELS; p++)
                codes[p] = fetch(format, expanded || on_grid, block, p, slice, j).codes;
            UNROLLED for (int t = 0; t < tokens; t++)
                UNROLLED for (int p = 0; p < PANELS; p++)
                    dots[t][p] = dot_step(dots[t][p], codes[p], INPUT(t)->codes, j, run, is_signed);
        }
        UNROLLED for (int p = 0; p < PANELS; p++) {
            Unpacked u = fetch(format, expanded || on_grid, block, p, slice, group * steps);
            UNROLLED for (int t = 0; t < tokens; t++) {
                Floats dot = scaled_dot(dot_end(dots[t][p], START(t)), u.scale);
                sums[t][p] = multiply_add(dot, splat(INPUT(t)->scale), sums[t][p]);
                if (LAYOUTS[format].has_minimum)
                    sums[t][p] = multiply_add(u.minimum, splat(INPUT(t)->groups[group].sum), sums[t][p]);
            }
        }
#undef INPUT
#undef START
    }
}

INLINE void multiply_tile(Format format, bool expanded, int tokens, const Tile *tile) {
    const int block_slices = expanded ? 1 : LAYOUTS[format].values / SLICE;
    const int block_bytes = expanded ? (int)sizeof(Expanded) : LAYOUTS[format].bytes * STRIP;
    Prefetch ahead = tile->prefetch;
    const uint8_t *block = tile->weights, *x = tile->x;
    Floats sums[MAX_TILE_TOKENS][PANELS];
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int p = 0; p < PANELS; p++)
            sums[t][p] = tile->accumulate ? load(tile->sums + t * TASK_ROWS + p * LANES) : splat(0);
    for (int done = 0; done < tile->slices; done += block_slices, block += block_bytes) {
#define NEXT_SLICE \
    { \
        multiply_slice(format, expanded, tokens, block, slice, x, tile->x_stride, ahead, sums); \
        ahead.next += ahead.pace; \
        x += sizeof(Slice); \
    }
        // Unrolling makes the unpacking's shifts constant, which only a lone token has to care about.
        if (tokens == 1 && !LAYOUTS[format].grid_rows) {
            UNROLLED for (int slice = 0; slice < block_slices; slice++) NEXT_SLICE
        } else {
            _Pragma("GCC unroll 1") for (int slice = 0; slice < block_slices; slice++) NEXT_SLICE
        }
#undef NEXT_SLICE
    }
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int p = 0; p < PANELS; p++)
            store(tile->sums + t * TASK_ROWS + p * LANES, sums[t][p]);
}

// With tiles of four beside those of six, no even batch leaves tokens over that would unpack again.
INLINE int short_tile_tokens(Format format) { return min_int(tile_tokens(LAYOUTS[format].bits), 4); }

typedef struct {
    void (*streaming[STREAM_TOKENS])(const Tile *);
    void (*expanded)(const Tile *), (*expanded_short)(const Tile *);
} Tiles;

#define STREAMING(F, N) \
    static void stream_##F##_##N(const Tile *tile) { multiply_tile(F, false, N, tile); }
#define DEFINE(F, LIKE) STREAMING(F, 1) STREAMING(F, 2) STREAMING(F, 3) STREAMING(F, 4)
#define EXPANDED(F) \
    static void expanded_##F(const Tile *tile) { multiply_tile(F, true, tile_tokens(LAYOUTS[F].bits), tile); } \
    static void short_##F(const Tile *tile) { multiply_tile(F, true, short_tile_tokens(F), tile); }
#define ENTRY(F, LIKE) \
    [F] = {{stream_##F##_1, stream_##F##_2, stream_##F##_3, stream_##F##_4}, expanded_##LIKE, short_##LIKE},
EACH_QUANTIZED_FORMAT(DEFINE)
EACH_UNLIKE_FORMAT(EXPANDED)
static const Tiles TILES[FORMAT_LIMIT] = {EACH_QUANTIZED_FORMAT(ENTRY)};
#undef STREAMING
#undef DEFINE
#undef EXPANDED
#undef ENTRY

// How a large batch goes through the unpacked copy.
typedef struct {
    int tokens, short_tokens;
    void (*tile)(const Tile *), (*short_tile)(const Tile *);
    void (*prepare)(Format, Expanded *, int count); // may be NULL
} Batching;

// Dot products that add in 32 bits do not care for the width of a code, so five kinds of tile will do.
#define WITH_LIKE_FORMAT(routine, size, tile) \
    do { \
        const Layout *layout = &LAYOUTS[(tile)->format]; \
        if (layout->bits == 8) routine(Q8_0, size, tile); \
        else if (layout->has_minimum) layout->group == SLICE ? routine(Q4_1, size, tile) : routine(Q2_K, size, tile); \
        else layout->group == SLICE ? routine(Q4_0, size, tile) : routine(Q6_K, size, tile); \
    } while (0)

static void multiply_expanded(const Batching *b, const Strips *s, const uint8_t *strip, int tokens, float *sums) {
    const int slices = s->columns / SLICE, step = b->tokens;
    Expanded copy[EXPAND_SLICES];
    for (int first = 0; first < slices; first += EXPAND_SLICES) {
        int count = min_int(EXPAND_SLICES, slices - first);
        EXPAND[s->format](strip, 0, count, copy);
        if (b->prepare) b->prepare(s->format, copy, count);
        strip += row_bytes(s->format, count * SLICE) * STRIP;
        Tile tile = {.format = s->format, .weights = (const uint8_t *)copy, .x_stride = s->x_stride,
                     .slices = count, .accumulate = first > 0, .prefetch.next = along(&s->course, (uintptr_t)strip),
                     .prefetch.pace = ceil_div(slice_bytes(s->format), tokens / step)};
        for (int token = 0; token < tokens;) {
            bool is_short = (tokens - token) % step;
            tile.x = s->x + token * s->x_stride + first * sizeof(Slice);
            tile.sums = sums + token * TASK_ROWS;
            (is_short ? b->short_tile : b->tile)(&tile);
            token += is_short ? b->short_tokens : step;
            tile.prefetch.next += count * tile.prefetch.pace;
        }
    }
}

// The passes share the fetching, so that memory is busy during all of them.
INLINE void multiply_lap(const Strips *s, Tile tile, int token, int passes) {
    for (int count; passes; passes--, token += count) {
        count = ceil_div(s->tokens - token, passes);
        TILES[s->format].streaming[count - 1](&tile);
        tile.x += count * s->x_stride, tile.sums += count * TASK_ROWS;
        tile.prefetch.next += tile.slices * tile.prefetch.pace;
    }
}

// The tokens from `token` on, for the strip that starts at `row`.
static void multiply_streaming(const Strips *s, const uint8_t *strip, int row, int token) {
    const int slices = s->columns / SLICE, bytes = slice_bytes(s->format), block = LAYOUTS[s->format].values / SLICE;
    const int first = (s->course.rows_before + row) / STRIP * slices, in_leg = ceil_div(s->course.rows, STRIP) * slices;
    const int passes = ceil_div(s->tokens - token, STREAM_TOKENS);
    for (int slice = 0; slice < slices;) {
        const uint8_t *weights = strip + (size_t)slice * bytes;
        Lap lap = {(uintptr_t)weights, first + slice, slices - slice, in_leg, bytes, block,
                   .is_first = s->course.starts && !(row || slice || token)};
        const Prefetch ahead = aim(&s->course, &lap, passes, slices);
        multiply_lap(s, (Tile){.weights = weights, .x = s->x + token * s->x_stride + slice * sizeof(Slice),
                               .x_stride = s->x_stride, .sums = s->sums + token * TASK_ROWS + row, .slices = lap.count,
                               .accumulate = slice > 0, .prefetch = ahead}, token, passes);
        slice += lap.count;
    }
}

static void multiply_slices_by(const Batching *batching, const Strips *s) {
    int granule = batching->tokens == 6 ? 2 : batching->tokens;
    int least = LAYOUTS[s->format].values > SLICE ? EXPAND_K_FROM : EXPAND_FROM;
    int tiled = s->tokens < least ? 0 : s->tokens / granule * granule;
    if (tiled && s->course.starts && s->course.fanned) start_fanned_run((uintptr_t)s->weights, s->course.horizon);
    for (int row = 0; row < s->rows; row += STRIP) {
        const uint8_t *strip = s->weights + row * row_bytes(s->format, s->columns);
        if (tiled) multiply_expanded(batching, s, strip, tiled, s->sums + row);
        if (tiled < s->tokens) multiply_streaming(s, strip, row, tiled);
    }
}

static void multiply_slices(const Strips *s) {
    const Tiles *tiles = &TILES[s->format];
    multiply_slices_by(&(Batching){tile_tokens(LAYOUTS[s->format].bits), short_tile_tokens(s->format),
                                   tiles->expanded, tiles->expanded_short, NULL}, s);
}

INLINE void quantize_slice(Format format, const float *x, Slice *out) {
    enum { VECTORS = SLICE / LANES };
    // Magnitudes are compared as integers, where a NaN is the largest and so reaches the scale.
    Ints largest = {0};
    UNROLLED for (int v = 0; v < VECTORS; v++)
        largest = larger_ints(largest, (Ints)load(x + v * LANES) & INT32_MAX);
    int32_t bits = largest_int(largest);
    float magnitude;
    memcpy(&magnitude, &bits, sizeof bits);
    float inverse = magnitude > 1e-30f ? 127 / magnitude : 0;
    out->scale = magnitude * (1.0f / 127);

    Ints totals[2] = {{0}, {0}};
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        Words rounded = (Words)(load(x + v * LANES) * inverse + ROUNDER);
        Ints codes = signed_byte(rounded, 0);
        store_bytes(out->codes + v * LANES, codes);
        totals[v * LANES / 16] += codes;
    }
    const Layout *layout = &LAYOUTS[format];
    if (layout->group == SLICE) totals[0] += totals[1];
    for (int group = 0; group < (layout->group == SLICE ? 1 : 2); group++) {
        int32_t total = sum_ints(totals[group]);
        if (layout->has_minimum) out->groups[group].sum = (float)total * out->scale;
        else out->groups[group].start = dot_origin() - zero_of(format) * total;
    }
}

static void quantize(Format format, const float *x, int slices, Slice *out) {
    for (int slice = 0; slice < slices; slice++) quantize_slice(format, x + slice * SLICE, out + slice);
}
