#include "runtime/core/failure.h"

#include <string.h>

void lt_engine_note_lost(lt_engine *engine, const lt_error *why) {
    if (engine->fatal.code == LT_OK)
        lt_error_set(&engine->fatal, LT_INTERNAL, "%s", why->message);
}

void lt_job_fail(lt_job *job, const lt_error *failure) {
    if (job->failure.code == LT_OK)
        job->failure = *failure;
    if (failure->code == LT_INTERNAL && job->engine->fatal.code == LT_OK)
        job->engine->fatal = *failure;
}

void lt_job_fail_memory(lt_job *job) {
    lt_job_fail(job, &(lt_error){LT_RESOURCE_EXHAUSTED, "the server ran out of memory"});
}

bool lt_job_check(lt_job *job) {
    lt_context *ctx = &job->engine->ctx;
    if (!lt_failed(ctx))
        return true;
    lt_job_fail(job, &ctx->error);
    ctx->error.code = LT_OK;
    return false;
}

// A copy of the message, or NULL if the failure is one that ends the whole request.
static char *keep_failure(lt_job *job, const lt_error *failure) {
    if (failure->code == LT_RESOURCE_EXHAUSTED || failure->code == LT_INTERNAL) {
        lt_job_fail(job, failure);
        return NULL;
    }
    char *kept = lt_arena_copy(&job->arena, failure->message, strlen(failure->message));
    if (!kept)
        lt_job_fail_memory(job);
    return kept;
}

void lt_run_note_failure(lt_job *job, lt_run_state *run, const lt_error *failure) {
    char *kept = keep_failure(job, failure);
    if (!run->error)
        run->error = kept;
}

void lt_lane_note_failure(lt_lane_state *lane, const lt_error *failure) {
    if (!lane->failure)
        lane->failure = keep_failure(lane->job, failure);
}

void lt_lane_note_source_failure(lt_lane_state *lane, const lt_lane_state *source) {
    lt_error why;
    lt_error_set(&why, LT_OUT_OF_RANGE, "a run that it reads stopped short: %s", source->failure);
    lt_lane_note_failure(lane, &why);
}

void lt_run_note_fault(lt_job *job, lt_run_state *run, const lt_error *fault) {
    run->faulted = true;
    run->error = keep_failure(job, fault);
}

void lt_run_take_lane_failure(const lt_job *job, lt_run_state *run) {
    const lt_lane_state *lane = lt_state_of(job, run->plan->lane);
    if (!run->error && lane->status == LT_LANE_FAILED)
        run->error = lane->failure;
}

void lt_lane_take_lender_failure(lt_lane_state *lane) {
    for (int i = 0; !lane->failure && i < lane->plan->lenders.count; i++)
        lane->failure = lt_state_of(lane->job, lane->plan->lenders.items[i])->failure;
    for (int i = 0; !lane->failure && i < lane->plan->followers.count; i++)
        if (lt_state_of(lane->job, lane->plan->followers.items[i])->failure)
            lt_lane_note_source_failure(lane,
                                        lt_state_of(lane->job, lane->plan->followers.items[i]));
}

void lt_lane_ask_to_stop(lt_lane_state *lane, char *failure) {
    lane->stops = true;
    if (failure)
        lane->failure = failure;
}
