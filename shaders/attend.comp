#version 450
// Attention for a few queries, a page at a time, with a running softmax.
#extension GL_GOOGLE_include_directive : require
layout(local_size_x_id = 0) in;  // a multiple of PAGE
#include "common.glsl"
#include "attention.glsl"

// The loops over a page's quads go this many at a time. The host makes it divide both their lengths.
layout(constant_id = 5) const uint UNROLL = 1;
// For the values, the invocations form [slice of the page][quad]. A power of two.
layout(constant_id = 6) const uint SLICES = 8;

const uint THREADS = gl_WorkGroupSize.x;
const uint SHARES = THREADS / PAGE;  // for the keys, they form [share of the quads][slot]
const uint OWN_QUERIES = (QUERIES + SHARES - 1) / SHARES;

shared vec4 shared_queries[QUERIES * QUADS];
shared float partial_scores[SHARES * QUERIES * PAGE];
shared float scores[QUERIES * PAGE];
shared float weights[PAGE * QUERIES];
shared float fades[QUERIES];
shared float tops[QUERIES];
shared vec4 slice_values[THREADS];
shared float slice_totals[SLICES];

float own_tops[OWN_QUERIES];
vec4 outputs[QUERIES];
float totals[QUERIES];

void score_page(uint sheet, uint page_start, uint slot, uint share) {
    float sums[QUERIES];
    [[unroll]] for (uint q = 0; q < QUERIES; q++) sums[q] = 0.0;
    for (uint done = 0; done < QUADS / SHARES; done += UNROLL) {
        [[unroll]] for (uint i = 0; i < UNROLL; i++) {
            const uint quad = share * (QUADS / SHARES) + done + i;
            const vec4 key = read_quad(sheet, KEYS, page_start + slot, quad);
            [[unroll]] for (uint q = 0; q < QUERIES; q++) {
                sums[q] += dot(key, shared_queries[q * QUADS + quad]);
            }
        }
    }
    [[unroll]] for (uint q = 0; q < QUERIES; q++) {
        partial_scores[(share * QUERIES + q) * PAGE + slot] = sums[q];
    }
}

void weigh_page(uint page_start, uint slot, uint share) {
    [[unroll]] for (uint i = 0; i < OWN_QUERIES; i++) {
        const uint q = i * SHARES + share;
        if (q >= QUERIES) continue;
        float score = 0.0;
        [[unroll]] for (uint s = 0; s < SHARES; s++) {
            score += partial_scores[(s * QUERIES + q) * PAGE + slot];
        }
        scores[q * PAGE + slot] = sees(q, page_start + slot) ? score : LOWEST;
    }
    barrier();
    [[unroll]] for (uint i = 0; i < OWN_QUERIES; i++) {
        const uint q = i * SHARES + share;
        if (q >= QUERIES) continue;
        float top = own_tops[i];
        for (uint j = 0; j < PAGE; j++) top = max(top, scores[q * PAGE + j]);
        const float score = scores[q * PAGE + slot];
        weights[slot * QUERIES + q] = score == LOWEST ? 0.0 : exp2(score - top);
        if (slot == 0) {
            fades[q] = exp2(own_tops[i] - top);
            tops[q] = top;
        }
        own_tops[i] = top;
    }
}

void add_value(vec4 value, uint slot) {
    [[unroll]] for (uint q = 0; q < QUERIES; q++) {
        outputs[q] += weights[slot * QUERIES + q] * value;
        totals[q] += weights[slot * QUERIES + q];
    }
}

void write_parts(uint slice, uint quad) {
    const uint thread = gl_LocalInvocationIndex;
    [[unroll]] for (uint q = 0; q < QUERIES; q++) {
        barrier();
        slice_values[thread] = outputs[q];
        if (quad == 0 && slice < SLICES) slice_totals[slice] = totals[q];
        barrier();
        const uint index = query_index(q);
        if (thread >= QUADS || index == NONE) continue;
        vec4 value = vec4(0.0);
        float total = 0.0;
        for (uint s = 0; s < SLICES; s++) {
            value += slice_values[s * QUADS + quad];
            total += slice_totals[s];
        }
        part_quads[part_at(index) + quad] = value;
        if (quad == 0) part_quads[part_at(index) + QUADS] = vec4(tops[q], total, 0.0, 0.0);
    }
}

void main() {
    const uint thread = gl_LocalInvocationIndex, slot = thread % PAGE, share = thread / PAGE;
    const uint slice = thread / QUADS, quad = thread % QUADS;
    const uint first_slot = slice % SLICES * (PAGE / SLICES);
    find_work();
    if (run.rows == 0) return;

    for (uint i = thread; i < QUERIES * QUADS; i += THREADS) {
        const uint index = query_index(i / QUADS);
        shared_queries[i] = index == NONE ? vec4(0.0) : queries[index * QUADS + i % QUADS];
    }
    if (thread < QUERIES) tops[thread] = LOWEST;
    [[unroll]] for (uint i = 0; i < OWN_QUERIES; i++) own_tops[i] = LOWEST;
    [[unroll]] for (uint q = 0; q < QUERIES; q++) outputs[q] = vec4(totals[q] = 0.0);
    barrier();

    const uint first = first_key / PAGE + gl_WorkGroupID.x;
    for (uint number = first; number <= last_key / PAGE; number += gl_NumWorkGroups.x) {
        const uint sheet = find_sheet(number), page_start = number * PAGE;
        if (sheet == NONE) continue;
        vec4 early[UNROLL];  // these travel while the scores are worked out
        [[unroll]] for (uint i = 0; i < UNROLL; i++) {
            early[i] = read_quad(sheet, VALUES, page_start + first_slot + i, quad);
        }
        score_page(sheet, page_start, slot, share);
        barrier();
        weigh_page(page_start, slot, share);
        barrier();
        [[unroll]] for (uint q = 0; q < QUERIES; q++) {
            outputs[q] *= fades[q];
            totals[q] *= fades[q];
        }
        [[unroll]] for (uint i = 0; i < UNROLL; i++) add_value(early[i], first_slot + i);
        for (uint done = UNROLL; done < PAGE / SLICES; done += UNROLL) {
            [[unroll]] for (uint i = 0; i < UNROLL; i++) {
                const uint own = first_slot + done + i;
                add_value(read_quad(sheet, VALUES, page_start + own, quad), own);
            }
        }
    }
    write_parts(slice, quad);
}
