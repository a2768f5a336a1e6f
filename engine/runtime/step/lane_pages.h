// A lane's pages of the cache, which it holds until nothing borrows from it, and the tables that
// say in which slot it finds each position. For the engine's thread.
#ifndef LT_RUNTIME_STEP_LANE_PAGES_H
#define LT_RUNTIME_STEP_LANE_PAGES_H

#include "runtime/core/job_state.h"

// Takes the lane's pages, from the prefix cache where it can, and makes its tables. The job must
// have room for the pages. Returns false if memory runs out.
bool lt_lane_take_pages(lt_lane_state *lane);
// Whether the prefix cache has spared the lane this row, or nothing needs it.
bool lt_lane_skips(const lt_lane_state *lane, int position);
// A block's slots, by position, in the back end's memory.
const int32_t *lt_lane_slots(const lt_lane_state *lane, int block);
// For a lane that will run no more rows.
void lt_lane_free_tables(lt_lane_state *lane);
// Gives the pages back. With `offer`, the prefix cache may keep some.
void lt_lane_give_back_pages(lt_lane_state *lane, bool offer);

#endif
