// Events, on their way from the engine's thread to a job's user.
#include "runtime/core/state.h"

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

void lt_event_list_free(lt_event_list *list) {
    for (lt_event *event = list->first, *next; event; event = next) {
        next = event->next;
        free(event);
    }
    *list = (lt_event_list){NULL, &list->first};
}

lt_event *lt_outbox_add(lt_job *job, lt_event_kind kind, const lt_run_state *run, size_t bytes,
                        void **room) {
    guarded_event *made = malloc(sizeof *made + bytes);
    if (!made) {
        lt_job_fail_memory(job);
        return NULL;
    }
    *made = (guarded_event){{.cost = sizeof *made + bytes, kind, (uint32_t)(run - job->runs)}};
    lt_job_count_unsent(job, (int64_t)made->event.cost);
    append(&job->outbox, &made->event);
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
        run->faulted = true;
        run->error = lt_job_keep_failure(job, &why);
    }
    if (event->kind == LT_EVENT_FINISH && run->faulted) {
        event->finish.reason = LT_FINISH_ERROR;
        event->finish.error = run->error ? run->error : "";
    }
    return event->kind != LT_EVENT_VALUE || !(run->faulted || ((guarded_event *)event)->silent);
}

static void hand_over(lt_job *job, const lt_event_list *events) {
    pthread_mutex_lock(&job->engine->lock);
    *job->ready.end = events->first;
    job->ready.end = events->end;
    job->engine->stats.jobs -= events->first->kind == LT_EVENT_END;
    job->wake(job->user);
    pthread_mutex_unlock(&job->engine->lock);
}

void lt_outbox_deliver(lt_job *job) {
    lt_event_list passed = {NULL, &passed.first};
    for (lt_event *event = job->outbox.first, *next; event; event = next) {
        next = event->next;
        if (passes(job, event))
            append(&passed, event);
        else
            lt_job_drop(job, event);
    }
    job->outbox = (lt_event_list){NULL, &job->outbox.first};
    if (passed.first)
        hand_over(job, &passed);
}

void lt_outbox_end(lt_job *job) {
    lt_event *end = job->end_event;
    job->end_event = NULL;
    job->end.code = job->failure.code;
    job->end.message = job->failure.code == LT_OK ? "" : job->failure.message;
    *end = (lt_event){.kind = LT_EVENT_END, .end = job->end};
    hand_over(job, &(lt_event_list){end, &end->next});
}

lt_event *lt_job_next(lt_job *job) {
    pthread_mutex_lock(&job->engine->lock);
    lt_event *event = job->ready.first;
    if (event && !(job->ready.first = event->next))
        job->ready.end = &job->ready.first;
    pthread_mutex_unlock(&job->engine->lock);
    if (event)
        event->next = NULL;
    return event;
}

void lt_job_drop(lt_job *job, lt_event *event) {
    const int64_t cost = (int64_t)event->cost;
    free(event);
    lt_job_count_unsent(job, -cost);
}
