// Sorting a vocabulary would take milliseconds. So a few vector passes close in on the mass of the
// token that is sought, and only the tokens that are then left get ordered.
#include <math.h>

#include "kernels.h"
#include "system.h"

enum { FEW_TOKENS = 1024 }; // ordering them costs about as much as another pass
enum { MOST_PASSES = 32 };
static const double LIGHTEST = 0x1p-101; // no mass lies between this and zero

// A token's mass is exp((logit - peak) / temperature), and its reach is that and the masses before it.
typedef struct {
    const Kernels *kernels;
    const float *logits; // NULL if penalties have changed them
    int count, padded; // the latter to whole runs
    float *masses;
    int32_t *ids;
    Weighing all;
} Row;

typedef struct {
    int id;
    double mass, reach;
} Found;

// The tokens whose masses lie above `low`, up to `high`, and the measures of those above each.
typedef struct {
    float low, high;
    double above_low, above_high;
} Bracket;

// Where a mass is thought to lie, as powers of two.
typedef struct {
    double middle, margin;
} Guess;

// Measures at both ends of a guess. The line through the two gives the next.
static Guess narrow(const Row *row, Measure measure, double aim, Guess guess, Bracket *b) {
    float bars[2] = {fmax(exp2(guess.middle - guess.margin), b->low), fmin(exp2(guess.middle + guess.margin), b->high)};
    double above[2];
    row->kernels->sum_above(row->masses, row->padded, measure, bars, above);
    for (int i = 0; i < 2; i++) {
        if (above[i] > aim) b->low = bars[i], b->above_low = above[i];
        if (above[1 - i] <= aim) b->high = bars[1 - i], b->above_high = above[1 - i];
    }
    double start = log2(bars[0]), width = log2(bars[1]) - start, share = (above[0] - aim) / (above[0] - above[1]);
    return (Guess){start + share * width, width * fmax(0.03, fmax(-share, share - 1) / 4)};
}

static Bracket close_in(const Row *row, Measure measure, double aim, int passes) {
    const Weighing all = row->all;
    Bracket b = {LIGHTEST, 1, row->count, 0};
    Guess guess = {NAN, NAN};
    if (measure == BY_MASS) {
        // All tokens no heavier than `low`, together, could not make up what lies past the aim.
        b = (Bracket){fmax((all.total - aim) / row->count / 2, LIGHTEST), 1, all.total, 0};
        // The masses' logarithms are taken for a bell curve.
        guess = (Guess){all.mean + all.spread * log(all.total / aim - 1) / 1.7, all.spread / 12};
    }
    for (int pass = 1; pass <= passes && row->count > FEW_TOKENS; pass++) {
        double start = log2(b.low), stop = log2(b.high), inside = b.above_low - b.above_high;
        double tokens = measure == BY_COUNT ? inside : inside / b.low; // at the most
        if (tokens <= FEW_TOKENS || stop - start < 1e-5) break; // equal masses never part
        // Thirds are slower than a good guess, but always gain.
        if (pass % 4 == 0 || !(start < guess.middle && guess.middle < stop))
            guess = (Guess){(start + stop) / 2, (stop - start) / 6};
        guess = narrow(row, measure, aim, guess, &b);
    }
    return b;
}

static double mass_above(const Row *row, float bar) {
    double above[2];
    row->kernels->sum_above(row->masses, row->padded, BY_MASS, (float[]){bar, bar}, above);
    return above[0];
}

// Logits that differ only in their last bits may have the same mass.
static bool comes_before(const Row *row, int id, int other) {
    if (row->masses[id] != row->masses[other]) return row->masses[id] > row->masses[other];
    return row->logits && row->logits[id] != row->logits[other] ? row->logits[id] > row->logits[other] : id < other;
}

// Moves the ids that come before the pivot to the front. Returns their number, and adds up their masses.
static int partition(const Row *row, int32_t *ids, int count, int pivot, double *mass) {
    int before = 0;
    for (int i = 0; i < count; i++) {
        int id = ids[i];
        bool is_before = comes_before(row, id, pivot);
        ids[i] = ids[before];
        ids[before] = id;
        before += is_before;
        *mass += row->masses[id] * is_before;
    }
    return before;
}

