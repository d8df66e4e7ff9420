// IQ1, IQ2 and IQ3, which store four or eight values as an index into a fixed grid. A look-up serves
// several steps of a product, so these formats are unpacked a whole slice at a time.
//
// A slice is four octets of values. On the way, an octet is a word whose nibble 2i is value i, and
// whose nibble 2i + 1 is value 4 + i. Repacking has put octet n's signs in bit n of those nibbles.
#pragma once

typedef struct {
    Words of[4];
} Octets;

// Sets the bits of `bits` under `mask` in `to`.
INLINE Words with_bits(Words to, Words bits, uint32_t mask) { return to | (bits & mask); }

// Where the slice keeps its indices' high bits: a field of `width` bits for each index in turn.
typedef struct {
    Words fields;
    int width;
} HighBits;

// Completes bytes `odd` and `odd` + 2 of `low`, which are the slice's indices from `first` on.
INLINE Words index_pair(Format format, Words low, HighBits high, int first, int odd) {
    Words both = high.fields << 8 | high.fields << (24 - 2 * high.width);
    return with_bits(low >> 8 * odd & 0x00ff00ff, both >> high.width * (first + odd),
                     ((LAYOUTS[format].grid_rows - 1) & 0xff00) * 0x00010001u);
}

// `codes` has eight for positive levels, and then eight for negative ones.
INLINE void put_signed(Octets octets, Words signs, Words codes, int panel, Expanded *out) {
    UNROLLED for (int n = 0; n < 4; n++) {
        Words both = with_bits(octets.of[n], signs << (3 - n), 0x88888888u);
        UNROLLED for (int k = 0; k < 2; k++) out->codes[2 * n + k][panel] = look_up(codes, fields(both, 4 * k, 4, 0));
    }
}

// put_flagged takes ranks of two bits. `codes` has four for those whose flag is clear, and then four more.
#ifdef WIDE_GRIDS
#include "../wide_grid_table.h"

// The grid rows of the four indices whose low bytes are word `at`.
INLINE Octets grid_rows(Format format, Block b, int at, HighBits high, int first) {
    if (LAYOUTS[format].grid_rows <= 512) {
        Octets rows;
        UNROLLED for (int n = 0; n < 4; n++) {
            rows.of[n] = look_up_stored(GRIDS[format], b.words + at * STRIP * 4 + n);
            // Of 512 rows, each shares a word with the one 256 further on. The ninth bit picks between them.
            if (format == IQ2_XS) rows.of[n] = rows.of[n] >> fields(high.fields, n, 1, 1) & 0x33333333;
            if (format == IQ3_S) rows.of[n] = rows.of[n] >> fields(high.fields, first + n, 1, 2) & 0x0f0f0f0f;
        }
        return rows;
    }
    Words low = word(b, at), even[2], odd[2];
    look_up_words(GRIDS[format], index_pair(format, low, high, first, 0), even);
    look_up_words(GRIDS[format], index_pair(format, low, high, first, 1), odd);
    return (Octets){{even[0], odd[0], even[1], odd[1]}};
}

INLINE Octets rows_of_eight(Format format, Block b, int at, HighBits high) { return grid_rows(format, b, at, high, 0); }

INLINE Octets rows_of_four(Format format, Block b, int slice, HighBits high) {
    Octets octets;
    UNROLLED for (int side = 0; side < 2; side++) {
        Octets rows = grid_rows(format, b, 2 * slice + side, high, 4 * side);
        UNROLLED for (int n = 0; n < 2; n++) octets.of[2 * side + n] = rows.of[2 * n] | rows.of[2 * n + 1] << 4;
    }
    return octets;
}

// With the flag in bit 2, no byte has its top bit set, and x86's look-up passes over the three below that.
INLINE void put_flagged(Words octet, Words flags, Words codes, int n, int panel, Expanded *out) {
    Words both = with_bits(octet, flags, 0x44444444u);
    UNROLLED for (int k = 0; k < 2; k++) out->codes[2 * n + k][panel] = look_up(codes, both >> 4 * k);
}

