// A run's stop_when, which is judged after each step that gives the run a token. For the engine's
// thread.
#ifndef LT_RUNTIME_RESULTS_CONDITIONS_H
#define LT_RUNTIME_RESULTS_CONDITIONS_H

#include "runtime/core/job_state.h"

// Whether a lane that has just taken its tokens has a condition to judge.
bool lt_lane_has_condition(const lt_lane_state *lane);
// Ends the runs whose conditions hold, and fails the lanes of those that cannot be worked out. It
// waits for the device once.
void lt_conditions_judge(lt_engine *engine, lt_lane_state *const *lanes, int count);
void lt_condition_close(lt_lane_state *lane);

#endif
