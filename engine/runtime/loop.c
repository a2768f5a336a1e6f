// The engine's thread: schedule, launch, commit, serve the captures, and again. A card runs a step
// while the host goes on, so there a job's captures wait until the next step has been launched.
#include "runtime/step/step.h"

#include "base/util.h"
#include "runtime/operands/operand_store.h"
#include "runtime/results/reductions.h"

void lt_engine_signal(lt_engine *engine) {
    pthread_mutex_lock(&engine->lock);
    engine->signalled = true;
    pthread_cond_signal(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}

// The caller has the lock.
static void publish_stats(lt_engine *engine) {
    lt_engine_stats *stats = &engine->stats;
    stats->steps = engine->step->count;
    stats->step_rows = engine->step->row_count;
    stats->graph_steps = engine->step->replays;
    memcpy(stats->slow_paths, engine->backend->slow_paths, sizeof stats->slow_paths);
    stats->pages_in_use = engine->pages.in_use;
    stats->pages_cached = engine->pages.kept;
    stats->held_bytes = 0;
    for (const lt_job *job = engine->jobs; job; job = job->next)
        stats->held_bytes += job->memory.held;
}

// Takes the new jobs, after sleeping if there is nothing to do. False when the engine is closing.
static bool take_news(lt_engine *engine, bool idle) {
    pthread_mutex_lock(&engine->lock);
    publish_stats(engine);
    while (idle && !engine->signalled)
        pthread_cond_wait(&engine->changed, &engine->lock);
    engine->signalled = false;
    lt_job *incoming = engine->incoming, **end = &engine->jobs;
    engine->incoming = NULL;
    bool closing = engine->closing;
    pthread_mutex_unlock(&engine->lock);

    while (*end)
        end = &(*end)->next;
    for (lt_job *next; incoming; incoming = next) { // They came newest first.
        next = incoming->next;
        incoming->next = *end;
        *end = incoming;
    }
    for (lt_job *job = *end; job; job = job->next)
        lt_caller_join(job);
    return !closing;
}

static void note_lost(lt_engine *engine, const lt_error *why) {
    if (engine->fatal.code == LT_OK)
        lt_error_set(&engine->fatal, LT_INTERNAL, "%s", why->message);
}

// Marks the downloads of every event that is in an outbox now. 0 if there is no such event.
static uint64_t fence_outboxes(lt_engine *engine) {
    uint64_t fence = 0;
    lt_error err;
    for (const lt_job *job = engine->jobs; job && !fence; job = job->next)
        if (job->outbox.first && engine->backend->fence(engine->backend, &fence, &err) != LT_OK)
            note_lost(engine, &err);
    return fence;
}

static void deliver(lt_engine *engine, uint64_t fence) {
    lt_error err;
    if (fence && engine->backend->wait(engine->backend, fence, &err) != LT_OK)
        note_lost(engine, &err);
    for (lt_job *job = engine->jobs; job && engine->fatal.code == LT_OK; job = job->next)
        if (job->failure.code == LT_OK)
            lt_outbox_deliver(job);
}

static bool is_over(lt_job *job) {
    if (job->cancelled)
        lt_job_fail(job, &(lt_error){LT_CANCELLED, "the request was cancelled"});
    if (job->engine->fatal.code != LT_OK)
        lt_job_fail(job, &job->engine->fatal);
    return job->failure.code != LT_OK || (job->runs_finished == job->plan.run_count &&
                                          job->reductions_sent == job->plan.reductions.count);
}

static void release_job(lt_job *job) {
    lt_event_list_free(&job->outbox);
    lt_job_close_runs(job);
    lt_reductions_close(job);
    for (int i = 0; i < job->lanes_started; i++)
        lt_lane_abandon(&job->lanes[i]);
    lt_job_tidy(job, true);
    lt_job_give_up_reservation(job);
    lt_caller_leave(job);
}

// Returns whether it ended any.
static bool end_jobs(lt_engine *engine) {
    bool any = false;
    for (lt_job *job = engine->jobs; job; job = job->next)
        any |= job->ending = is_over(job);
    if (!any)
        return false;
    deliver(engine, fence_outboxes(engine));
    for (lt_job **link = &engine->jobs; *link;) {
        lt_job *job = *link;
        if (!job->ending || !is_over(job)) {
            link = &job->next;
            continue;
        }
        *link = job->next;
        release_job(job);
        pthread_mutex_lock(&engine->lock);
        publish_stats(engine);
        pthread_mutex_unlock(&engine->lock);
        lt_outbox_end(job);
    }
    return true;
}

// With `in_time` false, its captures wait for the next turn.
static bool serve_job(lt_job *job, bool in_time) {
    bool busy = false;
    if (job->failure.code != LT_OK)
        return false;
    if (job->request->dry_run)
        lt_job_describe(job);
    else if (job->open && (!in_time || lt_job_is_paused(job)))
        job->backlog = true;
    else if (job->open)
        busy = lt_job_serve(job);
    if (busy) // Only a run that has just finished can have asked its lane to stop.
        lt_lanes_end_stopped(job);
    lt_reductions_send(job);
    job->backlog &= job->open != NULL;
    return busy || (job->backlog && !lt_job_is_paused(job));
}

// Each caller gets one slice of time, and the job that uses it up goes last in the next.
static bool serve_jobs(lt_engine *engine, bool after_launch) {
    bool busy = false;
    for (lt_caller *caller = TAILQ_FIRST(&engine->callers); caller;
         caller = TAILQ_NEXT(caller, link)) {
        double slice_ends = lt_now() + LT_SLICE_SECONDS;
        lt_job *last_served = NULL;
        for (lt_job *job = TAILQ_FIRST(&caller->jobs); job; job = TAILQ_NEXT(job, in_caller)) {
            if (job->serving != (after_launch ? LT_SERVE_AFTER_LAUNCH : LT_SERVE_AFTER_COMMIT))
                continue;
            busy |= serve_job(job, !last_served);
            job->serving =
                after_launch && job->backlog ? LT_SERVED_THIS_TURN : LT_SERVE_AFTER_COMMIT;
            if (!last_served && lt_now() > slice_ends)
                last_served = job;
        }
        if (last_served)
            lt_job_go_last(last_served);
    }
    return busy;
}

// Whether the captures of a job's last step can wait until its next is launched. Not if it has no
// next, when its caller waits for them alone; if it has gradients, which wait for the card anyway;
// or if the rows of two steps might pass its limit on memory.
static bool can_be_served_late(const lt_job *job) {
    bool goes_on = job->lanes_started < job->plan.lanes.count;
    for (const lt_lane_state *lane = job->running; lane && !goes_on; lane = lane->next_running)
        goes_on = lane->status == LT_LANE_RUNNING;
    for (const lt_run_state *run = job->open; run && goes_on; run = run->next_open)
        goes_on = run->plan->passes.count == 0;
    return goes_on && job->memory.held + job->plan.usual_held + 2 * lt_step_bytes(job->engine) <=
                          job->engine->info.limits.max_held_memory;
}

static bool serve_after_commit(lt_engine *engine) {
    for (lt_job *job = engine->jobs; job && !engine->backend->host_memory; job = job->next)
        if (job->stepped && job->serving == LT_SERVE_AFTER_COMMIT && can_be_served_late(job))
            job->serving = LT_SERVE_AFTER_LAUNCH;
    const bool busy = serve_jobs(engine, false);
    for (lt_job *job = engine->jobs; job; job = job->next) {
        job->stepped = false;
        if (job->serving == LT_SERVED_THIS_TURN)
            job->serving = LT_SERVE_AFTER_COMMIT;
    }
    return busy;
}

// Returns whether it did anything that could let it do more.
static bool turn(lt_engine *engine) {
    bool busy = end_jobs(engine);
    bool had_backlog = false;
    for (const lt_job *job = engine->jobs; job; job = job->next)
        had_backlog |= job->backlog && !lt_job_is_paused(job);
    busy |= lt_operand_store_work(engine);
    busy |= lt_schedule(engine);
    // The last step's results leave the device while this one runs.
    uint64_t fence = fence_outboxes(engine);
    if (engine->backend->host_memory)
        deliver(engine, fence);
    bool launched = lt_step_launch(engine->step);
    if (!engine->backend->host_memory)
        deliver(engine, fence);
    busy |= serve_jobs(engine, true);
    if (launched && !engine->backend->host_memory)
        fence_outboxes(engine); // which queues their downloads now, and not between two steps
    if (launched)
        lt_step_commit(engine->step);
    busy |= serve_after_commit(engine) || launched || had_backlog;
    for (lt_job *job = engine->jobs; job; job = job->next)
        busy |= job->outbox.first || is_over(job);
    return busy;
}

void *lt_engine_loop(void *argument) {
    lt_engine *engine = argument;
    bool told = false;
    for (bool busy = false; take_news(engine, !busy);) {
        busy = turn(engine);
        if (engine->fatal.code != LT_OK && !told && engine->options.on_fatal)
            engine->options.on_fatal(engine->options.user, &engine->fatal);
        told = engine->fatal.code != LT_OK;
    }
    return NULL;
}
