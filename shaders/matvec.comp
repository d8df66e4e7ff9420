#version 450
// Weights times a few rows. An invocation owns one weight row and one slice of its columns, so
// neighbours read neighbouring weights and the same activations, whatever the subgroup size.
#extension GL_GOOGLE_include_directive : require
#ifdef INT8_OPERAND
#extension GL_EXT_integer_dot_product : require
#endif
layout(local_size_x_id = 0) in;
#include "common.glsl"
#include "formats.glsl"
#include "operand.glsl"
#include "product.glsl"

layout(constant_id = 8) const uint RUN = 1;  // adjacent units in flight; divides the row's units

const uint SLICES = gl_WorkGroupSize.x / TILE_ROWS;
const uint TILES = GATED ? 2 : 1;

shared float slice_sums[SLICES * BATCH * TILES * TILE_ROWS];
shared float slice_squares[SLICES * BATCH];

uint inputs[BATCH];
float sums[BATCH * TILES];
float squares[BATCH];

#ifdef INT8_OPERAND
const uint UNIT_SIZE = INT8_UNIT_SIZE;

int dot_bytes(uvec4 a, uvec4 b, int total) {
    [[unroll]] for (uint i = 0; i < 4; i++) total += dotPacked4x8EXT(int(a[i]), int(b[i]));
    return total;
}

void multiply(Fetched fetched[TILES], Unit decoded[TILES], uint unit) {
    [[unroll]] for (uint b = 0; b < BATCH; b++) {
        const uint at = inputs[b] + unit * UNIT_SIZE;
        const uvec4 early = operand[at], late = operand[at + 1];
        const vec4 summary = uintBitsToFloat(operand[at + 2]);
        squares[b] += summary.z;
        [[unroll]] for (uint t = 0; t < TILES; t++) {
            const Unit u = decoded[t];
            const vec2 offset = HAS_MINIMUM ? u.minimum : -float(ZERO) * u.scale;
            const int first = dot_bytes(u.codes[0], early, 0);
            const int second = dot_bytes(u.codes[1], late, SCALE_PER_HALF ? 0 : first);
            const float scaled =
                SCALE_PER_HALF ? dot(u.scale, vec2(first, second)) : u.scale.x * float(second);
            sums[b * TILES + t] += summary.x * scaled;
            if (!SIGNED_CODES) sums[b * TILES + t] += dot(offset, summary.yw);
        }
    }
}
#else
const uint UNIT_SIZE = FLOAT_UNIT_SIZE;

void multiply(Fetched fetched[TILES], Unit decoded[TILES], uint unit) {
    [[unroll]] for (uint quad = 0; quad < UNIT / 4; quad++) {
        vec4 weights[TILES];
        [[unroll]] for (uint t = 0; t < TILES; t++) {
            weights[t] = weight_quad(fetched[t], decoded[t], quad);
        }
        [[unroll]] for (uint b = 0; b < BATCH; b++) {
            const vec4 x = uintBitsToFloat(operand[inputs[b] + unit * UNIT_SIZE + quad]);
            [[unroll]] for (uint t = 0; t < TILES; t++) sums[b * TILES + t] += dot(weights[t], x);
        }
    }
    [[unroll]] for (uint b = 0; b < BATCH; b++) {
        squares[b] += uintBitsToFloat(operand[inputs[b] + unit * UNIT_SIZE + 8].z);
    }
}
#endif

void sum_slice(Batch batch, uint lane, uint slice) {
    [[unroll]] for (uint b = 0; b < BATCH; b++) {
        inputs[b] = operand_row(batch, b) * units * UNIT_SIZE;
        squares[b] = 0.0;
    }
    [[unroll]] for (uint i = 0; i < BATCH * TILES; i++) sums[i] = 0.0;

    [[dont_unroll]] for (uint run = slice; run < units / RUN; run += SLICES) {
        Fetched fetched[RUN][TILES];
        [[unroll]] for (uint r = 0; r < RUN; r++) {
            [[unroll]] for (uint t = 0; t < TILES; t++) {
                const uint start = tile_start(batch, gl_WorkGroupID.y * TILES + t);
                fetched[r][t] = fetch(start, lane, run * RUN + r);
            }
        }
        [[unroll]] for (uint r = 0; r < RUN; r++) {
            Unit decoded[TILES];
            [[unroll]] for (uint t = 0; t < TILES; t++) {
                decoded[t] = decode(fetched[r][t], lane, run * RUN + r);
            }
            multiply(fetched[r], decoded, run * RUN + r);
        }
    }

    [[unroll]] for (uint i = 0; i < BATCH * TILES; i++) {
        slice_sums[(slice * BATCH * TILES + i) * TILE_ROWS + lane] = sums[i];
    }
    if (lane == 0) {
        [[unroll]] for (uint b = 0; b < BATCH; b++) slice_squares[slice * BATCH + b] = squares[b];
    }
}

float join_slices(uint slot, uint lane) {
    vec3 total = vec3(0.0);  // of the first tile, the last tile and the squares
    [[unroll]] for (uint slice = 0; slice < SLICES; slice++) {
        const uint at = slice * BATCH + slot;
        total.x += slice_sums[at * TILES * TILE_ROWS + lane];
        total.y += slice_sums[(at * TILES + TILES - 1) * TILE_ROWS + lane];
        total.z += slice_squares[at];
    }
    if (inverse_width != 0.0) total.xy *= inversesqrt(total.z * inverse_width + eps);
    return GATED ? activate(total.x) * total.y : total.x;
}

void main() {
    const uint lane = gl_LocalInvocationIndex % TILE_ROWS;
    const uint slice = gl_LocalInvocationIndex / TILE_ROWS;
    const Batch batch = find_batch(gl_WorkGroupID.x);
    if (batch.count == 0) return;
    prepare_code_table();

    // Asked for now, these have arrived by the time they are needed.
    const uint channel = gl_WorkGroupID.y * TILE_ROWS + lane;
    const uint column = first_column + min(channel, channels - 1);
    const float addend = vector_value(bias, column, 0.0);
    const float norm_weight = vector_value(next_norm, column, 1.0);

    sum_slice(batch, lane, slice);

    [[dont_unroll]] for (uint first_slot = 0; first_slot < BATCH; first_slot += SLICES) {
        const uint slot = first_slot + slice;
        const bool live = slot < batch.count, stores = live && channel < channels;
        const uint row = live ? result_row(batch, slot) : 0, at = row * result_width + column;
        const float previous = stores && mode != STORE ? result[at] : 0.0;
        barrier();
        float value = 0.0;
        if (stores) {
            value = combined(join_slices(slot, lane) + addend, previous);
            result[at] = value;
        }
        if (next_kind != NO_OPERAND) {
            const uint unit = row * ((result_width + UNIT - 1) / UNIT) + column / UNIT;
            write_operand(next_kind, live ? unit : NONE, value, norm_weight);
        }
    }
}