#else
#include "../grid_table.h"

INLINE Words grid_pair(Format format, Words low, HighBits high, int first, int odd) {
    return look_up_shorts(GRIDS[format], LAYOUTS[format].grid_rows, index_pair(format, low, high, first, odd));
}

// From grid rows of eight 2-bit levels. The top two bits of each nibble are left as they fall.
INLINE Octets rows_of_eight(Format format, Block b, int at, HighBits high) {
    Octets octets;
    UNROLLED for (int odd = 0; odd < 2; odd++) {
        Words pair = grid_pair(format, word(b, at), high, 0, odd);
        octets.of[odd] = join_shorts(pair, pair << 14);
        octets.of[odd + 2] = join_shorts(pair >> 16, pair >> 2);
    }
    return octets;
}

// From grid rows of four 3-bit levels.
INLINE Octets rows_of_four(Format format, Block b, int slice, HighBits high) {
    Octets octets;
    UNROLLED for (int side = 0; side < 2; side++) {
        Words low = word(b, 2 * slice + side);
        Words even = grid_pair(format, low, high, 4 * side, 0), odd = grid_pair(format, low, high, 4 * side, 1);
        Words early = with_bits(even & 0x0f0f0f0f, odd << 4, 0xf0f0f0f0);
        Words late = with_bits(odd & 0xf0f0f0f0, even >> 4, 0x0f0f0f0f);
        octets.of[2 * side] = join_shorts(early, late << 16);
        octets.of[2 * side + 1] = join_shorts(early >> 16, late);
    }
    return octets;
}

INLINE void put_flagged(Words octet, Words flags, Words codes, int n, int panel, Expanded *out) {
    Words both = with_bits(octet & 0x33333333u, flags, 0x44444444u);
    UNROLLED for (int k = 0; k < 2; k++) out->codes[2 * n + k][panel] = look_up(codes, fields(both, 4 * k, 4, 0));
}
#endif

// The last sign of an octet makes its parity even. It is not stored, and other bits lie in its place.
INLINE Words with_last_signs(Words signs) {
    Words parity = signs ^ signs << 16;
    parity ^= parity << 8;
    parity ^= parity << 4;
    return signs ^ (parity & 0xf0000000);
}

// IQ1 adds 1/8 to an octet's values, or takes it off where `lowered` is all ones. Codes count eighths.
INLINE void put_shifted(Words octet, Ints lowered, int n, int panel, Expanded *out) {
#ifdef WIDE_GRIDS
    put_flagged(octet, (Words)lowered, TABLE(2, 10, 18, 0, 0, 8, 16), n, panel, out);
#else
    UNROLLED for (int k = 0; k < 2; k++)
        out->codes[2 * n + k][panel] = fields(octet, 4 * k, 2, 3) | (~(Words)lowered & 0x02020202);
#endif
}

INLINE Ints bit_as_mask(Words bits, int bit) { return (Ints)(bits << (31 - bit)) >> 31; }

// A slice's field in an array of them that starts at `first_word`, below those of later slices.
INLINE Words slice_field(Block b, int first_word, int bits, unsigned slice) {
    return word(b, first_word + slice * bits / 32) >> slice * bits % 32;
}

// All of these formats multiply the block's scale by an odd number.
INLINE Floats odd_multiple(Floats unit, Words number) { return unit * to_floats((Ints)(2 * number + 1)); }

INLINE void expand_iq1_s(Block b, int slice, int panel, Expanded *out) {
    Words high = slice_field(b, 8, 16, slice);
    Octets octets = rows_of_eight(IQ1_S, b, slice, (HighBits){high & 0xffff, 3});
    UNROLLED for (int n = 0; n < 4; n++) put_shifted(octets.of[n], bit_as_mask(high, 15), n, panel, out);
    out->groups[0].scale[panel] = odd_multiple(half(b, 0) * 0.125f, high >> 12 & 7);
}

