// Products in f32: float matrices, quantised matrices with f32 activations, and both halves of
// attention.
#pragma once

enum { FLOAT_TOKENS = 6, FLOAT_VECTORS = 4, FLOAT_DEPTH = 256, FLOAT_AHEAD = 2048 };

INLINE void float_tile(Format format, int vectors, int tokens, const FloatProduct *f, int lane, int token) {
    const int size = LAYOUTS[format].bytes;
    const uint8_t *w = f->w + lane * size;
    const float *x = f->x + token * f->x_stride;
    float *out = f->out + token * f->out_stride + lane;
    Floats sums[FLOAT_TOKENS][FLOAT_VECTORS];
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[t][v] = f->accumulate ? load(out + t * f->out_stride + v * LANES) : splat(0);
    for (int k = 0; k < f->depth; k++, w += f->w_stride * size) {
        Floats weights[FLOAT_VECTORS];
        prefetch(w, f->ahead, vectors * LANES * size);
        UNROLLED for (int v = 0; v < vectors; v++) weights[v] = load_as(format, w + v * LANES * size);
        UNROLLED for (int t = 0; t < tokens; t++) {
            Floats value = splat(x[t * f->x_stride + k]);
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[t][v] = multiply_add(weights[v], value, sums[t][v]);
        }
    }
    size_t out_stride = f->out_stride;
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < vectors; v++) store(out + t * out_stride + v * LANES, sums[t][v]);
}

INLINE void float_tiles(Format format, int tokens, const FloatProduct *f, int token) {
    const bool wide = FLOAT_VECTORS * (tokens + 1) < REGISTERS;
    int lane = 0;
    for (; wide && lane + 3 * LANES < f->lanes; lane += 4 * LANES) float_tile(format, 4, tokens, f, lane, token);
    for (; lane + LANES < f->lanes; lane += 2 * LANES) float_tile(format, 2, tokens, f, lane, token);
    if (lane < f->lanes) float_tile(format, 1, tokens, f, lane, token);
}

#define TILES_OF(F, N) \
    static void floats_##F##_##N(const FloatProduct *f, int token) { float_tiles(F, N, f, token); }
#define DEFINE(F) TILES_OF(F, 1) TILES_OF(F, 2) TILES_OF(F, 3) TILES_OF(F, 4) TILES_OF(F, 5) TILES_OF(F, 6)
#define ENTRY(F) \
    [F] = {floats_##F##_1, floats_##F##_2, floats_##F##_3, floats_##F##_4, floats_##F##_5, floats_##F##_6}
DEFINE(F32) DEFINE(F16) DEFINE(BF16)
static void (*const FLOAT_TILES[][FLOAT_TOKENS])(const FloatProduct *, int) = {
    ENTRY(F32), ENTRY(F16), ENTRY(BF16)};
#undef TILES_OF
#undef DEFINE
#undef ENTRY

static void float_product(const FloatProduct *f) {
    for (int token = 0, count; token < f->tokens; token += count) {
        int left = f->tokens - token; // the last two tiles share what is left evenly
        count = left >= 2 * FLOAT_TOKENS ? FLOAT_TOKENS : left > FLOAT_TOKENS ? (left + 1) / 2 : left;
        FLOAT_TILES[f->format][count - 1](f, token);
    }
}

static void multiply_floats(const Strips *s) {
    const Layout layout = LAYOUTS[s->format];
    const bool quantized = is_quantized(s->format);
    const int height = strip_rows(LANES, s->format);
    _Alignas(CACHE_LINE) float copy[FLOAT_DEPTH * STRIP];
    const uint8_t *w = s->weights;
    for (int row = 0; row < s->rows; row += height)
        for (int column = 0; column < s->columns; column += FLOAT_DEPTH) {
            int depth = min_int(FLOAT_DEPTH, s->columns - column);
            size_t bytes = row_bytes(s->format, depth) * height;
            for (int block = 0; quantized && block < depth / layout.values; block++) {
                const uint8_t *packed = w + block * layout.bytes * STRIP;
                prefetch(packed, FLOAT_AHEAD, layout.bytes * STRIP);
                block_to_floats(s->format, packed, copy + block * layout.values * STRIP);
            }
            float_product(&(FloatProduct){
                .format = quantized ? F32 : s->format,
                .w = quantized ? (const uint8_t *)copy : w,
                .w_stride = height,
                .lanes = height,
                .depth = depth,
                .tokens = s->tokens,
                .x = (const float *)s->x + column,
                .x_stride = s->x_stride / sizeof(float),
                .out = s->sums + row,
                .out_stride = TASK_ROWS,
                .accumulate = column > 0,
                .ahead = quantized || !s->course.horizon ? 0 : FLOAT_AHEAD,
            });
            w += bytes;
        }
}

enum { EXACT_HEIGHT = FLOAT_VECTORS * LANES, EXACT_TOKENS = REGISTERS / (2 * FLOAT_VECTORS) };

INLINE void exact_tile(Format format, int tokens, const Strips *s, int row, int token, int first) {
    const int size = LAYOUTS[format].bytes, stop = min_int(first + THIN_STRETCH, s->columns);
    const uint8_t *w = s->weights + ((size_t)row * s->columns + first * EXACT_HEIGHT) * size;
    const uint8_t *x = s->x + token * s->x_stride;
    Floats sums[EXACT_TOKENS][FLOAT_VECTORS] = {{{0}}};
    for (int column = first; column < stop; column++, w += EXACT_HEIGHT * size) {
        prefetch(w, FLOAT_AHEAD, EXACT_HEIGHT * size);
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int v = 0; v < FLOAT_VECTORS; v++)
                sums[t][v] += load_as(format, w + v * LANES * size) * ((const float *)(x + t * s->x_stride))[column];
    }
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < FLOAT_VECTORS; v++) {
            float *total = s->sums + (token + t) * TASK_ROWS + row + v * LANES;
            store(total, (first ? load(total) : splat(0)) + sums[t][v]);
        }
}

INLINE void exact_tiles(Format format, const Strips *s) {
    for (int row = 0; row < s->rows; row += EXACT_HEIGHT)
        for (int first = 0; first < s->columns; first += THIN_STRETCH) {
            int token = 0;
            for (; token + EXACT_TOKENS <= s->tokens; token += EXACT_TOKENS)
                exact_tile(format, EXACT_TOKENS, s, row, token, first);
            for (; token < s->tokens; token++) exact_tile(format, 1, s, row, token, first);
        }
}

// To the same bit in every instruction set: a lane adds a stretch's products one by one, and then the
// stretches' sums, as thin_product.c does.
static void multiply_exactly(const Strips *s) { s->format == BF16 ? exact_tiles(BF16, s) : exact_tiles(F32, s); }
