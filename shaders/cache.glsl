// The KV cache. A page has two sheets for each KV head: keys, then values. A sheet holds quads of
// four numbers: keys as [quad][slot] and values as [slot][quad], which is how attention reads them.
// An int8 sheet ends with f16 scales, one for every 32 numbers, as [pair of scales][slot].

const uint KV_F32 = 0, KV_F16 = 1, KV_INT8 = 2;
layout(constant_id = 1) const uint KV_TYPE = KV_F16;
layout(constant_id = 2) const uint QUADS = 32;  // of a head, padded with zeros

const uint PAGE = 64, KEYS = 0, VALUES = 1;
const uint SHEET = PAGE * (QUADS + (KV_TYPE == KV_INT8 ? (QUADS + 15) / 16 : 0));  // in quads

layout(binding = 2) CACHE_ACCESS buffer Cache { vec4 cache_f32[]; };
layout(binding = 2) CACHE_ACCESS buffer CacheHalves { uvec2 cache_f16[]; };
layout(binding = 2) CACHE_ACCESS buffer CacheWords { uint cache_words[]; };

uint quad_at(uint sheet, uint side, uint slot, uint quad) {
    return (2 * sheet + side) * SHEET + (side == KEYS ? quad * PAGE + slot : slot * QUADS + quad);
}

uint scales_at(uint sheet, uint side, uint slot, uint quad) {
    return (2 * sheet + side) * SHEET + (QUADS + quad / 16) * PAGE + slot;
}

// Adjacent rows of one sequence.
struct Run {
    uint first_row;
    uint rows;  // zero for padding
    uint position;
    uint table;  // where the sequence's pages start in a page table
};

Run read_run(uint runs_at, uint index) {
    const uint at = runs_at + 4 * index;
    return Run(step_words[at], step_words[at + 1], step_words[at + 2], step_words[at + 3]);
}
