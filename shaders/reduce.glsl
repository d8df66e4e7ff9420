// Joins one value from each invocation. The workgroup's size is a multiple of 16.

shared vec2 reduced[gl_WorkGroupSize.x];

vec2 join(vec2 a, vec2 b) { return vec2(a.x + b.x, max(a.y, b.y)); }

// The sum of x and the maximum of y. Call it once.
vec2 sum_and_max(vec2 own) {
    const uint thread = gl_LocalInvocationIndex;
    reduced[thread] = own;
    barrier();
    if (thread < 16) {
        for (uint i = thread + 16; i < gl_WorkGroupSize.x; i += 16) own = join(own, reduced[i]);
        reduced[thread] = own;
    }
    barrier();
    vec2 total = reduced[0];
    for (uint i = 1; i < 16; i++) total = join(total, reduced[i]);
    return total;
}
