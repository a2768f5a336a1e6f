// A job's gradient passes. It works on one batch of them at a time, between steps and for a slice
// of time, so that it holds one tape, and other requests go on. What a slice leaves undone waits in
// a queue. For the engine's thread.
#ifndef LT_RUNTIME_RESULTS_GRADIENTS_H
#define LT_RUNTIME_RESULTS_GRADIENTS_H

#include "runtime/results/readers.h"

// Returns false if memory runs out. Close the passes either way.
bool lt_run_open_passes(lt_job *job, lt_run_state *run);
void lt_run_close_passes(lt_run_state *run);
// Whether the run's edits read gradients that are not there: not yet, or no longer.
bool lt_run_awaits_gradients(const lt_run_state *run);
// Works on the job's passes until about `slice_ends`. Returns whether that leaves more to do with
// the rows that exist, for the passes or for the captures that read them.
bool lt_job_differentiate(lt_job *job, double slice_ends);

// lt_reader_ready and lt_reader_read, for a gradient.
lt_rows_ready lt_reader_gradient_ready(const lt_reader *reader, const lt_read *read, int64_t begin,
                                       int64_t end);
lt_tensor lt_reader_gradient(const lt_reader *reader, lt_context *ctx, const lt_read *read,
                             int64_t begin, int64_t end);

#endif