// Repacking has gathered the scale's four nibbles in half 0, and left six bits a slice in the other three.
INLINE void expand_iq1_m(Block b, int slice, int panel, Expanded *out) {
    Words high = slice_field(b, 8, 16, slice);
    Octets octets = rows_of_eight(IQ1_M, b, slice, (HighBits){high & 0xffff, 4});
    UNROLLED for (int n = 0; n < 4; n++) put_shifted(octets.of[n], bit_as_mask(high, 4 * n + 3), n, panel, out);
    Words factors = (shorts(b, 1 + slice / 4) | shorts(b, 2 + slice / 4) << 16) >> (slice * 6 - slice / 4 * 16);
    UNROLLED for (int group = 0; group < 2; group++)
        out->groups[group].scale[panel] = odd_multiple(half(b, 0) * 0.125f, factors >> 3 * group & 7);
}

// Repacking has laid out IQ2_XS as IQ2_XXS is, with the indices' ninth bits in place of the scale.
INLINE void expand_iq2(Format format, Block b, int slice, int panel, Expanded *out) {
    const bool is_large = format == IQ2_S;
    Words signs = word(b, is_large ? 8 + slice : 2 * slice + 1);
    HighBits high = is_large ? (HighBits){slice_field(b, 16, 8, slice) & 0xff, 2} : (HighBits){signs >> 28, 1};
    Octets octets = rows_of_eight(format, b, is_large ? slice : 2 * slice, high);
    Words all = is_large ? signs : with_last_signs(signs), codes = TABLE(51, 68, 86, 0, 35, 18, 0);
    UNROLLED for (int n = 0; n < 4; n++)
        put_flagged(octets.of[n], n < 3 ? all << (2 - n) : all >> 1, codes, n, panel, out);
    Words factors = format == IQ2_XXS ? signs >> 28 : slice_field(b, is_large ? 18 : 16, 8, slice);
    UNROLLED for (int group = 0; group < SLICE / LAYOUTS[format].group; group++)
        out->groups[group].scale[panel] = odd_multiple(half(b, 0) * 0.125f, factors >> 4 * group & 15);
}

INLINE void expand_iq3_xxs(Block b, int slice, int panel, Expanded *out) {
    Words signs = word(b, 16 + slice);
    Words codes = TABLE(66, 74, 82, 90, 98, 106, 114, 124, 58, 50, 42, 34, 26, 18, 10, 0);
    put_signed(rows_of_four(IQ3_XXS, b, slice, (HighBits){0}), with_last_signs(signs), codes, panel, out);
    out->groups[0].scale[panel] = odd_multiple(half(b, 0) * 0.25f, signs >> 28);
}

INLINE void expand_iq3_s(Block b, int slice, int panel, Expanded *out) {
    HighBits high = {slice_field(b, 16, 8, slice) & 0xff, 1};
    Words codes = TABLE(16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0);
    put_signed(rows_of_four(IQ3_S, b, slice, high), word(b, 18 + slice), codes, panel, out);
    out->groups[0].scale[panel] = odd_multiple(half(b, 0), slice_field(b, 26, 4, slice) & 15);
}

INLINE void expand_from_grid(Format format, const uint8_t *block, int slice, Expanded *out) {
    UNROLLED for (int panel = 0; panel < PANELS; panel++) {
        Block b = panel_of(format, block, panel);
        if (format == IQ1_S) expand_iq1_s(b, slice, panel, out);
        else if (format == IQ1_M) expand_iq1_m(b, slice, panel, out);
        else if (format == IQ3_XXS) expand_iq3_xxs(b, slice, panel, out);
        else if (format == IQ3_S) expand_iq3_s(b, slice, panel, out);
        else expand_iq2(format, b, slice, panel, out);
    }
}
