// The int8 matrix instruction, for large batches: Graviton 3, Cortex-A510, A710 and X2, and later.
// All other kernels are those of neon_dot.c, which includes this.
//
// A vector of codes is eight values from each of two rows, or of two tokens. A vector of results is
// the first token's two rows, and then the second token's.
#pragma once

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("dotprod,i8mm"))), apply_to = function)
#else
#pragma GCC target("+i8mm")
#endif

enum { TOKEN_PAIRS = 2, ROW_PAIRS = STRIP / 2 };

// Keeps GCC from loading all that a slice needs before it starts, which spills.
#define FENCE() __asm__ volatile("" : : : "memory")

INLINE Ints add_products(Ints sums, Words tokens, Words rows) {
    __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(tokens), "w"(rows));
    return sums;
}

// The low 64 bits of both, or their high 64 bits.
INLINE Words halves(Words a, Words b, int high) {
    return (Words)(high ? vzip2q_u64((uint64x2_t)a, (uint64x2_t)b) : vzip1q_u64((uint64x2_t)a, (uint64x2_t)b));
}

// Steps j and j + 1 of a panel become both steps of its first two rows, and of its last two.
static void pair_rows(Format format, Expanded *e, int count) {
    for (; count--; e++)
        UNROLLED for (int j = 0; j < 8; j += 2)
            UNROLLED for (int p = 0; p < PANELS; p++) {
                uint32x4_t early = (uint32x4_t)e->codes[j][p], late = (uint32x4_t)e->codes[j + 1][p];
                e->codes[j][p] = (Words)vzip1q_u32(early, late);
                e->codes[j + 1][p] = (Words)vzip2q_u32(early, late);
            }
}

// A field of a token and of the next one, where their results want them.
INLINE Words of_tokens(const void *field, size_t x_stride) {
    return (Words)vcombine_s32(vdup_n_s32(read_int(field)), vdup_n_s32(read_int((const uint8_t *)field + x_stride)));
}

// Likewise for a value of each row.
INLINE Floats of_rows(const Floats *panels, int pair) {
    uint64_t both;
    memcpy(&both, (const float *)panels + 2 * pair, sizeof both);
    return (Floats)vdupq_n_u64(both);
}

INLINE void add_group(Format like, const Expanded *e, int group, const uint8_t *x, size_t x_stride,
                      Floats sums[][ROW_PAIRS]) {
    const int sixteens = LAYOUTS[like].group / 16;
#define INPUT(token) ((const Slice *)(x + (token) * x_stride))
    Ints dots[TOKEN_PAIRS][ROW_PAIRS];
    UNROLLED for (int t = 0; t < TOKEN_PAIRS; t++) {
        Ints start = zero_of(like) ? (Ints)of_tokens(&INPUT(2 * t)->groups[group], x_stride) : splat_int(dot_origin());
        UNROLLED for (int r = 0; r < ROW_PAIRS; r++) dots[t][r] = start;
    }
    UNROLLED for (int at = group * sixteens; at < (group + 1) * sixteens; at++) {
        UNROLLED for (int high = 0; high < 2; high++)
            UNROLLED for (int t = 0; t < TOKEN_PAIRS; t++) {
                Words tokens = halves(load_words(INPUT(2 * t)->codes + 16 * at), load_words(INPUT(2 * t + 1)->codes + 16 * at), high);
                UNROLLED for (int r = 0; r < ROW_PAIRS; r++)
                    dots[t][r] = add_products(dots[t][r], tokens, e->codes[4 * at + 2 * high + r % 2][r / 2]);
            }
        FENCE();
    }
    UNROLLED for (int t = 0; t < TOKEN_PAIRS; t++) {
        Floats x_scale = (Floats)of_tokens(&INPUT(2 * t)->scale, x_stride);
        UNROLLED for (int r = 0; r < ROW_PAIRS; r++)
            sums[t][r] = multiply_add(scaled_dot(dots[t][r], of_rows(e->groups[group].scale, r)), x_scale, sums[t][r]);
    }
    FENCE();
    UNROLLED for (int t = 0; t < TOKEN_PAIRS * LAYOUTS[like].has_minimum; t++) {
        Floats x_sum = (Floats)of_tokens(&INPUT(2 * t)->groups[group], x_stride);
        UNROLLED for (int r = 0; r < ROW_PAIRS; r++)
            sums[t][r] = multiply_add(of_rows(e->groups[group].minimum, r), x_sum, sums[t][r]);
    }
#undef INPUT
}

INLINE void i8mm_tile_like(Format like, int tokens, const Tile *tile) {
    const Expanded *e = (const Expanded *)tile->weights, *end = e + tile->slices;
    const size_t x_stride = tile->x_stride;
    Prefetch ahead = tile->prefetch;
    Floats sums[TOKEN_PAIRS][ROW_PAIRS];
#define SUMS(token, panel) (tile->sums + (token) * TASK_ROWS + (panel) * LANES)
    UNROLLED for (int t = 0; t < TOKEN_PAIRS; t++)
        UNROLLED for (int r = 0; r < ROW_PAIRS; r++)
            sums[t][r] = !tile->accumulate ? splat(0)
                : (Floats)halves(load_words(SUMS(2 * t, r / 2)), load_words(SUMS(2 * t + 1, r / 2)), r % 2);
    for (const uint8_t *x = tile->x; e < end; e++, x += sizeof(Slice), ahead.next += ahead.pace) {
        prefetch_run(ahead.next, false); // a pass's share of a slice is never more than two lines
        prefetch_run(ahead.next + ahead.pace / 2, false);
        UNROLLED for (int group = 0; group < SLICE / LAYOUTS[like].group; group++) add_group(like, e, group, x, x_stride, sums);
    }
    UNROLLED for (int token = 0; token < tokens; token++)
        UNROLLED for (int p = 0; p < PANELS; p++)
            store(SUMS(token, p), (Floats)halves((Words)sums[token / 2][2 * p], (Words)sums[token / 2][2 * p + 1], token % 2));
#undef SUMS
}

static void i8mm_tile(const Tile *tile) { WITH_LIKE_FORMAT(i8mm_tile_like, 2 * TOKEN_PAIRS, tile); }

static void multiply_slices_by_i8mm(const Strips *s) {
    multiply_slices_by(&(Batching){2 * TOKEN_PAIRS, 2 * TOKEN_PAIRS, i8mm_tile, i8mm_tile, pair_rows}, s);
}

const Kernels neon_i8mm_kernels = {.name = "neon-i8mm", .multiply_slices = multiply_slices_by_i8mm, COMMON_KERNELS};

#ifdef __clang__
#pragma clang attribute pop
#endif
