#version 450
// Norms and turns one head of q or k, and stores it: k and v in the cache, q for the attention.
#extension GL_GOOGLE_include_directive : require
layout(local_size_x_id = 0) in;  // at least QUADS
#include "common.glsl"
#define CACHE_ACCESS writeonly
#include "cache.glsl"

layout(binding = 3) readonly buffer Source { float source[]; };
layout(binding = 4) writeonly buffer Queries { vec4 queries[]; };

layout(push_constant) uniform Arguments {
    uint runs_at;
    uint pages_at;
    uint first_page;  // of the bound chunk of the cache
    uint page_count;
    uint heads;
    uint kv_heads;
    uint head_dim;
    uint turns_at;
    uint pairs;
    uint interleaved;
    uint q_norm;
    uint k_norm;
    float q_eps;
    float k_eps;
    float q_scale;
};

shared float peaks[gl_WorkGroupSize.x];
shared float squares[gl_WorkGroupSize.x];

uint start, norm;

float weighted(uint i) { return source[start + i] * vector_value(norm, i, 1.0); }

// Without branches, so that all of a quad's loads are in flight together.
float turned(uint i, uint turning) {
    const bool turns = i < 2 * turning, second = interleaved != 0 ? i % 2 == 1 : i >= pairs;
    const uint gap = interleaved != 0 ? 1 : pairs;
    const uint pair = !turns ? 0 : interleaved != 0 ? i / 2 : second ? i - pairs : i;
    const uint at = turns_at + 2 * (gl_WorkGroupID.y * pairs + pair);
    const vec2 turn = uintBitsToFloat(uvec2(step_words[at], step_words[at + 1]));
    const float own = weighted(min(i, head_dim - 1));
    const float partner = weighted(!turns ? 0 : second ? i - gap : i + gap);
    const float value = turns ? own * turn.x + partner * (second ? turn.y : -turn.y) : own;
    return i < head_dim ? value : 0.0;
}

float block_scale(uint block) {
    float peak = 0.0;
    for (uint i = 0; i < 8; i++) peak = max(peak, peaks[8 * block + i]);
    return max(peak / 127.0, 1e-30);
}

void main() {
    const uint head = gl_WorkGroupID.x, row = gl_WorkGroupID.y, quad = gl_LocalInvocationIndex;
    const Run run = read_run(runs_at, row);
    const bool query = head < heads;
    const uint side = head < heads + kv_heads ? KEYS : VALUES;
    start = (row * (heads + 2 * kv_heads) + head) * head_dim;
    norm = query ? q_norm : side == KEYS ? k_norm : NONE;

    vec4 values;
    [[unroll]] for (uint i = 0; i < 4; i++) values[i] = turned(4 * quad + i, side == KEYS ? pairs : 0);
    const uint page = step_words[pages_at + run.table + run.position / PAGE] - first_page;
    if (norm != NONE) {
        float total = 0.0;
        for (uint i = 4 * quad; i < min(4 * quad + 4, head_dim); i++) {
            total += source[start + i] * source[start + i];
        }
        squares[quad] = total;
        barrier();
        total = 0.0;
        for (uint i = 0; i < QUADS; i++) total += squares[i];
        values *= inversesqrt(total / float(head_dim) + (query ? q_eps : k_eps));
    }
    if (KV_TYPE == KV_INT8) {
        peaks[quad] = largest(abs(values));
        barrier();
    }
    if (quad >= QUADS || run.rows == 0) return;
    if (query) queries[(row * heads + head) * QUADS + quad] = values * q_scale;
    if (query || page >= page_count) return;

    const uint sheet = page * kv_heads + head - heads - side * kv_heads, slot = run.position % PAGE;
    const uint at = quad_at(sheet, side, slot, quad);
    if (KV_TYPE == KV_F32) {
        cache_f32[at] = values;
    } else if (KV_TYPE == KV_F16) {
        cache_f16[at] = pack_halves(values);
    } else {
        const float scale = block_scale(quad / 8);
        cache_words[at] = pack_bytes(ivec4(roundEven(values / scale)));
        if (quad % 16 == 0) {
            const vec2 both = vec2(scale, block_scale(quad / 8 + 1));
            cache_words[scales_at(sheet, side, slot, quad)] = packHalf2x16(both);
        }
    }
}
