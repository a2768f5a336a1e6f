#include "server/workers.h"

enum { HEAVY_THREADS = 2 }; // of libuv's four

static void start_heavy(lt_workers *workers);

static void work(uv_work_t *request) {
    lt_worker_task *task = request->data;
    task->work(task->user);
}

static void after_work(uv_work_t *request, int status) {
    (void)status;
    lt_worker_task *task = request->data;
    task->workers->heavy_running -= task->heavy;
    start_heavy(task->workers);
    task->done(task->user);
}

static void start(lt_worker_task *task) {
    task->request.data = task;
    uv_queue_work(task->workers->loop, &task->request, work, after_work);
}

static void start_heavy(lt_workers *workers) {
    while (workers->heavy_running < HEAVY_THREADS && !TAILQ_EMPTY(&workers->waiting)) {
        lt_worker_task *task = TAILQ_FIRST(&workers->waiting);
        lt_workers_withdraw(workers, task);
        workers->heavy_running++;
        workers->round = task->round;
        start(task);
    }
}

// The queue goes in rounds, and each owner has one task in each round.
static void line_up(lt_workers *workers, lt_worker_task *task) {
    task->round = workers->round + 1;
    lt_worker_task *before = NULL;
    for (lt_worker_task *at = TAILQ_FIRST(&workers->waiting); at; at = TAILQ_NEXT(at, link))
        task->round = at->owner == task->owner ? at->round + 1 : task->round;
    for (lt_worker_task *at = TAILQ_FIRST(&workers->waiting); at && at->round <= task->round;
         at = TAILQ_NEXT(at, link))
        before = at;
    if (before)
        TAILQ_INSERT_AFTER(&workers->waiting, before, task, link);
    else
        TAILQ_INSERT_HEAD(&workers->waiting, task, link);
}

void lt_workers_init(lt_workers *workers, uv_loop_t *loop) {
    *workers = (lt_workers){.loop = loop};
    TAILQ_INIT(&workers->waiting);
}

void lt_workers_run(lt_workers *workers, lt_worker_task *task, int64_t weight) {
    task->workers = workers;
    task->heavy = task->waiting = weight > LT_LIGHT_WEIGHT;
    if (task->heavy) {
        line_up(workers, task);
        start_heavy(workers);
    } else if (weight > LT_TINY_WEIGHT) {
        start(task);
    } else {
        task->work(task->user);
        task->done(task->user);
    }
}

bool lt_workers_withdraw(lt_workers *workers, lt_worker_task *task) {
    if (!task->waiting)
        return false;
    TAILQ_REMOVE(&workers->waiting, task, link);
    task->waiting = false;
    return true;
}
