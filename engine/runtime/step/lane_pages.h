// A lane's key pages, which it holds until nothing borrows from it. For the engine's thread.
#ifndef LT_RUNTIME_STEP_LANE_PAGES_H
#define LT_RUNTIME_STEP_LANE_PAGES_H

#include "runtime/core/job_state.h"

// Takes the lane's pages, from the prefix cache where it can, and makes its `key_slots`. The job
// must have room for the pages. Returns false if memory runs out.
bool lt_lane_take_pages(lt_lane_state *lane);
// Whether the prefix cache has spared the lane this row, or nothing needs it.
bool lt_lane_skips(const lt_lane_state *lane, int position);
// Gives the pages back. With `offer`, the prefix cache may keep some.
void lt_lane_give_back_pages(lt_lane_state *lane, bool offer);

#endif
