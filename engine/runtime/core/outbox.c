#include "runtime/core/outbox.h"

#include "runtime/core/failure.h"
#include "runtime/core/handoff.h"

#include <stdalign.h>
#include <stdlib.h>

typedef struct {
    lt_event event;
    int32_t faults;
    bool silent; // it is there for its faults alone
    alignas(max_align_t) char room[];
} guarded_event;

static void append(lt_event_list *list, lt_event *event) {
    event->next = NULL;
    *list->end = event;
    list->end = &event->next;
}

// Once all undropped events cost this much, only jobs that have none go on. Once they cost
// max_admitted_memory, no job does.
static int64_t crowded_at(const lt_engine *engine) {
    return engine->info.max_admitted_memory / 4 * 3;
}

bool lt_job_is_paused(const lt_job *job) {
    const lt_engine *engine = job->engine;
    const int64_t own = job->outbox.unsent_bytes, all = engine->unsent_bytes;
    return own > engine->options.max_unsent_bytes ||
           all > (own > 0 ? crowded_at(engine) : engine->info.max_admitted_memory);
}

// The job's undropped events cost so much more, or less. For any thread.
static void count_unsent(lt_job *job, int64_t change) {
    lt_engine *engine = job->engine;
    const int64_t own = atomic_fetch_add(&job->outbox.unsent_bytes, change),
                  all = atomic_fetch_add(&engine->unsent_bytes, change),
                  most = engine->options.max_unsent_bytes;
    if (change < 0 && ((own > most && own + change <= most) || all > crowded_at(engine)))
        lt_handoff_signal(engine);
}

lt_code lt_outbox_prepare(lt_job *job, lt_error *err) {
    job->outbox.pending.end = &job->outbox.pending.first;
    job->outbox.ready.end = &job->outbox.ready.first;
    job->outbox.end = calloc(1, sizeof *job->outbox.end);
    return job->outbox.end ? LT_OK : lt_fail_memory(err);
}

void lt_outbox_connect(lt_job *job, void (*wake)(void *user), void *user) {
    job->outbox.wake = wake;
    job->outbox.user = user;
}

void lt_outbox_free(lt_job *job) {
    count_unsent(job, -job->outbox.unsent_bytes); // of events that a failure withheld
    free(job->outbox.end);
}

lt_event *lt_outbox_add(lt_job *job, lt_event_kind kind, const lt_run_state *run, size_t bytes,
                        void **room) {
    guarded_event *made = malloc(sizeof *made + bytes);
    if (!made) {
        lt_job_fail_memory(job);
        return NULL;
    }
    *made = (guarded_event){{.cost = sizeof *made + bytes, kind, (uint32_t)(run - job->runs)}};
    count_unsent(job, (int64_t)made->event.cost);
    append(&job->outbox.pending, &made->event);
    if (room)
        *room = made->room;
    return &made->event;
}

void lt_outbox_guard(lt_job *job, lt_event *value, const lt_tensor *faults) {
    lt_backend *backend = job->engine->backend;
    guarded_event *guarded = (guarded_event *)value;
    lt_error err;
    if (backend->download(backend, &guarded->faults, lt_data(faults), sizeof(int32_t), &err) !=
        LT_OK)
        lt_job_fail(job, &err);
}

void lt_outbox_watch(lt_job *job, const lt_run_state *run, const char *name,
                     const lt_tensor *faults) {
    lt_event *event = lt_outbox_add(job, LT_EVENT_VALUE, run, 0, NULL);
    if (!event)
        return;
    event->value.name = name;
    ((guarded_event *)event)->silent = true;
    lt_outbox_guard(job, event, faults);
}

// Whether an event may leave. A fault shows only now, maybe after its run has finished.
static bool passes(lt_job *job, lt_event *event) {
    lt_run_state *run = &job->runs[event->run];
    int32_t faults = ((guarded_event *)event)->faults;
    if (faults && !run->faulted) {
        lt_error why;
        lt_error_set(&why, LT_OUT_OF_RANGE, "result \"%.100s\": %s", event->value.name,
                     lt_fault_text(faults));
        lt_run_note_fault(job, run, &why);
    }
    if (event->kind == LT_EVENT_FINISH && run->faulted) {
        event->finish.reason = LT_FINISH_ERROR;
        event->finish.error = run->error ? run->error : "";
    }
    return event->kind != LT_EVENT_VALUE || !(run->faulted || ((guarded_event *)event)->silent);
}

static void hand_over(lt_job *job, const lt_event_list *events) {
    pthread_mutex_lock(&job->engine->handoff.lock);
    *job->outbox.ready.end = events->first;
    job->outbox.ready.end = events->end;
    job->outbox.wake(job->outbox.user);
    pthread_mutex_unlock(&job->engine->handoff.lock);
}

void lt_outbox_deliver(lt_job *job) {
    lt_event_list passed = {NULL, &passed.first};
    for (lt_event *event = job->outbox.pending.first, *next; event; event = next) {
        next = event->next;
        if (passes(job, event))
            append(&passed, event);
        else
            lt_outbox_drop(job, event);
    }
    job->outbox.pending = (lt_event_list){NULL, &job->outbox.pending.first};
    if (passed.first)
        hand_over(job, &passed);
}

void lt_outbox_end(lt_job *job) {
    lt_event *end = job->outbox.end;
    job->outbox.end = NULL;
    for (lt_event *event = job->outbox.pending.first, *next; event; event = next) {
        next = event->next;
        free(event);
    }
    *end = (lt_event){.kind = LT_EVENT_END,
                      .end = {.code = job->failure.code,
                              .message = job->failure.code == LT_OK ? "" : job->failure.message,
                              .block_rows = job->usage.block_rows,
                              .queue_seconds = job->usage.queue_seconds,
                              .compute_seconds = job->usage.compute_seconds}};
    hand_over(job, &(lt_event_list){end, &end->next});
}

lt_event *lt_outbox_next(lt_job *job) {
    pthread_mutex_lock(&job->engine->handoff.lock);
    lt_event *event = job->outbox.ready.first;
    if (event && !(job->outbox.ready.first = event->next))
        job->outbox.ready.end = &job->outbox.ready.first;
    pthread_mutex_unlock(&job->engine->handoff.lock);
    if (event)
        event->next = NULL;
    return event;
}

void lt_outbox_drop(lt_job *job, lt_event *event) {
    const int64_t cost = (int64_t)event->cost;
    free(event);
    count_unsent(job, -cost);
}
