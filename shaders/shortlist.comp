#version 450
// The first pass over a row's logits. The invocations form [stripe of a list][list].
#extension GL_GOOGLE_include_directive : require
layout(local_size_x_id = 0) in;
#include "common.glsl"
#include "candidates.glsl"

layout(binding = 2) readonly buffer Source { float logits[]; };
// [row][list]: KEPT tokens, best first, then the sum of exp((logit - best) / temperature).
layout(binding = 3) buffer Lists { Token lists[]; };

layout(push_constant) uniform Arguments {
    uint width;
    uint choosable;
    uint first_id;  // above zero, the lists already hold the earlier ids
    uint temperatures_at;
};

const uint OWN_LISTS = 8, STRIPES = gl_WorkGroupSize.x / OWN_LISTS, RUN = 4;

shared Token stripe_tokens[gl_WorkGroupSize.x * KEPT];
shared float stripe_totals[gl_WorkGroupSize.x];

Token best[KEPT];
float total, coldness;

void keep(Token token) {
    [[unroll]] for (uint i = 0; i < KEPT; i++) {
        const Token held = best[i];
        const bool better = beats(token, held);
        best[i] = Token(better ? token.logit : held.logit, better ? token.id : held.id);
        token = Token(better ? held.logit : token.logit, better ? held.id : token.id);
    }
}

// Adds a sum that is relative to `top`. Call it before keeping that token.
void add_total(float top, float amount) {
    if (top == MINUS_INFINITY) {
        total += amount * float(isnan(amount));
    } else {
        const float fade = exp(-abs(top - best[0].logit) * coldness);
        total = top > best[0].logit ? total * fade + amount : total + amount * fade;
    }
}

void main() {
    const uint thread = gl_LocalInvocationIndex, stripe = thread / OWN_LISTS, row = gl_WorkGroupID.y;
    const uint list = gl_WorkGroupID.x * OWN_LISTS + thread % OWN_LISTS;
    const uint list_at = (row * LISTS + list) * (KEPT + 1);
    const bool resumes = stripe == 0 && first_id > 0;
    coldness = 1.0 / uintBitsToFloat(step_words[temperatures_at + row]);
    total = resumes ? lists[list_at + KEPT].logit : 0.0;
    [[unroll]] for (uint i = 0; i < KEPT; i++) {
        best[i] = Token(MINUS_INFINITY, NONE);
        if (resumes) best[i] = lists[list_at + i];
    }

    for (uint first = stripe * LISTS + list; first < choosable; first += RUN * STRIPES * LISTS) {
        float loaded[RUN];
        [[unroll]] for (uint i = 0; i < RUN; i++) {
            loaded[i] = logits[row * width + min(first + i * STRIPES * LISTS, choosable - 1)];
        }
        [[unroll]] for (uint i = 0; i < RUN; i++) {
            const uint column = first + i * STRIPES * LISTS;
            if (column >= choosable) continue;
            add_total(loaded[i], isnan(loaded[i]) ? loaded[i] : 1.0);
            keep(Token(loaded[i], first_id + column));
        }
    }

    for (uint reach = STRIPES / 2; reach > 0; reach /= 2) {
        if (stripe >= reach && stripe < 2 * reach) {
            [[unroll]] for (uint i = 0; i < KEPT; i++) stripe_tokens[thread * KEPT + i] = best[i];
            stripe_totals[thread] = total;
        }
        barrier();
        if (stripe < reach) {
            const uint other = thread + reach * OWN_LISTS;
            add_total(stripe_tokens[other * KEPT].logit, stripe_totals[other]);
            [[unroll]] for (uint i = 0; i < KEPT; i++) keep(stripe_tokens[other * KEPT + i]);
        }
    }
    if (stripe > 0) return;
    [[unroll]] for (uint i = 0; i < KEPT; i++) lists[list_at + i] = best[i];
    lists[list_at + KEPT] = Token(total, 0);
}
