// Events, on their way from the engine's thread to a job's user. They wait here until their data
// has left the device. For the engine's thread, except where a comment says otherwise.
#ifndef LT_RUNTIME_CORE_OUTBOX_H
#define LT_RUNTIME_CORE_OUTBOX_H

#include "runtime/core/job_state.h"

// These three are for the thread that prepares, starts or frees the job.
lt_code lt_outbox_prepare(lt_job *job, lt_error *err);
void lt_outbox_connect(lt_job *job, void (*wake)(void *user), void *user);
void lt_outbox_free(lt_job *job);

// These two are for the job's user; see lt_job_next and lt_job_drop.
lt_event *lt_outbox_next(lt_job *job);
void lt_outbox_drop(lt_job *job, lt_event *event);

// Whether the job must wait for its user, or for everybody's, to drop events.
bool lt_job_is_paused(const lt_job *job);

// Adds an event, with room after it for `bytes`. If it gives NULL, the job has failed.
lt_event *lt_outbox_add(lt_job *job, lt_event_kind kind, const lt_run_state *run, size_t bytes,
                        void **room);
// Withholds a value if `faults` turns out to be set.
void lt_outbox_guard(lt_job *job, lt_event *value, const lt_tensor *faults);
// Fails the run if `faults` turns out to be set, for a result that the run does not send.
void lt_outbox_watch(lt_job *job, const lt_run_state *run, const char *name,
                     const lt_tensor *faults);
// Hands the pending events to the job's user. Their downloads must have arrived.
void lt_outbox_deliver(lt_job *job);
// Drops any that are left and gives the last event, after which the job is no longer the engine's.
void lt_outbox_end(lt_job *job);

#endif
