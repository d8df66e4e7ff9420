#version 450
// A float matrix of few rows, such as a router, times a row that is not packed. Whole tiles would
// leave most cores idle, so a workgroup takes two weight rows, and each invocation a piece of both.
#extension GL_GOOGLE_include_directive : require
layout(local_size_x_id = 0) in;
#include "common.glsl"
#include "formats.glsl"
#include "product.glsl"

layout(constant_id = 8) const uint WIDTH = 32;

layout(binding = 4) readonly buffer Source { float source[]; };

const uint THREADS = gl_WorkGroupSize.x, JOINERS = 16;
const uint PIECE_QUADS = UNIT / 4 / WIDE_PIECES, PIECES = (WIDTH + UNIT - 1) / UNIT * WIDE_PIECES;
const uint TURNS = (PIECES + THREADS - 1) / THREADS;

shared vec4 partials[THREADS];  // the two sums, and that of the squares

vec3 sum_piece(uint row, uint first_channel, uint piece) {
    const uint at = tile_start(Batch(0, 0, 0), first_channel / TILE_ROWS) + first_channel % TILE_ROWS;
    Fetched pair[2];
    [[unroll]] for (uint i = 0; i < 2; i++) {
        pair[i].wide[0] = weight_pieces[at + min(piece, PIECES - 1) * TILE_ROWS + i];
    }
    vec3 total = vec3(0.0);
    [[unroll]] for (uint quad = 0; quad < PIECE_QUADS; quad++) {
        vec4 x, normed;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            const uint column = 4 * (piece * PIECE_QUADS + quad) + i, within = min(column, WIDTH - 1);
            const float loaded = source[row * WIDTH + within];
            x[i] = column < WIDTH ? loaded : 0.0;
            normed[i] = x[i] * vector_value(norm, within, 1.0);
        }
        Unit unused;
        [[unroll]] for (uint i = 0; i < 2; i++) total[i] += dot(weight_quad(pair[i], unused, quad), normed);
        total.z += dot(x, x);
    }
    return total;
}

void main() {
    const uint thread = gl_LocalInvocationIndex, row = gl_WorkGroupID.x;
    const uint channel = min(2 * gl_WorkGroupID.y + thread % 2, channels - 1);
    const Batch batch = Batch(0, row, 1);
    const vec2 biases = biases_of(batch, channel);
    vec3 total = vec3(0.0);
    [[unroll]] for (uint turn = 0; turn < TURNS; turn++) {
        total += sum_piece(row, 2 * gl_WorkGroupID.y, turn * THREADS + thread);
    }
    partials[thread].xyz = total;
    barrier();
    if (thread < JOINERS) {
        [[unroll]] for (uint i = JOINERS; i < THREADS; i += JOINERS) total += partials[thread + i].xyz;
        partials[thread].xyz = total;
    }
    barrier();
    if (thread >= 2 || 2 * gl_WorkGroupID.y + thread >= channels) return;
    total = vec3(0.0);
    [[unroll]] for (uint i = 0; i < JOINERS; i++) total += partials[i].xyz;
    const float scale = inverse_width == 0.0 ? 1.0 : inversesqrt(total.z * inverse_width + eps);
    const uint at = row * result_width + result_column(batch, channel);
    result[at] = finished(vec2(scale * (thread == 0 ? total.x : total.y)), biases, mode == STORE ? 0.0 : result[at]);
}
