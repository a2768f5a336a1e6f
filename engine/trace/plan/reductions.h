// Results that are combined over a request's runs. Planning finds which belong together.
#ifndef LT_TRACE_PLAN_REDUCTIONS_H
#define LT_TRACE_PLAN_REDUCTIONS_H

#include "trace/plan/plan.h"

// What top-k holds of each hit, and sends as a result of its own.
enum { LT_HIT_VALUE, LT_HIT_RUN, LT_HIT_POSITION, LT_HIT_PARTS };

// The results of one name and path, in all the runs that have them.
typedef struct lt_reduction_plan {
    int index; // among the plan's
    const char *path;
    const char *name, *hit_names[LT_HIT_PARTS];
    lt_reduction_spec how;
    lt_dtype dtype;    // of floats on the wire
    lt_tensor row;     // its shape
    int64_t most_rows; // if no run stops early
    LT_LIST(int) runs; // rising
} lt_reduction_plan;

// One result of one run, as a part of its reduction.
typedef struct lt_contribution {
    const lt_reduction_plan *reduction;
    int run_index;            // among the reduction's runs
    const lt_pick *positions; // of its rows, for top-k; NULL where they have none
    bool lacks_first_rows;    // if it has fewer rows than positions, the first are missing
} lt_contribution;

// Makes the plan's reductions from its runs' captures, and refuses those that disagree or are too
// large.
lt_code lt_plan_reductions(lt_plan *plan, lt_arena *scratch, lt_error *err);

// The shape of a result without its token axis, which may be LT_ABSENT_AXIS.
lt_tensor lt_row_shape(const lt_tensor *result, int token_axis);

#endif
