// AVX-512 with VNNI: Ice Lake, Cascade Lake, Zen 4 and later.
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
#endif

#define NAME "avx512-vnni"
#define KERNELS avx512_vnni_kernels
#define LANES 16
#include "../kernels/vector.h"

enum { REGISTERS = 32, FUSED = true, UNSIGNED_CODES = true, MAX_TILE_TOKENS = 6 };

INLINE int tile_tokens(int bits) { return 6; }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }

INLINE float sum_floats(Floats v) {
    __m256 eight = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    four += _mm_movehl_ps(four, four);
    return four[0] + four[1];
}

INLINE int32_t sum_ints(Ints v) { return _mm512_reduce_add_epi32((__m512i)v); }
INLINE int32_t largest_int(Ints v) { return _mm512_reduce_max_epi32((__m512i)v); }
INLINE float largest_float(Floats v) { return _mm512_reduce_max_ps(v); }

INLINE Ints load_bytes(const void *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE void store_bytes(void *to, Ints v) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)v)); }
INLINE Words load_shorts(const void *from) { return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE void store_halves(void *to, Floats values) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Words look_up(Words table, Words indices) {
    return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

// A permutation picks among 64 entries. Four in a row each replace the indices that fall to them, and
// each further bit picks between two such results. Only the largest table is faster to gather from.
INLINE Words look_up_shorts(const uint16_t *table, int size, Words indices) {
    if (size > 1024) {
        Words low = (Words)_mm512_i32gather_epi32((__m512i)(indices & 0xffff), table, 2);
        return join_shorts(low, (Words)_mm512_i32gather_epi32((__m512i)(indices >> 16), table, 2) << 16);
    }
    __m512i found[4], quarter = (__m512i)(indices & 0x00c000c0);
    UNROLLED for (int page = 0; page < size / 256; page++) {
        found[page] = (__m512i)indices;
        UNROLLED for (int i = 0; i < 4; i++, table += 64) {
            __mmask32 own = _mm512_cmpeq_epi16_mask(quarter, _mm512_set1_epi16(64 * i));
            found[page] = _mm512_mask2_permutex2var_epi16((__m512i)load_words(table), found[page], own,
                                                          (__m512i)load_words(table + 32));
        }
    }
    UNROLLED for (int bit = 8; bit < __builtin_ctz(size); bit++) {
        __mmask32 later = _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16(1 << bit));
        UNROLLED for (int i = 0; i < size >> (bit + 1); i++)
            found[i] = _mm512_mask_blend_epi16(later, found[2 * i], found[2 * i + 1]);
    }
    return (Words)found[0];
}

INLINE Words high_products(Words shorts, uint16_t factor) {
    return (Words)_mm512_mulhi_epu16((__m512i)shorts, _mm512_set1_epi16(factor));
}

typedef Ints Dot;

INLINE Dot dot_begin(int32_t start) { return splat_int(start); }
INLINE Ints dot_end(Dot dot, int32_t start) { return dot; }

INLINE Dot dot_step(Dot dot, Words codes, const int8_t *x, int j, int run, bool is_signed) {
    // With the intrinsic, GCC copies the accumulators about and reorders the steps until they spill.
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(dot) : "v"(codes), "v"(splat_int(read_int(x + 4 * j))));
    return dot;
}

#include "../kernels/table.h"

#ifdef HAS_AMX
#include "amx.h"
#endif

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
