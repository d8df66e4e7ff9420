// Writes the operand of a matvec, so that the kernel before it can do so on its way out.
//
// A unit is 32 floats or 32 int8s, already multiplied by the norm's weights, and then a summary:
// (int8 scale, sum of the first 16, sum of squares before the norm, sum of the last 16). The reader
// adds up the squares as it goes, and finishes the norm with one multiplication.

const uint NO_OPERAND = 0, FLOAT_OPERAND = 1, INT8_CODES = 2;
const uint FLOAT_UNIT_SIZE = 9, INT8_UNIT_SIZE = 3;  // in uvec4s

layout(binding = 3) writeonly buffer NextOperand { uint next_words[]; };

shared vec2 staged[gl_WorkGroupSize.x];

// The whole workgroup calls this. Each run of 32 invocations brings one unit, or the unit NONE.
void write_operand(uint kind, uint unit, float value, float norm_weight) {
    const uint lane = gl_LocalInvocationIndex % UNIT, first = gl_LocalInvocationIndex - lane;
    const uint size = kind == FLOAT_OPERAND ? FLOAT_UNIT_SIZE : INT8_UNIT_SIZE;
    const uint start = 4 * size * unit, summary = start + 4 * (size - 1);
    staged[first + lane] = vec2(value * norm_weight, value * value);
    barrier();
    if (unit == NONE) return;
    if (kind == FLOAT_OPERAND) next_words[start + lane] = floatBitsToUint(value * norm_weight);
    if (lane >= 2) return;

    float peak = 0.0, squares = 0.0;
    [[unroll]] for (uint i = 0; i < UNIT; i++) {
        peak = max(peak, abs(staged[first + i].x));
        squares += staged[first + i].y;
    }
    // max() drops a NaN and int8 cannot hold one, so the scale carries it on.
    const float scale = isnan(squares) ? squares : max(peak / 127.0, 1e-30);
    next_words[summary + 2 * lane] = floatBitsToUint(lane == 0 ? scale : squares);
    if (kind == FLOAT_OPERAND) return;

    const float inverse = 1.0 / scale;
    vec4 total = vec4(0.0);
    [[unroll]] for (uint word = 0; word < 4; word++) {
        const uint at = first + 16 * lane + 4 * word;
        const vec4 values = vec4(staged[at].x, staged[at + 1].x, staged[at + 2].x, staged[at + 3].x);
        const vec4 codes = roundEven(values * inverse);
        next_words[start + 4 * lane + word] = pack_bytes(ivec4(codes));
        total += codes;
    }
    next_words[summary + 2 * lane + 1] = floatBitsToUint(sum(total) * scale);
}
