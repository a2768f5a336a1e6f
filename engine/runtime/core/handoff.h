// Where other threads meet the engine's: they leave it new jobs and wake it, and it leaves them its
// statistics.
#ifndef LT_RUNTIME_CORE_HANDOFF_H
#define LT_RUNTIME_CORE_HANDOFF_H

#include "runtime/core/job_state.h"

void lt_handoff_open(lt_engine *engine);
void lt_handoff_close(lt_engine *engine);

// These four are for any thread. The first three wake the engine's.
void lt_handoff_signal(lt_engine *engine);
void lt_handoff_post_job(lt_job *job);
void lt_handoff_ask_to_close(lt_engine *engine);
lt_engine_stats lt_handoff_read_stats(lt_engine *engine);

// Takes the jobs that were posted, the newest first. With `idle`, it sleeps until there has been a
// signal. Returns false once the engine is to close.
bool lt_handoff_take_jobs(lt_engine *engine, bool idle, lt_job **jobs);
// Replaces the statistics, except for the count of jobs, which goes down by `jobs_ended`.
void lt_handoff_publish(lt_engine *engine, lt_engine_stats stats, int jobs_ended);

#endif
