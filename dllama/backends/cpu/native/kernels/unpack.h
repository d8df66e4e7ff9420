// One routine a format. Repacking only interleaves a strip's rows, so each lane sees its own block
// much as the file had it, and these read like scalar code.
#pragma once

enum { PANELS = 2, STRIP = PANELS * LANES }; // a panel is one vector's worth of a strip's rows

typedef struct {
    const uint8_t *words, *halves;
} Block;

// Values 4j to 4j + 3 of one slice, a byte each. What a caller ignores is never computed.
typedef struct {
    Words codes;
    Floats scale, minimum;
} Unpacked;

// A whole slice of a strip.
typedef struct {
    Words codes[8][PANELS];
    struct {
        Floats scale[PANELS], minimum[PANELS];
    } groups[2];
} Expanded;

INLINE Block panel_of(Format format, const uint8_t *block, int panel) {
    return (Block){block + panel * LANES * 4, block + block_words(format) * STRIP * 4 + panel * LANES * 2};
}

INLINE Words word(Block b, int index) { return load_words(b.words + index * STRIP * 4); }
INLINE Words shorts(Block b, int index) { return load_shorts(b.halves + index * STRIP * 2); }
INLINE Floats half(Block b, int index) { return load_halves(b.halves + index * STRIP * 2); }

// In each byte, moves `width` bits from bit `from` to bit `to`, and clears the rest.
INLINE Words fields(Words bytes, int from, int width, int to) {
    Words moved = from >= to ? bytes >> (from - to) : bytes << (to - from);
    return moved & (((1u << width) - 1) << to) * 0x01010101u;
}

INLINE Words nibbles(Block b, int first_word, int j) {
    return fields(word(b, first_word + j % 4), j / 4 * 4, 4, 0);
}

INLINE Ints unsigned_byte(Words bytes, int index) { return (Ints)(bytes >> 8 * index & 0xff); }
INLINE Ints signed_byte(Words bytes, int index) { return (Ints)(bytes << (24 - 8 * index)) >> 24; }

// Where the dot product wants unsigned weights, signed codes gain a zero of 128.
INLINE Words from_signed(Words codes) { return UNSIGNED_CODES ? codes ^ 0x80808080u : codes; }

INLINE int zero_of(Format format) {
    return UNSIGNED_CODES && LAYOUTS[format].bits == 8 ? 128 : LAYOUTS[format].zero;
}

// Sixteen bytes, as look_up takes them.
#define TABLE(...) \
    ({ \
        static const int8_t copies[][16] = {{__VA_ARGS__}, {__VA_ARGS__}, {__VA_ARGS__}, {__VA_ARGS__}}; \
        load_words(copies); \
    })

INLINE Words iq4_codes(Words indices) {
    Words levels = TABLE(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113);
    return look_up(from_signed(levels), indices);
}

// Twice the E2M1 numbers, above a zero of 15. The scales are halved to match.
INLINE Words fp4_codes(Words indices) {
    return look_up(TABLE(15, 16, 17, 18, 19, 21, 23, 27, 15, 14, 13, 12, 11, 9, 7, 3), indices);
}

// 2^(exponent - 128), of which the lowest two are subnormal.
INLINE Floats halved_e8m0(Ints exponent) {
    return (Floats)larger_ints((Ints)((Words)(exponent - 1) << 23), (exponent + 1) << 21);
}

// Half of the unsigned E4M3 number in the low byte. Its NaN counts as zero.
INLINE Floats halved_ue4m3(Words bytes) {
    Ints bits = (Ints)bytes & 0x7f;
    Floats value = choose(bits < 8, to_floats(bits) * 0x1p-10f, (Floats)((bits << 20) + (119 << 23)));
    return choose((bytes & 0xff) == 0x7f, splat(0), value);
}

// Repacking has moved the fifth bit of value 4j + i to bit j of byte i.
INLINE Words five_bit_codes(Block b, int j) { return nibbles(b, 1, j) | fields(word(b, 0), j, 1, 4); }

