// What both attention kernels share. A workgroup takes a run of rows, some query heads of one KV
// head, and every n-th page. It leaves an unnormalised part, which merge.comp joins with the rest.
#define CACHE_ACCESS readonly
#include "cache.glsl"

layout(constant_id = 3) const uint HEADS = 4;  // query heads to a workgroup
layout(constant_id = 4) const uint QUERIES = 4;  // at least HEADS times a run's rows

layout(binding = 3) readonly buffer Queries { vec4 queries[]; };  // scaled for exp2
// [row][head][part]: QUADS of weighted values, then (largest score, sum of the weights).
layout(binding = 4) writeonly buffer Parts { vec4 part_quads[]; };

layout(push_constant) uniform Arguments {
    uint runs_at;
    uint pages_at;
    uint first_page;  // of the bound chunk of the cache
    uint page_count;
    uint heads;
    uint kv_heads;
    uint group;
    uint group_offset;
    uint window;
    uint first_part;
    uint parts;
};

Run run;
uint kv_head, first_member, first_key, last_key;

uint first_seen(uint position) { return position + 1 - min(position + 1, window); }

void find_work() {
    // The last run sees the most keys, so it starts first.
    run = read_run(runs_at, gl_NumWorkGroups.z - 1 - gl_WorkGroupID.z);
    kv_head = gl_WorkGroupID.y % kv_heads;
    first_member = gl_WorkGroupID.y / kv_heads * HEADS;
    first_key = first_seen(run.position);
    last_key = run.position + run.rows - 1;
}

// A query's place in [row][head], or NONE.
uint query_index(uint query) {
    const uint member = first_member + query % HEADS, head = kv_head * group + member - group_offset;
    const bool exists = query / HEADS < run.rows && member < group && head < heads;
    return exists ? (run.first_row + query / HEADS) * heads + head : NONE;
}

bool sees(uint query, uint key) {
    const uint position = min(run.position + query / HEADS, last_key);
    return key <= position && position - key < window;
}

uint part_at(uint index) { return (index * parts + first_part + gl_WorkGroupID.x) * (QUADS + 1); }

// NONE if the page lies in another chunk.
uint find_sheet(uint page_number) {
    const uint page = step_words[pages_at + run.table + page_number] - first_page;
    return page < page_count ? page * kv_heads + kv_head : NONE;
}

// A slot that no row sees may hold anything, so it reads as the nearest one that is seen.
vec4 read_quad(uint sheet, uint side, uint key, uint quad) {
    const uint slot = clamp(key, first_key, last_key) % PAGE, at = quad_at(sheet, side, slot, quad);
    if (KV_TYPE == KV_F32) return cache_f32[at];
    if (KV_TYPE == KV_F16) return unpack_halves(cache_f16[at]);
    const vec2 scales = unpackHalf2x16(cache_words[scales_at(sheet, side, slot, quad)]);
    return signed_bytes(cache_words[at]) * (quad % 16 < 8 ? scales.x : scales.y);
}
