// AVX2 with 256-bit VNNI for large batches: Intel's cores from Alder Lake on, the N100 among them.
// Small batches wait for memory, so they and all other kernels are those of avx2.c, which includes this.
#pragma once

enum { VNNI_TOKENS = 6, VNNI_SHORT_TOKENS = 4 };

INLINE Ints add_dots(Ints sums, Words unsigned_bytes, Words signed_bytes) {
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
    return sums;
}

// Signed codes meet activations that are raised by 128. What cancels that takes the minimum's place.
static void add_starts(Format format, Expanded *e, int count) {
    for (; LAYOUTS[format].bits == 8 && count--; e++)
        UNROLLED for (int p = 0; p < PANELS; p++) {
            Ints raised = {0};
            UNROLLED for (int j = 0; j < 8; j++) raised = add_dots(raised, (Words){0} + 0x80808080, e->codes[j][p]);
            e->groups[0].minimum[p] = (Floats)(dot_origin() - raised);
        }
}

// The dot products fill the registers, so the sums stay in memory.
INLINE void vnni_tile_like(Format like, int tokens, const Tile *tile) {
    const int steps = LAYOUTS[like].group / 4;
    const bool is_signed = LAYOUTS[like].bits == 8;
    const Expanded *e = (const Expanded *)tile->weights, *end = e + tile->slices;
    const size_t x_stride = tile->x_stride;
    float *sums = tile->sums;
    Prefetch ahead = tile->prefetch;
    for (int t = 0; t < tokens && !tile->accumulate; t++) memset(sums + t * TASK_ROWS, 0, STRIP * sizeof(float));
    for (const uint8_t *x = tile->x; e < end; e++, x += sizeof(Slice), ahead.next += ahead.pace)
        UNROLLED for (int group = 0; group < 8 / steps; group++) {
#define INPUT(token) ((const Slice *)(x + (token) * x_stride))
            Ints dots[VNNI_TOKENS][PANELS];
            UNROLLED for (int t = 0; t < tokens; t++)
                UNROLLED for (int p = 0; p < PANELS; p++)
                    dots[t][p] = is_signed ? (Ints)e->groups[0].minimum[p]
                                           : splat_int(zero_of(like) ? INPUT(t)->groups[group].start : dot_origin());
            UNROLLED for (int j = group * steps; j < (group + 1) * steps; j++) {
                prefetch_for_pass(j, ahead);
                UNROLLED for (int t = 0; t < tokens; t++) {
                    Words four = (Words)splat_int(read_int(INPUT(t)->codes + 4 * j));
                    UNROLLED for (int p = 0; p < PANELS; p++)
                        dots[t][p] = is_signed ? add_dots(dots[t][p], four ^ 0x80808080, e->codes[j][p])
                                               : add_dots(dots[t][p], e->codes[j][p], four);
                }
            }
            UNROLLED for (int p = 0; p < PANELS; p++) {
                Floats scale = e->groups[group].scale[p];
                UNROLLED for (int t = 0; t < tokens; t++) {
                    float *own = sums + t * TASK_ROWS + p * LANES;
                    Floats sum = multiply_add(scaled_dot(dots[t][p], scale), splat(INPUT(t)->scale), load(own));
                    if (LAYOUTS[like].has_minimum)
                        sum = multiply_add(e->groups[group].minimum[p], splat(INPUT(t)->groups[group].sum), sum);
                    store(own, sum);
                }
            }
#undef INPUT
            __asm__ volatile("" : : : "memory"); // or GCC keeps a second copy of the sums on the stack
        }
}

static void vnni_tile(const Tile *tile) { WITH_LIKE_FORMAT(vnni_tile_like, VNNI_TOKENS, tile); }
static void vnni_short_tile(const Tile *tile) { WITH_LIKE_FORMAT(vnni_tile_like, VNNI_SHORT_TOKENS, tile); }

static void multiply_slices_by_vnni(const Strips *s) {
    multiply_slices_by(&(Batching){VNNI_TOKENS, VNNI_SHORT_TOKENS, vnni_tile, vnni_short_tile, add_starts}, s);
}

const Kernels avx_vnni_kernels = {.name = "avx-vnni", .multiply_slices = multiply_slices_by_vnni, COMMON_KERNELS};