INLINE Words two_bit_codes(Block b, int first_word, int slice, int j) {
    return fields(word(b, first_word + slice / 4 * 8 + j), slice % 4 * 2, 2, 0);
}

INLINE Unpacked unpack_q2_k(Block b, int slice, int j) {
    int group = 2 * slice + j / 4;
    Ints both = unsigned_byte(word(b, group / 4), group % 4);
    return (Unpacked){two_bit_codes(b, 4, slice, j), half(b, 0) * to_floats(both & 15),
                      -half(b, 1) * to_floats(both >> 4)};
}

INLINE Unpacked unpack_q3_k(Block b, int slice, int j) {
    int group = 2 * slice + j / 4, quad = slice / 2;
    Words scales = fields(word(b, 24 + quad % 2), quad / 2 * 4, 4, 0) |
                   fields(word(b, 26), quad * 2, 2, 4);
    return (Unpacked){.codes = two_bit_codes(b, 8, slice, j) | fields(word(b, j), slice, 1, 2),
                      .scale = half(b, 0) * to_floats(unsigned_byte(scales, group % 4) - 32)};
}

// Q4_K and Q5_K keep eight 6-bit scales (which = 0) and minimums (1) in three words.
INLINE Floats six_bit_factor(Block b, int slice, int which) {
    Words own = word(b, which);
    Words four = slice < 4 ? fields(own, 0, 6, 0)
                           : fields(word(b, 2), 4 * which, 4, 0) | fields(own, 6, 2, 4);
    return to_floats(unsigned_byte(four, slice % 4));
}

INLINE Unpacked unpack_q4_k(Block b, int first_word, int slice, int j) {
    return (Unpacked){fields(word(b, first_word + slice / 2 * 8 + j), slice % 2 * 4, 4, 0),
                      half(b, 0) * six_bit_factor(b, slice, 0),
                      -half(b, 1) * six_bit_factor(b, slice, 1)};
}

INLINE Unpacked unpack_q5_k(Block b, int slice, int j) {
    Unpacked unpacked = unpack_q4_k(b, 11, slice, j);
    unpacked.codes |= fields(word(b, 3 + j), slice, 1, 4);
    return unpacked;
}

INLINE Unpacked unpack_q6_k(Block b, int slice, int j) {
    int side = slice / 4, quarter = slice % 4, group = 2 * slice + j / 4;
    Words low = fields(word(b, side * 16 + quarter % 2 * 8 + j), quarter / 2 * 4, 4, 0);
    Words high = fields(word(b, 32 + side * 8 + j), quarter * 2, 2, 4);
    Ints scale = signed_byte(word(b, 48 + group / 4), group % 4);
    return (Unpacked){.codes = low | high, .scale = half(b, 0) * to_floats(scale)};
}

// graph/quarters.py lays these out.
INLINE Unpacked unpack_k_quarter(Block b, bool five_bits, int slice, int j) {
    Words codes = fields(word(b, 1 + j), slice * 4, 4, 0);
    return (Unpacked){five_bits ? codes | fields(word(b, 9 + slice), j, 1, 4) : codes,
                      half(b, 0) * to_floats(unsigned_byte(word(b, 0), slice)),
                      -half(b, 1) * to_floats(unsigned_byte(word(b, 0), 2 + slice))};
}

INLINE Unpacked unpack_q6_k_quarter(Block b, int slice, int j) {
    Words high = fields(word(b, 8 + j % 4), j / 4 * 4 + slice * 2, 2, 4);
    return (Unpacked){.codes = fields(word(b, j), slice * 4, 4, 0) | high,
                      .scale = half(b, 0) * to_floats(signed_byte(word(b, 12), 2 * slice + j / 4))};
}

INLINE Unpacked unpack_iq4_xs(Block b, int slice, int j) {
    Words high = shorts(b, 1) >> 2 * slice & 3;
    Ints scale = (Ints)((word(b, 0) >> 4 * slice & 15) | high << 4) - 32;
    return (Unpacked){.codes = iq4_codes(nibbles(b, 1 + 4 * slice, j)),
                      .scale = half(b, 0) * to_floats(scale)};
}

