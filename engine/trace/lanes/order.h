// The order in which a request's runs start. Private to planning.
#ifndef LT_TRACE_LANES_ORDER_H
#define LT_TRACE_LANES_ORDER_H

#include "trace/plan/plan.h"

// Sets the plan's `order` and each run's `is_read`, or refuses a cycle. Runs keep the request's
// order, except that one goes before those whose edits read it and, if it can, whose captures do.
lt_code lt_order_runs(lt_plan *plan, lt_arena *scratch, lt_error *err);

#endif
