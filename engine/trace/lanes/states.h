// How a lane gets the state that a recurrent block has where the lane first runs it.
//
// A state is not addressed by position, so a lender keeps two things. At the first position where
// any borrower starts, it keeps a *snapshot* of its state. From there to the last such position, it
// keeps each row's record, which a borrower scans again. So runs that only share a prefix need no
// records, and a lane that lends nothing keeps one state however long it grows.
//
// A borrower must wait for the step after the one that writes a snapshot, and need not for records.
// So where the snapshot would spare less than a page of records, the lender keeps those instead.
#ifndef LT_TRACE_LANES_STATES_H
#define LT_TRACE_LANES_STATES_H

#include "trace/lanes/lanes.h"

// Sets each lane's `states` and counts its state pages, once every row has its `leave`.
void lt_plan_states(const lt_plan *plan);

// The lane's first position that has joined by a stage, or the lane's end.
int lt_lane_first_at(const lt_lane *lane, int stage);
// Whether the lane has the position, and runs the stage there.
bool lt_lane_runs(const lt_lane *lane, int position, int stage);
// The lane from whose snapshot a lane starts in a recurrent block's LT_STAGE_KEYS. The positions
// between come from records. With NULL, all the earlier positions do.
const lt_lane *lt_lane_snapshot_lender(const lt_lane *lane, int stage);

#endif
