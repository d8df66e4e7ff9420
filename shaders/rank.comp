#version 450
// Picks a row's candidates from its lists. A list's last token only bounds what the list dropped.
#extension GL_GOOGLE_include_directive : require
layout(local_size_x_id = 0) in;
#include "common.glsl"
#include "candidates.glsl"
#include "reduce.glsl"

layout(binding = 2) readonly buffer Lists { Token lists[]; };
// [row]: `count` ids, `count` logits, the floor and the log of the softmax sum.
layout(binding = 3) writeonly buffer Result { uint result[]; };

layout(push_constant) uniform Arguments {
    uint count;
    uint temperatures_at;
};

const uint THREADS = gl_WorkGroupSize.x, ENTRIES = KEPT == 1 ? 1 : KEPT - 1;

shared Token entries[ENTRIES * LISTS];  // [place in its list][list]
shared float top, first_left_out;

uint list_at(uint list) { return (gl_WorkGroupID.x * LISTS + list) * (KEPT + 1); }

// How many entries beat this one, or more than `count`.
uint rank_of(Token token) {
    uint rank = 0;
    for (uint first = 0; first < ENTRIES * LISTS && rank <= count; first += 16) {
        [[unroll]] for (uint i = 0; i < 16; i++) rank += uint(beats(entries[first + i], token));
    }
    return rank;
}

void main() {
    const uint thread = gl_LocalInvocationIndex, start = gl_WorkGroupID.x * (2 * count + 2);
    for (uint i = thread; i < ENTRIES * LISTS; i += THREADS) {
        entries[i] = lists[list_at(i % LISTS) + i / LISTS];
        // Empty places get ids of their own, so that no two entries share a rank.
        if (entries[i].id == NONE) entries[i].id = NONE / 2 - i;
    }
    barrier();
    for (uint i = thread; i < ENTRIES * LISTS; i += THREADS) {
        const Token token = entries[i];
        const uint rank = rank_of(token);
        if (rank == 0) top = token.logit;
        if (rank == count) first_left_out = token.logit;
        if (rank < count) {
            result[start + rank] = token.logit == MINUS_INFINITY ? 0 : token.id;
            result[start + count + rank] = floatBitsToUint(token.logit);
        }
    }
    barrier();

    const float coldness = 1.0 / uintBitsToFloat(step_words[temperatures_at + gl_WorkGroupID.x]);
    vec2 own = vec2(0.0, first_left_out);
    for (uint list = thread; list < LISTS; list += THREADS) {
        const float fade = exp((entries[list].logit - top) * coldness);
        own = join(own, vec2(lists[list_at(list) + KEPT].logit * fade, lists[list_at(list) + KEPT - 1].logit));
    }
    const vec2 total = sum_and_max(own);
    if (thread > 0) return;
    result[start + 2 * count] = floatBitsToUint(total.y);
    result[start + 2 * count + 1] = floatBitsToUint(isnan(total.x) ? total.x : top * coldness + log(total.x));
}
