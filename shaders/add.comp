#version 450
// result += norm(source + bias), a row to a workgroup.
#extension GL_GOOGLE_include_directive : require
layout(local_size_x_id = 0) in;
#include "common.glsl"
#include "reduce.glsl"

layout(binding = 2) readonly buffer Source { float source[]; };
layout(binding = 3) buffer Result { float result[]; };

layout(push_constant) uniform Arguments {
    uint width;
    uint bias;
    uint norm;
    float eps;
};

float biased(uint column) {
    return source[gl_WorkGroupID.x * width + column] + vector_value(bias, column, 0.0);
}

void main() {
    float squares = 0.0;
    for (uint column = gl_LocalInvocationIndex; column < width; column += gl_WorkGroupSize.x) {
        squares += biased(column) * biased(column);
    }
    const float scale = inversesqrt(sum_and_max(vec2(squares)).x / float(width) + eps);
    for (uint column = gl_LocalInvocationIndex; column < width; column += gl_WorkGroupSize.x) {
        result[gl_WorkGroupID.x * width + column] +=
            biased(column) * scale * vector_value(norm, column, 1.0);
    }
}
