#version 450
// Adds up the chosen experts' outputs, by their weights.
#extension GL_GOOGLE_include_directive : require
layout(local_size_x_id = 0) in;
#include "common.glsl"
#include "operand.glsl"

layout(binding = 2) readonly buffer Source { float source[]; };
layout(binding = 4) readonly buffer Routes { uvec2 routes[]; };
layout(binding = 5) buffer Result { float result[]; };

layout(push_constant) uniform Arguments {
    uint width;
    uint choices;
    uint accumulate;
    uint next_kind;
    uint next_norm;
};

void main() {
    const uint column = gl_GlobalInvocationID.x, row = gl_WorkGroupID.y;
    const float norm_weight = vector_value(next_norm, min(column, width - 1), 1.0);
    float value = 0.0;
    if (column < width) {
        for (uint i = row * choices; i < (row + 1) * choices; i++) {
            value += uintBitsToFloat(routes[i].y) * source[i * width + column];
        }
        if (accumulate != 0) value += result[row * width + column];
        result[row * width + column] = value;
    }
    if (next_kind == NO_OPERAND) return;
    const uint units = (width + UNIT - 1) / UNIT;
    const uint unit = column / UNIT < units ? row * units + column / UNIT : NONE;
    write_operand(next_kind, unit, value, norm_weight);
}
