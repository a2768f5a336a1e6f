// Notes what has gone wrong, with a lane, a run, a whole job or the engine. Whoever owns the thing
// that failed ends it later. For the engine's thread.
#ifndef LT_RUNTIME_CORE_FAILURE_H
#define LT_RUNTIME_CORE_FAILURE_H

#include "runtime/core/job_state.h"

// The back end is lost, so every job will end.
void lt_engine_note_lost(lt_engine *engine, const lt_error *why);

// The whole request will end with the first such failure. LT_INTERNAL means a lost back end.
void lt_job_fail(lt_job *job, const lt_error *failure);
void lt_job_fail_memory(lt_job *job);
// Moves a failure out of the engine's context and into the job. Returns whether there was none.
bool lt_job_check(lt_job *job);

// A run and a lane each keep their first failure. A lack of memory, or a lost back end, fails the
// whole job instead.
void lt_run_note_failure(lt_job *job, lt_run_state *run, const lt_error *failure);
void lt_lane_note_failure(lt_lane_state *lane, const lt_error *failure);
void lt_lane_note_source_failure(lt_lane_state *lane, const lt_lane_state *source);
// A kernel found fault with a result of the run. That replaces any failure that was noted since.
void lt_run_note_fault(lt_job *job, lt_run_state *run, const lt_error *fault);
// These two pass on the failure of the run's own lane, and those of the lanes that it reads in
// the same step: its lenders and followers.
void lt_run_take_lane_failure(const lt_job *job, lt_run_state *run);
void lt_lane_take_lender_failure(lt_lane_state *lane);
// The lane will end once it has no rows in a step; as failed, if `failure` is a run's and not NULL.
void lt_lane_ask_to_stop(lt_lane_state *lane, char *failure);

#endif
