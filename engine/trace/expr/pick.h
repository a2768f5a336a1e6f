// What an index takes from one axis.
#ifndef LT_TRACE_EXPR_PICK_H
#define LT_TRACE_EXPR_PICK_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t start, step, count;
    const int32_t *list; // if set, stands in for `start` and `step`; borrowed
    bool dropped;        // it was an integer, so the axis goes
} lt_pick;

// start:stop:step as it was written.
typedef struct {
    int64_t start, stop, step;
    bool has_start, has_stop;
} lt_bounds;

// Clips a slice to an axis of `size`. Negative bounds count back from `end`.
lt_pick lt_pick_slice(lt_bounds bounds, int64_t size, int64_t end);
// Evenly spaced indices come out as a slice.
lt_pick lt_pick_list(const int32_t *list, int64_t count);

static inline int64_t lt_pick_at(const lt_pick *pick, int64_t i) {
    return pick->list ? pick->list[i] : pick->start + i * pick->step;
}

bool lt_pick_rises(const lt_pick *pick);
// Whether both take the same indices in the same order.
bool lt_pick_equal(const lt_pick *a, const lt_pick *b);

// For a rising pick: how many of its indices are below `index`, and whether it has that index.
int64_t lt_pick_below(const lt_pick *pick, int64_t index);
bool lt_pick_has(const lt_pick *pick, int64_t index);

#endif
