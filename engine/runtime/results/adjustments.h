// The tokens whose logits a run's penalties and biases change. For the engine's thread, once the
// job has started.
#ifndef LT_RUNTIME_RESULTS_ADJUSTMENTS_H
#define LT_RUNTIME_RESULTS_ADJUSTMENTS_H

#include "runtime/core/job_state.h"

// Lists those of the biases, the prompt and the forced tokens, with room for the sampled ones.
lt_code lt_adjustments_prepare(lt_job *job, lt_run_state *run, lt_error *err);
void lt_adjustments_count_sampled(lt_run_state *run, int32_t token);

#endif