// The first token at which the tokens' masses, or their number, pass `aim`. Failing that, the last.
static Found first_past(const Row *row, Measure measure, double aim) {
    Bracket b = close_in(row, measure, aim, MOST_PASSES);
    int32_t *ids = row->ids;
    int count = row->kernels->collect_between(row->masses, row->padded, b.low, b.high, ids);
    if (!count) { // the aim lies past them all
        b = (Bracket){.low = LIGHTEST, .high = 1};
        count = row->kernels->collect_between(row->masses, row->padded, b.low, b.high, ids);
    }
    double passed = b.above_high, reach = measure == BY_MASS ? passed : mass_above(row, b.high);
    Found found = {.reach = reach};
    for (uint32_t chance = 1; count;) {
        chance = chance * 1664525 + 1013904223; // any fixed place would be the worst for some order
        int place = (int)((uint64_t)chance * count >> 32), pivot = ids[place];
        ids[place] = ids[--count];
        double mass = 0, own = row->masses[pivot];
        int before = partition(row, ids, count, pivot, &mass);
        if (before && passed + (measure == BY_MASS ? mass : before) > aim) {
            count = before;
            continue;
        }
        found = (Found){pivot, own, reach += mass + own};
        passed = measure == BY_MASS ? reach : passed + before + 1;
        if (passed > aim) break;
        ids += before, count -= before;
    }
    return found;
}

static int draw_among(const Row *row, const Drawing *d, double draw) {
    const bool has_last = d->top_k && d->top_k < row->count;
    const Found last = has_last ? first_past(row, BY_COUNT, d->top_k - 1) : (Found){.reach = row->all.total};
    const float too_light = nextafterf((float)d->min_p, 0);
    double kept = last.reach, aim = d->top_p * kept;
    if (d->min_p) kept = fmin(kept, mass_above(row, too_light));
    Found found = first_past(row, BY_MASS, draw * fmin(aim, kept));
    // Top-p keeps all of the token that reaches its aim. That one is light, so it often leaves the draw as it is.
    if (aim < kept && found.reach <= draw * (aim + found.mass) &&
        found.reach <= draw * (aim + close_in(row, BY_MASS, nextafter(aim, 0), 1).high)) {
        kept = fmin(kept, first_past(row, BY_MASS, nextafter(aim, 0)).reach);
        if (found.reach <= draw * kept) found = first_past(row, BY_MASS, draw * kept);
    }
    // Sums round, so the very highest draws can pass the kept tokens.
    bool is_kept = found.mass > too_light && !(has_last && comes_before(row, last.id, found.id));
    return is_kept ? found.id : first_past(row, BY_MASS, 0).id;
}

static void penalize(const Penalties *p, float *logits, int count) {
    for (int i = 0; i < p->touched_count; i++) {
        if (p->touched[i] >= count) continue;
        float *logit = logits + p->touched[i], changed[] = {*logit * p->factors[i], *logit / p->factors[i]};
        *logit = changed[*logit > 0] + p->added[i];
    }
    for (const int32_t *id = p->banned; id < p->banned + p->banned_count; id++)
        if (*id < count) logits[*id] = -INFINITY;
}

int dl_draw(const Kernels *kernels, const Drawing *d, const float *logits, const uint8_t *allowed, int count,
            double draw) {
    Row row = {kernels, d->penalties.touched_count ? NULL : logits, count, .padded = (int)round_up(count, MASS_RUN)};
    float *changed = row.masses = allocate(row.padded * (sizeof(float) + sizeof(int32_t)));
    if (!changed) return -1;
    row.ids = (int32_t *)(changed + row.padded);

    kernels->copy_allowed(logits, allowed, count, changed);
    if (d->penalties.touched_count) penalize(&d->penalties, changed, count);
    float peak = kernels->largest(changed, row.padded);
    if (peak == -INFINITY) { // not every token can go
        kernels->copy_allowed(logits, allowed, count, changed);
        peak = kernels->largest(changed, row.padded);
    }

    int token = 0;
    if (d->temperature && isfinite(peak)) {
        row.all = kernels->weigh(changed, row.padded, peak, (float)(LOG2_E / d->temperature));
        token = draw_among(&row, d, draw);
    } else {
        while (token < count - 1 && changed[token] != peak) token++;
    }
    release(row.masses);
    return token;
}
