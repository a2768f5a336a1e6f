// A run's results. Captures are evaluated between steps, all of a job's together, so that those
// which multiply by one matrix read it once. For the engine's thread.
#ifndef LT_RUNTIME_RESULTS_CAPTURES_H
#define LT_RUNTIME_RESULTS_CAPTURES_H

#include "runtime/core/job_state.h"

// A caller's captures and gradients give way to the next step after this long.
#define LT_SLICE_SECONDS 0.05

// For the thread that prepares the job.
void lt_captures_prepare(lt_job *job);
// Opens a run whose own lane is starting.
void lt_run_open(lt_job *job, lt_run_state *run);
// Sends what the open runs' rows now allow, and finishes the runs that are done. Returns whether it
// finished any, or needs another turn.
bool lt_job_serve(lt_job *job);
// Leaves that to a later turn. The job gets no rows meanwhile.
void lt_job_defer(lt_job *job);
// Sends a dry run's events, as far as the job's user has room for them.
void lt_job_describe(lt_job *job);
void lt_job_close_runs(lt_job *job);

#endif
