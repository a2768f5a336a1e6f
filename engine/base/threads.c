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
enum { SPINS_PER_YIELD = 64, APART = 128 }; // Processors fetch cache lines in pairs.

// Every task that a pool ever runs has a ticket, one above the last. So nothing is reset between
// loops, and a worker that comes late to one finds its tickets gone.
typedef struct {
    int64_t end_ticket; // 0 is no loop
    int64_t count;
    int workers;
} loop;

typedef struct {
    // Of its share of each loop. Other threads write here only when they have run out of their own.
    _Alignas(APART) _Atomic int64_t next_ticket;
    _Atomic int64_t finished; // tasks, in all loops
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
    // The loop on offer, which only the caller writes.
    _Alignas(APART) _Atomic int64_t end_ticket;
    _Atomic int64_t count;
    atomic_int workers;
    atomic_bool closing;
    // These are read only with a ticket in hand, so the loop cannot end meanwhile.
    lt_thread_task *task;
    void *argument;

    _Alignas(APART) pthread_mutex_t lock;
    waiting_room idle, finishing;
    int size;

    _Alignas(APART) int64_t tickets; // The caller's alone, as is `given`.
    int64_t given[LT_MAX_THREADS];   // tasks, in each worker's shares of all loops
    pool_worker members[];           // the first stands for the caller
};

static loop loop_on_offer(lt_threads *pool) {
    const int64_t end_ticket = pool->end_ticket, count = pool->count;
    const int workers = pool->workers;
    return pool->end_ticket == end_ticket ? (loop){end_ticket, count, workers} : (loop){0};
}

static void offer(lt_threads *pool, loop next) {
    atomic_store_explicit(&pool->end_ticket, 0, memory_order_relaxed);
    atomic_store_explicit(&pool->count, next.count, memory_order_release);
    atomic_store_explicit(&pool->workers, next.workers, memory_order_release);
    pool->end_ticket = next.end_ticket;
}

static int64_t share_start(const loop *all, int worker) {
    return lt_div_up(all->count * worker, all->workers);
}

static bool has_news(const pool_worker *self, int64_t last_ticket) {
    return self->pool->end_ticket > last_ticket || self->pool->closing;
}

static bool has_finished(const pool_worker *owner, int64_t tasks) {
    return owner->finished == tasks;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void await(const pool_worker *worker, waiting_room *room,
                  bool (*holds)(const pool_worker *, int64_t), int64_t mark) {
    if (holds(worker, mark))
        return;
    lt_threads *pool = worker->pool;
    double deadline = lt_now() + SPIN_SECONDS;
    do {
        for (int spin = 0; spin < SPINS_PER_YIELD; spin++) {
            if (holds(worker, mark))
                return;
            relax();
        }
        sched_yield();
    } while (lt_now() < deadline);

    pthread_mutex_lock(&pool->lock);
    room->sleepers++;
    while (!holds(worker, mark))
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

static void take_share(lt_threads *pool, const loop *all, int owner, int worker) {
    pool_worker *share = &pool->members[owner];
    const int64_t origin = all->end_ticket - all->count;
    const int64_t first = origin + share_start(all, owner),
                  end = origin + share_start(all, owner + 1);
    int64_t done = 0;
    for (int64_t next = share->next_ticket, ticket; (ticket = lt_max(next, first)) < end;) {
        if (!atomic_compare_exchange_weak(&share->next_ticket, &next, ticket + 1))
            continue;
        pool->task(pool->argument, ticket - origin, worker);
        done++;
        next = ticket + 1;
    }
    if (done == 0)
        return;
    share->finished += done;
    wake(pool, &pool->finishing);
}

// Its own share, and then what is left of the others', until another loop is on offer.
static void take_tasks(lt_threads *pool, const loop *all, int worker) {
    for (int i = 0; i < all->workers && pool->end_ticket == all->end_ticket; i++)
        take_share(pool, all, (worker + i) % all->workers, worker);
}

static void *serve(void *argument) {
    const pool_worker *self = argument;
    for (int64_t last_ticket = 0; !self->pool->closing;) {
        await(self, &self->pool->idle, has_news, last_ticket);
        const loop all = loop_on_offer(self->pool);
        last_ticket = lt_max(last_ticket, all.end_ticket);
        if (all.end_ticket > 0 && self->index < all.workers)
            take_tasks(self->pool, &all, self->index);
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
    const loop all = {pool->tickets += count, count, (int)lt_min(workers, count)};
    pool->task = task;
    pool->argument = argument;
    offer(pool, all);
    wake(pool, &pool->idle);
    take_tasks(pool, &all, 0);
    for (int owner = 0; owner < all.workers; owner++) {
        pool->given[owner] += share_start(&all, owner + 1) - share_start(&all, owner);
        await(&pool->members[owner], &pool->finishing, has_finished, pool->given[owner]);
    }
}

// Gives 0, or the error that kept a thread from starting.
static int start_workers(lt_threads *pool, int size) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = 0;
    for (pool->size = 1; pool->size < size; pool->size++) {
        pool_worker *worker = &pool->members[pool->size];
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
    lt_threads *made = aligned_alloc(APART, (size_t)bytes);
    if (!made)
        return lt_fail_memory(err);
    *made = (lt_threads){.lock = PTHREAD_MUTEX_INITIALIZER,
                         .idle.changed = PTHREAD_COND_INITIALIZER,
                         .finishing.changed = PTHREAD_COND_INITIALIZER};
    made->members[0] = (pool_worker){.pool = made};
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
        pthread_join(pool->members[index].thread, NULL);
    pthread_cond_destroy(&pool->idle.changed);
    pthread_cond_destroy(&pool->finishing.changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