INLINE Unpacked unpack_nvfp4(Block b, int slice, int j) {
    int group = 2 * slice + j / 4;
    Words indices = fields(word(b, 1 + 2 * group + j % 2), j % 4 / 2 * 4, 4, 0);
    return (Unpacked){.codes = fp4_codes(indices), .scale = halved_ue4m3(word(b, 0) >> 8 * group)};
}

// Each byte times 3^power, modulo 256. Its leading digit in base 3 is then that code. Digits are found
// in twos, so that a lone token's unrolled slices share the products.
INLINE Words ternary_digits(Words bytes, int power) {
    static const uint16_t powers[] = {1, 1, 9, 9, 81};
    uint16_t factor = powers[power], base = power < 4 ? 9 : 3;
    Words even = (Words)((UnsignedShorts)bytes * (uint16_t)(factor << 8));
    Words odd = (Words)((UnsignedShorts)(bytes & 0xff00ff00) * factor);
    Words leading = high_products(even, base) | (high_products(odd, base << 8) & 0xff00ff00);
    if (power == 4) return leading;
    return look_up(power % 2 ? TABLE(0, 1, 2, 0, 1, 2, 0, 1, 2) : TABLE(0, 0, 0, 1, 1, 1, 2, 2, 2), leading);
}

// Bytes of five codes: 32 of them, then 16, and then four bytes of four codes.
INLINE Words tq1_codes(Block b, int slice, int j) {
    int late = 2 * (slice - 5) + j / 4;
    int index = slice < 5 ? j : late < 5 ? 8 + j % 4 : 12, power = slice < 5 ? slice : late < 5 ? late : j % 4;
    return ternary_digits(word(b, index), power);
}

// For the formats without a grid.
INLINE Unpacked unpack(Format format, const uint8_t *block, int panel, int slice, int j) {
    Block b = panel_of(format, block, panel);
    switch (format) {
    case Q4_0: return (Unpacked){.codes = nibbles(b, 0, j), .scale = half(b, 0)};
    case Q4_1: return (Unpacked){nibbles(b, 0, j), half(b, 0), half(b, 1)};
    case Q5_0: return (Unpacked){.codes = five_bit_codes(b, j), .scale = half(b, 0)};
    case Q5_1: return (Unpacked){five_bit_codes(b, j), half(b, 0), half(b, 1)};
    case Q8_0: return (Unpacked){.codes = from_signed(word(b, j)), .scale = half(b, 0)};
    case Q2_K: return unpack_q2_k(b, slice, j);
    case Q3_K: return unpack_q3_k(b, slice, j);
    case Q4_K: return unpack_q4_k(b, 3, slice, j);
    case Q5_K: return unpack_q5_k(b, slice, j);
    case Q6_K: return unpack_q6_k(b, slice, j);
    case Q4_K_QUARTER: return unpack_k_quarter(b, false, slice, j);
    case Q5_K_QUARTER: return unpack_k_quarter(b, true, slice, j);
    case Q6_K_QUARTER: return unpack_q6_k_quarter(b, slice, j);
    case IQ4_NL: return (Unpacked){.codes = iq4_codes(nibbles(b, 0, j)), .scale = half(b, 0)};
    case MXFP4: {
        Ints exponent = load_bytes((const int8_t *)block + 16 * STRIP + panel * LANES) & 0xff;
        return (Unpacked){.codes = fp4_codes(nibbles(b, 0, j)), .scale = halved_e8m0(exponent)};
    }
    case NVFP4: return unpack_nvfp4(b, slice, j);
    case TQ1_0: return (Unpacked){.codes = tq1_codes(b, slice, j), .scale = half(b, 0)};
    case TQ2_0: return (Unpacked){.codes = two_bit_codes(b, 0, slice, j), .scale = half(b, 0)};
    default: return unpack_iq4_xs(b, slice, j);
    }
}

INLINE Floats load_as(Format format, const uint8_t *from) {
    if (format == F16) return load_halves(from);
    return (Floats)(format == BF16 ? load_shorts(from) << 16 : load_words(from));
}
