// A lane's state pages, which it holds until nothing borrows from it. trace/lanes/states.h says
// what they are for. For the engine's thread.
#ifndef LT_RUNTIME_STEP_LANE_STATES_H
#define LT_RUNTIME_STEP_LANE_STATES_H

#include "runtime/core/job_state.h"

// Takes the lane's pages, and makes its `record_slots`. The job must have room for the pages.
// Returns false if memory runs out.
bool lt_lane_take_states(lt_lane_state *lane);
void lt_lane_give_back_states(lt_lane_state *lane);

// The lane's plan must have such a page.
static inline int32_t lt_lane_own_state(const lt_lane_state *lane) {
    return lane->state_pages[0];
}

static inline int32_t lt_lane_snapshot(const lt_lane_state *lane) {
    return lane->state_pages[lane->plan->states.has_own];
}

#endif
