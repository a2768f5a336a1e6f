// A run's tokens: how each is sampled, and what becomes of it. For the engine's thread.
#ifndef LT_RUNTIME_RESULTS_GENERATION_H
#define LT_RUNTIME_RESULTS_GENERATION_H

#include "runtime/core/job_state.h"

// Gives each run its tokens and its seed. For the thread that prepares the job.
lt_code lt_generation_prepare(lt_job *job, lt_error *err);
// How the token after a position is chosen.
lt_sampling lt_run_sampling(const lt_run_state *run, int position);
// Takes the token that follows a position. Returns whether the run goes on.
bool lt_run_take_token(lt_lane_state *lane, int position, int32_t token, float logprob);
void lt_generation_close(lt_job *job);

#endif
