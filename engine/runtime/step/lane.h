// A lane's life, from its start until nothing borrows from it. For the engine's thread.
#ifndef LT_RUNTIME_STEP_LANE_H
#define LT_RUNTIME_STEP_LANE_H

#include "runtime/core/job_state.h"

// For the thread that prepares the job.
lt_code lt_lanes_prepare(lt_job *job, lt_error *err);
// Starts the job's next lane, and gives it. The job must have room for that lane's pages.
lt_lane_state *lt_lane_start_next(lt_job *job);
// The step at hand is to have the lane's positions from `next` up to this one.
void lt_lane_plan_up_to(lt_lane_state *lane, int position);
// Those positions have run.
void lt_lane_advance(lt_lane_state *lane);
// Ends a running lane, as failed if it has a failure, and releases what nothing else needs.
void lt_lane_end(lt_lane_state *lane);

// Ends the lanes that were asked to stop, unless they have rows in the step at hand.
void lt_lanes_end_stopped(lt_job *job);
// Takes the lanes that have ended out of the job's list of running ones.
void lt_lanes_forget_ended(lt_job *job);
// Releases every lane of a job that is ending.
void lt_lanes_close(lt_job *job);

#endif
