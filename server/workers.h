// Work that would hold up the loop, on libuv's threads. Heavy tasks get only half of them, so that
// light ones never wait behind those, and their owners take turns. For the loop's thread.
#ifndef LT_SERVER_WORKERS_H
#define LT_SERVER_WORKERS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>
#include <uv.h>

// A task's weight is about the bytes that it has to parse.
enum { LT_TINY_WEIGHT = 1 << 10, LT_LIGHT_WEIGHT = 128 << 10 };

typedef struct lt_worker_task {
    void (*work)(void *user); // on any thread
    void (*done)(void *user); // then on the loop
    void *user;
    const void *owner; // only compared
    int64_t round;     // in which it has its turn
    struct lt_workers *workers;
    uv_work_t request;
    TAILQ_ENTRY(lt_worker_task) link;
    bool heavy, waiting;
} lt_worker_task;

typedef struct lt_workers {
    uv_loop_t *loop;
    TAILQ_HEAD(, lt_worker_task) waiting;
    int heavy_running;
    int64_t round; // of the heavy task that started last
} lt_workers;

void lt_workers_init(lt_workers *workers, uv_loop_t *loop);

// A tiny task runs before this returns, because that costs less than handing it to a thread.
void lt_workers_run(lt_workers *workers, lt_worker_task *task, int64_t weight);

// If the task is waiting behind heavy ones, drops it without calling either function.
bool lt_workers_withdraw(lt_workers *workers, lt_worker_task *task);

#endif
