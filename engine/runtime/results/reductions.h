// Combines captures over a job's runs, in the back end's memory. For the engine's thread.
//
// A run folds its rows in order. Runs are then joined in pairs, the pairs in pairs, and so on, by
// their order in the request. That tree fixes every rounding and tie whichever run ends first, a
// slow run holds up only the few joins above it, and a sum's error grows with the tree's depth.
#ifndef LT_RUNTIME_REDUCTIONS_H
#define LT_RUNTIME_REDUCTIONS_H

#include "runtime/core/job_state.h"
#include "trace/plan/reductions.h"

// For the thread that prepares the job.
lt_code lt_reductions_prepare(lt_job *job, lt_error *err);
// Takes a result, or its rows from `begin` on. A failure is left in the engine's context.
void lt_reductions_add(lt_job *job, const lt_contribution *to, int token_axis, lt_tensor value,
                       int64_t begin);
// The run has no more to add.
void lt_reductions_end_run(lt_job *job, const lt_run_state *run);
// Sends the results, once every run's outcome is certain and as far as the job's user has room.
void lt_reductions_send(lt_job *job);
void lt_reductions_close(lt_job *job);

#endif
