// Takes the place of isa/portable.c and isa/detect.c, and adds the set `plain-tiles`: the products of
// isa/amx.h, with each of its primitives in plain C. This file says what those do.
#include "isa/portable.c"

#define dl_kernels real_kernels
#define gains_by_fanning really_gains_by_fanning
const Kernels *real_kernels(int index);
#include "isa/detect.c"
#undef dl_kernels
#undef gains_by_fanning

bool gains_by_fanning(void) { return true; } // as those Xeons do, whose products then go in other laps

// Sixteen rows: of a slice of bf16 in the tiles that hold tokens, and of a vector in the others.
static _Thread_local struct {
    uint16_t rows[16][SLICE];
} tiles[8];
static _Thread_local bool started;

static void start_tiles(void) { started = true; }
static void stop_tiles(void) { started = false; }

static size_t tile_row_bytes(int tile) {
    if (!started) __builtin_trap();
    return tile == 4 || tile == 5 ? sizeof tiles->rows[0] : VECTOR_BYTES;
}

static void TILE_ZERO(int tile) { memset(&tiles[tile], 0, sizeof *tiles); }

static void TILE_LOAD(int tile, const void *from, size_t stride) {
    for (int row = 0; row < 16; row++)
        memcpy(tiles[tile].rows[row], (const uint8_t *)from + row * stride, tile_row_bytes(tile));
}

#define TILE_STREAM TILE_LOAD // with a hint that L1 need not keep the lines

static void TILE_STORE(int tile, void *to, size_t stride) {
    for (int row = 0; row < 16; row++) memcpy((uint8_t *)to + row * stride, tiles[tile].rows[row], tile_row_bytes(tile));
}

// Row k of `w` has values 2k and 2k + 1 in each lane. It touches only the tiles, so needs no sanitizer.
__attribute__((no_sanitize("address", "undefined"))) static void TILE_MULTIPLY(int sums, int x, int w) {
    for (int token = 0; token < 16; token++) {
        Floats sum = (Floats)load_words(tiles[sums].rows[token]);
        for (int k = 0; k < 16; k++) {
            Words xs = (Words)splat_int(read_int(&tiles[x].rows[token][2 * k])), ws = load_words(tiles[w].rows[k]);
            sum += (Floats)(xs << 16) * (Floats)(ws << 16) + (Floats)(xs & 0xffff0000) * (Floats)(ws & 0xffff0000);
        }
        memcpy(tiles[sums].rows[token], &sum, sizeof sum);
    }
}

#define BYTE_ORIGIN 0x1p15f

INLINE Floats byte_above_origin(Words bytes, int index) { return BYTE_ORIGIN + to_floats(signed_byte(bytes, index)); }

// In each lane, the high halves of both floats.
INLINE Words cut_to_pairs(Floats first, Floats second) { return join_shorts((Words)first >> 16, (Words)second); }

// Rounds two vectors to the nearest bf16, ties to even.
INLINE void store_bf16(void *to, Floats first, Floats second) {
    for (int at = 0; at < 2 * LANES; at++) {
        uint32_t bits = ((Words)(at < LANES ? first : second))[at % LANES];
        ((uint16_t *)to)[at] = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
}

// The real one rounds once.
#define multiply_add(a, b, c) \
    ({ \
        Floats fused; \
        for (int lane = 0; lane < LANES; lane++) fused[lane] = (float)((double)(a)[lane] * (b)[lane] + (c)[lane]); \
        fused; \
    })

#include "kernels/tile_floats.h"

static const Kernels plain_tiles = {.name = "plain-tiles", .multiply_slices = multiply_slices, TILE_KERNELS, COMMON_KERNELS};

EXPORT const Kernels *dl_kernels(int index) { return index ? real_kernels(index - 1) : &plain_tiles; }
