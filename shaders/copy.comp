#version 450
// Copies rows, or gathers those that the step lists.
#extension GL_GOOGLE_include_directive : require
layout(local_size_x_id = 0) in;
#include "common.glsl"

layout(binding = 2) readonly buffer Source { uint source[]; };
layout(binding = 3) writeonly buffer Result { uint result[]; };

layout(push_constant) uniform Arguments {
    uint width;
    uint list_at;
};

void main() {
    const uint column = gl_GlobalInvocationID.x, row = gl_WorkGroupID.y;
    const uint source_row = list_at == NONE ? row : step_words[list_at + row];
    if (column < width) result[row * width + column] = source[source_row * width + column];
}
