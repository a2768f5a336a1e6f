#include "base/threads.h"

#include "base/util.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

// Long enough to bridge the serial work between one step's loops.
static const double SPIN_SECONDS = 300e-6;
enum { SPINS_PER_YIELD = 64, CACHE_LINE = 64, WORKERS_SHIFT = 48 };

typedef struct {
    lt_threads *pool;
    int index;
    pthread_t thread;
} pool_worker;

// A condition that threads sleep on.
typedef struct {
    pthread_cond_t changed;
    atomic_int sleepers;
} waiting_room;

struct lt_threads {
    // The workers allowed, and in the low bits the tasks not yet begun. Taking a task is one
    // exchange, and only after it does a worker read the loop, which then cannot end without it.
    _Alignas(CACHE_LINE) _Atomic uint64_t offer;
    lt_thread_task *task;
    void *argument;
    int64_t count;
    atomic_bool closing;

    _Alignas(CACHE_LINE) _Atomic int64_t unfinished;

    _Alignas(CACHE_LINE) pthread_mutex_t lock;
    waiting_room idle, finishing;
    int size;
    pool_worker workers[]; // the first stands for the caller
};

static int64_t tasks_for(uint64_t offer, int worker) {
    uint64_t tasks = offer & ((UINT64_C(1) << WORKERS_SHIFT) - 1);
    return (uint64_t)worker < offer >> WORKERS_SHIFT ? (int64_t)tasks : 0;
}

static bool is_wanted(lt_threads *pool, int worker) {
    return tasks_for(pool->offer, worker) > 0 || pool->closing;
}

static bool is_finished(lt_threads *pool, int worker) {
    (void)worker;
    return pool->unfinished == 0;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void await(lt_threads *pool, waiting_room *room, bool (*holds)(lt_threads *, int),
                  int worker) {
    double deadline = lt_now() + SPIN_SECONDS;
    do {
        for (int spin = 0; spin < SPINS_PER_YIELD; spin++) {
            if (holds(pool, worker))
                return;
            relax();
        }
        sched_yield();
    } while (lt_now() < deadline);

    pthread_mutex_lock(&pool->lock);
    room->sleepers++;
    while (!holds(pool, worker))
        pthread_cond_wait(&room->changed, &pool->lock);
    room->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

static void wake(lt_threads *pool, waiting_room *room) {
    if (room->sleepers == 0)
        return;
    // A thread counts itself as a sleeper under the lock, so once we have held the lock it is
    // asleep.
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&room->changed);
}

static void take_tasks(lt_threads *pool, int worker) {
    int64_t done = 0;
    uint64_t offer = pool->offer;
    for (int64_t left; (left = tasks_for(offer, worker)) > 0;) {
        if (!atomic_compare_exchange_weak(&pool->offer, &offer, offer - 1))
            continue;
        pool->task(pool->argument, pool->count - left, worker);
        done++;
        offer = pool->offer;
    }
    if (done > 0 && atomic_fetch_sub(&pool->unfinished, done) == done)
        wake(pool, &pool->finishing);
}

static void *serve(void *argument) {
    const pool_worker *self = argument;
    while (!self->pool->closing) {
        await(self->pool, &self->pool->idle, is_wanted, self->index);
        take_tasks(self->pool, self->index);
    }
    return NULL;
}

void lt_threads_run(lt_threads *pool, int64_t count, int workers, lt_thread_task *task,
                    void *argument) {
    if (workers <= 0 || workers > pool->size)
        workers = pool->size;
    if (workers == 1 || count <= 1) {
        for (int64_t index = 0; index < count; index++)
            task(argument, index, 0);
        return;
    }
    pool->task = task;
    pool->argument = argument;
    pool->count = count;
    pool->unfinished = count;
    pool->offer = (uint64_t)workers << WORKERS_SHIFT | (uint64_t)count;
    wake(pool, &pool->idle);
    take_tasks(pool, 0);
    await(pool, &pool->finishing, is_finished, 0);
}

// Gives 0, or the error that kept a thread from starting.
static int start_workers(lt_threads *pool, int size) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = 0;
    for (pool->size = 1; pool->size < size; pool->size++) {
        pool_worker *worker = &pool->workers[pool->size];
        *worker = (pool_worker){.pool = pool, .index = pool->size};
        failure = pthread_create(&worker->thread, NULL, serve, worker);
        if (failure)
            break;
        pthread_setname_np(worker->thread, "lt-kernels");
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

lt_code lt_threads_open(int size, lt_threads **pool, lt_error *err) {
    if (size < 1 || size > LT_MAX_THREADS)
        return lt_fail(err, LT_INVALID_ARGUMENT, "cannot use %d threads; ask for 1 to %d", size,
                       LT_MAX_THREADS);
    int64_t bytes = (int64_t)(sizeof(lt_threads) + (size_t)size * sizeof(pool_worker));
    lt_threads *made = aligned_alloc(CACHE_LINE, (size_t)lt_round_up(bytes, CACHE_LINE));
    if (!made)
        return lt_fail_memory(err);
    *made = (lt_threads){.lock = PTHREAD_MUTEX_INITIALIZER,
                         .idle.changed = PTHREAD_COND_INITIALIZER,
                         .finishing.changed = PTHREAD_COND_INITIALIZER};
    int failure = start_workers(made, size);
    if (failure) {
        lt_threads_close(made);
        return lt_fail(err, LT_RESOURCE_EXHAUSTED, "cannot start %d threads (%s); ask for fewer",
                       size, strerror(failure));
    }
    *pool = made;
    return LT_OK;
}

void lt_threads_close(lt_threads *pool) {
    if (!pool)
        return;
    pool->closing = true;
    wake(pool, &pool->idle);
    for (int index = 1; index < pool->size; index++)
        pthread_join(pool->workers[index].thread, NULL);
    pthread_cond_destroy(&pool->idle.changed);
    pthread_cond_destroy(&pool->finishing.changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
