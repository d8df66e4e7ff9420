// Token ids are dealt out to 256 lists. Each keeps its best few, and its share of the softmax sum.

layout(constant_id = 1) const uint KEPT = 4;

const uint LISTS = 256;
#define MINUS_INFINITY uintBitsToFloat(0xFF800000u)

struct Token {
    float logit;
    uint id;
};

bool beats(Token a, Token b) { return a.logit > b.logit || (a.logit == b.logit && a.id < b.id); }
