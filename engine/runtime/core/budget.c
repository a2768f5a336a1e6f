#include "runtime/core/budget.h"

#include "base/util.h"

#include <stdbool.h>

// In hundredths. The rest is slack, for stacks, the kernels' scratch and what malloc keeps.
enum { SHARED_OUT = 92 };
// An operator who raises one limit out of reach does not mean to starve the others.
enum { LEAST_LEFT_FRACTION = 4 };

typedef struct {
    int64_t *bytes, most;
    int weight, copies;
} part;

static int64_t cost_of(const part *p) {
    return lt_times(lt_max(0, *p->bytes), p->copies);
}

// Of each part that is still open.
static int64_t bytes_per_weight(const part *parts, int count, int64_t left) {
    int64_t weights = 0;
    for (int i = 0; i < count; i++)
        weights += *parts[i].bytes ? 0 : parts[i].weight * parts[i].copies;
    return lt_max(1, left / lt_max(1, weights));
}

lt_budget lt_budget_divide(int64_t bytes, lt_budget given, lt_budget most) {
    const part parts[] = {
        {&given.admitted, most.admitted, 7, LT_COPIES_OF_ADMITTED},
        {&given.cache, most.cache, 24, 1},
        {&given.operands, most.operands, 6, 1},
        {&given.total_held, most.total_held, 6, 1},
        {&given.held, most.held, 14, 1},
        {&given.expression, most.expression, 14, 1},
        {&given.step, most.step, 8, 1},
    };
    int64_t left = bytes / 100 * SHARED_OUT;
    const int64_t least_left = left / LEAST_LEFT_FRACTION;
    for (int i = 0; i < LT_COUNT(parts); i++)
        left = lt_max(least_left, left - cost_of(&parts[i]));
    for (bool capped = true; capped;) {
        const int64_t unit = bytes_per_weight(parts, LT_COUNT(parts), left);
        capped = false;
        for (const part *p = parts; p < parts + LT_COUNT(parts); p++)
            if (!*p->bytes && p->most && p->most <= unit * p->weight) {
                *p->bytes = p->most;
                left -= cost_of(p);
                capped = true;
            }
    }
    const int64_t unit = bytes_per_weight(parts, LT_COUNT(parts), left);
    for (const part *p = parts; p < parts + LT_COUNT(parts); p++)
        *p->bytes = *p->bytes ? lt_max(0, *p->bytes) : unit * p->weight;
    return given;
}
