// Groups jobs by their caller, who gets one share of the engine however many jobs there are. For
// the engine's thread.
#ifndef LT_RUNTIME_CORE_CALLERS_H
#define LT_RUNTIME_CORE_CALLERS_H

#include "runtime/core/job_state.h"

// It lives while it has a job.
typedef struct lt_caller {
    TAILQ_ENTRY(lt_caller) link;
    TAILQ_HEAD(, lt_job) jobs; // in the order of their next turns

    // core/reservations.c
    lt_job *waiting;      // its oldest job that is not admitted
    uint64_t waits_since; // the moment at which that job got in line

    // schedule/scheduler.c
    double effort_left; // for its edits in the step at hand

    char name[]; // callers with empty names are all different
} lt_caller;

// Gives a new job a caller of its own, to be freed with it unless it joins. For any thread.
lt_code lt_caller_prepare(lt_job *job, lt_error *err);
// Puts a job that has started with its caller's others.
void lt_caller_join(lt_job *job);
void lt_caller_leave(lt_job *job);
// Lets the caller's other jobs go before this one.
void lt_job_go_last(lt_job *job);
// Lets the engine's other callers go before this one.
void lt_caller_go_last(lt_engine *engine, lt_caller *caller);

#endif
