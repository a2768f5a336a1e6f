// What a plan's lanes will cost the engine that all requests share: memory between steps, and time
// inside one.
#ifndef LT_TRACE_LANES_COST_H
#define LT_TRACE_LANES_COST_H

#include "trace/lanes/lanes.h"

// Sets the plan's `least_held` and `usual_held`, and each run's `kept_bytes`, after lt_find_needs.
lt_code lt_count_held(lt_plan *plan, lt_error *err);
// Refuses lanes that would hold too much, or whose edits would hold up a step.
lt_code lt_check_lane_cost(const lt_plan *plan, lt_error *err);
// A lane that starts after position 0 works out its recurrent states from the earlier positions'
// records. This adds that work to its rows' `effort`, so that a step takes only so many such lanes.
// It is never a reason to refuse, so it comes after lt_check_lane_cost.
void lt_count_rescans(lt_plan *plan);

#endif
