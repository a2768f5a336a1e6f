#include "runtime/core/state.h"

#include "base/util.h"
#include "runtime/results/reductions.h"
#include "trace/build.h"

#include <stdlib.h>
#include <sys/random.h>

static lt_code prepare_runs(lt_job *job, lt_error *err) {
    uint64_t fresh_seed;
    if (getrandom(&fresh_seed, sizeof fresh_seed, 0) != sizeof fresh_seed)
        return lt_fail(err, LT_UNAVAILABLE, "the system has no random numbers for a seed");
    for (int i = 0; i < job->plan.run_count; i++) {
        const lt_run_plan *plan = &job->plan.runs[i];
        lt_run_state *run = &job->runs[i];
        *run =
            (lt_run_state){plan, plan->tokens, (int)lt_min(plan->rows, plan->prompt + plan->forced),
                           .reason = LT_FINISH_PROMPT};
        if (plan->new_tokens == 0)
            continue;
        const lt_generation_spec *generation = plan->spec->generation;
        // A fresh seed stays below 2^53, so that it survives a trip through JSON.
        run->seed = generation->seeded ? generation->seed : lt_mix(fresh_seed + (uint64_t)i) >> 11;
        if (!(run->tokens = LT_NEW(&job->arena, int32_t, plan->prompt + plan->new_tokens)))
            return lt_fail_memory(err);
        memcpy(run->tokens, plan->tokens, (size_t)(plan->prompt + plan->forced) * sizeof(int32_t));
    }
    return LT_OK;
}

static lt_code prepare_state(lt_job *job, lt_error *err) {
    const lt_plan *plan = &job->plan;
    job->runs = LT_NEW(&job->arena, lt_run_state, plan->run_count);
    job->lanes = LT_NEW(&job->arena, lt_lane_state, plan->lanes.count);
    job->stores = LT_NEW(&job->arena, lt_store_state, plan->store_count);
    job->operands = LT_NEW(&job->arena, lt_tensor, plan->operands.count);
    job->borrowed = LT_NEW(&job->arena, lt_buffer, plan->operands.count);
    job->constants = LT_NEW(&job->arena, lt_constant, plan->constant_count);
    job->caller = lt_caller_new(job->request->caller);
    job->end_event = calloc(1, sizeof *job->end_event);
    if (!job->runs || !job->lanes || !job->stores || !job->operands || !job->borrowed ||
        !job->constants || !job->caller || !job->end_event)
        return lt_fail_memory(err);
    for (int i = 0; i < plan->lanes.count; i++) {
        const lt_lane *lane = plan->lanes.items[i];
        job->lanes[i] =
            (lt_lane_state){lane, job, LT_LANE_WAITING, lane->first, lane->first, lane->borrowers};
    }
    job->running_end = &job->running;
    job->open_end = &job->open;
    job->outbox.end = &job->outbox.first;
    job->ready.end = &job->ready.first;
    LT_TRY(lt_reductions_prepare(job, err));
    return prepare_runs(job, err);
}

lt_code lt_job_prepare(lt_engine *engine, const lt_request *request, lt_job **job, lt_error *err) {
    const lt_plan_setting setting = {
        .model = engine->model,
        .tokenizer = engine->tokenizer,
        .limits = &engine->info.limits,
        .max_tokens = engine->info.max_tokens,
        .pages = engine->pages.count,
        .no_sharing = engine->options.no_sharing,
        .no_fusing = engine->options.no_fusing,
        .preloaded = engine->preloaded,
        .abandoned = request->abandoned,
    };
    lt_job *made = calloc(1, sizeof *made);
    if (!made)
        return lt_fail_memory(err);
    made->engine = engine;
    made->request = request;
    made->memory.limit = engine->info.limits.max_held_memory;
    lt_code code = lt_plan_build(&made->plan, request, &setting, err);
    if (code == LT_OK)
        code = prepare_state(made, err);
    if (code != LT_OK)
        lt_job_free(made);
    *job = code == LT_OK ? made : NULL;
    return code;
}

int64_t lt_job_bytes(const lt_job *job) {
    return (int64_t)(job->arena.used + job->plan.arena.used + job->plan.lane_arena.used);
}

void lt_job_free(lt_job *job) {
    if (!job)
        return;
    lt_job_count_unsent(job, -job->unsent_bytes); // of events that a failure withheld
    free(job->caller);
    free(job->end_event);
    lt_arena_free(&job->arena);
    lt_plan_free(&job->plan);
    free(job);
}

void lt_job_start(lt_job *job, void (*wake)(void *user), void *user) {
    lt_engine *engine = job->engine;
    job->wake = wake;
    job->user = user;
    job->started_at = lt_now();
    pthread_mutex_lock(&engine->lock);
    job->next = engine->incoming;
    engine->incoming = job;
    engine->stats.jobs++;
    pthread_mutex_unlock(&engine->lock);
    lt_engine_signal(engine);
}

void lt_job_cancel(lt_job *job) {
    job->cancelled = true;
    lt_engine_signal(job->engine);
}

// From here on, a job goes no further ahead of its reader. At the whole of it, none goes on at all.
static int64_t crowded_at(const lt_engine *engine) {
    return engine->info.max_admitted_memory / 4 * 3;
}

bool lt_job_is_paused(const lt_job *job) {
    const lt_engine *engine = job->engine;
    const int64_t own = job->unsent_bytes, all = engine->unsent_bytes;
    return own > engine->options.max_unsent_bytes ||
           all > (own > 0 ? crowded_at(engine) : engine->info.max_admitted_memory);
}

void lt_job_count_unsent(lt_job *job, int64_t change) {
    lt_engine *engine = job->engine;
    const int64_t own = atomic_fetch_add(&job->unsent_bytes, change),
                  all = atomic_fetch_add(&engine->unsent_bytes, change),
                  most = engine->options.max_unsent_bytes;
    if (change < 0 && ((own > most && own + change <= most) || all > crowded_at(engine)))
        lt_engine_signal(engine);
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

char *lt_job_keep_failure(lt_job *job, const lt_error *failure) {
    if (failure->code == LT_RESOURCE_EXHAUSTED || failure->code == LT_INTERNAL) {
        lt_job_fail(job, failure);
        return NULL;
    }
    char *kept = lt_arena_copy(&job->arena, failure->message, strlen(failure->message));
    if (!kept)
        lt_job_fail_memory(job);
    return kept;
}
