#include "runtime/core/callers.h"

#include <stdlib.h>
#include <string.h>

lt_code lt_caller_prepare(lt_job *job, lt_error *err) {
    const char *name = job->request->caller;
    size_t bytes = name ? strlen(name) : 0;
    lt_caller *caller = job->caller = calloc(1, sizeof *caller + bytes + 1);
    if (caller && name)
        memcpy(caller->name, name, bytes + 1);
    return caller ? LT_OK : lt_fail_memory(err);
}

void lt_caller_join(lt_job *job) {
    lt_engine *engine = job->engine;
    lt_caller *known = job->caller->name[0] ? TAILQ_FIRST(&engine->callers) : NULL;
    while (known && strcmp(known->name, job->caller->name) != 0)
        known = TAILQ_NEXT(known, link);
    if (known) {
        free(job->caller);
        job->caller = known;
    } else {
        TAILQ_INIT(&job->caller->jobs);
        TAILQ_INSERT_TAIL(&engine->callers, job->caller, link);
    }
    TAILQ_INSERT_TAIL(&job->caller->jobs, job, in_caller);
}

void lt_caller_leave(lt_job *job) {
    lt_caller *caller = job->caller;
    TAILQ_REMOVE(&caller->jobs, job, in_caller);
    job->caller = NULL;
    if (!TAILQ_EMPTY(&caller->jobs))
        return;
    TAILQ_REMOVE(&job->engine->callers, caller, link);
    free(caller);
}

void lt_job_go_last(lt_job *job) {
    TAILQ_REMOVE(&job->caller->jobs, job, in_caller);
    TAILQ_INSERT_TAIL(&job->caller->jobs, job, in_caller);
}

void lt_caller_go_last(lt_engine *engine, lt_caller *caller) {
    TAILQ_REMOVE(&engine->callers, caller, link);
    TAILQ_INSERT_TAIL(&engine->callers, caller, link);
}
