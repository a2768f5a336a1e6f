// What a plan's lanes will cost the engine that all requests share: memory between steps, and time
// inside one.
#ifndef LT_TRACE_LANES_COST_H
#define LT_TRACE_LANES_COST_H

#include "trace/lanes/lanes.h"

// Sets the plan's `least_held` and `usual_held`, and each run's `kept_bytes`, after lt_find_needs.
lt_code lt_count_held(lt_plan *plan, lt_error *err);
// Refuses lanes that would hold too much, or whose edits would hold up a step.
lt_code lt_check_lane_cost(const lt_plan *plan, lt_error *err);

#endif
