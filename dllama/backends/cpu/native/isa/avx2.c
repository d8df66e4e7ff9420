// AVX2 with FMA and F16C: Haswell, Zen and later.
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define NAME "avx2"
#define KERNELS avx2_kernels
#define LANES 8
#include "../kernels/vector.h"

enum { REGISTERS = 16, FUSED = true, UNSIGNED_CODES = false, MAX_TILE_TOKENS = 4 };

INLINE int tile_tokens(int bits) { return bits <= 4 || bits == 8 ? 4 : 3; }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }

#define ADD(a, b) ((a) + (b))
#define ACROSS_LANES(name, Scalar, Vector, combine) \
    INLINE Scalar name(Vector v) { \
        v = combine(v, (Vector)_mm256_permute2f128_ps((__m256)v, (__m256)v, 1)); \
        v = combine(v, (Vector)_mm256_permute_ps((__m256)v, 0x4e)); \
        return combine(v, (Vector)_mm256_permute_ps((__m256)v, 0xb1))[0]; \
    }
ACROSS_LANES(sum_floats, float, Floats, ADD)
ACROSS_LANES(sum_ints, int32_t, Ints, ADD)
ACROSS_LANES(largest_int, int32_t, Ints, larger_ints)
ACROSS_LANES(largest_float, float, Floats, larger)

INLINE Ints load_bytes(const void *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE Words load_shorts(const void *from) { return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE void store_bytes(void *to, Ints v) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    int64_t bytes = _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
    memcpy(to, &bytes, sizeof bytes);
}

INLINE void store_halves(void *to, Floats values) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Words look_up(Words table, Words indices) {
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

// A blend can run on more ports than an insertion. Its mask must be a literal.
INLINE Words with_lane(Words to, Words from, int lane) {
#define BLEND(n) if (lane == n) return (Words)_mm256_blend_epi32((__m256i)to, (__m256i)from, 1 << n);
    BLEND(1) BLEND(2) BLEND(3) BLEND(4) BLEND(5) BLEND(6) BLEND(7)
#undef BLEND
    return to;
}

// Entries are loaded one by one anyway, so the grids have a word for each, which needs no unpacking.
#define WIDE_GRIDS

// The entries for the low and the high 16 bits of each lane. On Zen this is faster than gathers.
INLINE void look_up_words(const uint32_t *table, Words indices, Words found[2]) {
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
        uint64_t four = ((__m256i)indices)[i];
        __asm__("" : "+r"(four)); // or each index would take its own move out of the vector
        UNROLLED for (int k = 0; k < 4; k++) {
            Words entry = (Words)splat_int(table[(uint16_t)(four >> 16 * k)]);
            int lane = 2 * i + k / 2;
            found[k % 2] = lane ? with_lane(found[k % 2], entry, lane) : entry;
        }
    }
}

// The entry for the first byte of each lane. Indices that are still in memory take fewer steps to reach.
INLINE Words look_up_stored(const uint32_t *table, const uint8_t *indices) {
    Words found = (Words)splat_int(table[indices[0]]);
    UNROLLED for (int lane = 1; lane < LANES; lane++)
        found = with_lane(found, (Words)splat_int(table[indices[4 * lane]]), lane);
    return found;
}

INLINE Words high_products(Words shorts, uint16_t factor) {
    return (Words)_mm256_mulhi_epu16((__m256i)shorts, _mm256_set1_epi16(factor));
}

typedef struct {
    Ints sum;
    __m256i run;
} Dot;

INLINE Dot dot_begin(int32_t start) { return (Dot){.sum = {0}}; }
INLINE Ints dot_end(Dot dot, int32_t start) { return dot.sum + start; }

// Keeps the compiler from putting every multiplication before the first addition, which spills.
#define PIN(value) __asm__ volatile("" : "+x"(value))

INLINE Dot dot_step(Dot dot, Words codes, const int8_t *x, int j, int run, bool is_signed) {
    __m256i w = (__m256i)codes, four = _mm256_set1_epi32(read_int(x + 4 * j));
    // The first factor is unsigned, so signed codes pass their signs to the activations.
    __m256i pairs = is_signed ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(four, w))
                              : _mm256_maddubs_epi16(w, four);
    dot.run = j % run ? _mm256_add_epi16(dot.run, pairs) : pairs;
    if (j % run == run - 1) {
        dot.sum += (Ints)_mm256_madd_epi16(dot.run, _mm256_set1_epi16(1));
        PIN(dot.sum);
    } else {
        PIN(dot.run);
    }
    return dot;
}

#include "../kernels/table.h"

#ifdef HAS_AVX_VNNI
#include "avx_vnni.h"
#endif

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
