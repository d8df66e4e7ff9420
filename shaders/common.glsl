#extension GL_EXT_control_flow_attributes : require

// Finite, so that the difference of two of them is zero and not NaN.
const float LOWEST = -3e38;
const uint NONE = 0xFFFFFFFFu;

// Weights and activations are multiplied in units of this many columns.
const uint UNIT = 32;

// What the host says about the step. step_data.py lays it out.
layout(binding = 0) readonly buffer Step { uint step_words[]; };
// Every norm weight and bias of the shard.
layout(binding = 1) readonly buffer Vectors { float vectors[]; };

float vector_value(uint vector, uint index, float otherwise) {
    return vector == NONE ? otherwise : vectors[vector + index];
}

float largest(vec4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }

float sum(vec4 v) { return (v.x + v.y) + (v.z + v.w); }

uint pack_bytes(ivec4 v) {
    const uvec4 bytes = uvec4(v) & 0xFFu;
    return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
}

vec4 signed_bytes(uint word) { return vec4(ivec4(uvec4(word) << uvec4(24, 16, 8, 0)) >> 24); }

uvec2 pack_halves(vec4 v) { return uvec2(packHalf2x16(v.xy), packHalf2x16(v.zw)); }

vec4 unpack_halves(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }
