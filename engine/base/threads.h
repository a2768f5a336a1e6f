// A pool of threads for short parallel loops.
//
//     lt_threads_run(pool, tiles, 0, multiply_tile, &product);
//
// One thread at a time uses a pool, and works beside the pool's own. A loop waits only for tasks
// that have begun, never for a thread, so a pool that has lost cores to others is as fast as the
// cores that it has left. Idle threads spin briefly, yielding to whoever can run, and then sleep.
#ifndef LT_BASE_THREADS_H
#define LT_BASE_THREADS_H

#include "base/status.h"

#include <stdint.h>

enum { LT_MAX_THREADS = 1024 };

typedef struct lt_threads lt_threads;

// `worker` is below the pool's size, and no two tasks that run at once have the same.
typedef void lt_thread_task(void *argument, int64_t index, int worker);

// `size` counts the caller. The threads take no signals.
lt_code lt_threads_open(int size, lt_threads **pool, lt_error *err);
void lt_threads_close(lt_threads *pool);

// Runs tasks 0 to count - 1, and returns when all are done. Unless `workers` is 0, only the workers
// below it take part. Each has an equal share of adjacent tasks, which it takes in order before it
// helps with the others' shares. So loops that cut the same data leave it in the same caches.
void lt_threads_run(lt_threads *pool, int64_t count, int workers, lt_thread_task *task,
                    void *argument);

#endif
