// Decides which passes a run needs, which parts of the model each replays, and what it works from.
#ifndef LT_TRACE_GRADIENT_PLANNER_H
#define LT_TRACE_GRADIENT_PLANNER_H

#include "trace/plan/gradient.h"

// Gives each run its passes, once all are compiled, and holds their cost against the limits.
lt_code lt_plan_gradients(lt_plan *plan, lt_arena *scratch, lt_error *err);

#endif
