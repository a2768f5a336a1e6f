// What the tuned kernels have to work with: threads and scratch memory.
#ifndef LT_CPU_WORKERS_H
#define LT_CPU_WORKERS_H

#include "base/threads.h"
#include "ops/backend.h"

typedef struct {
    lt_backend backend;
    lt_threads *pool;
    int threads;
    uint64_t nodes; // the memory nodes to interleave weights over
    char *scratch;
    int64_t scratch_bytes, shared_bytes, worker_bytes;
    uint64_t fences;
    char detail[48];
} lt_cpu;

static inline lt_cpu *lt_cpu_of(lt_backend *backend) {
    return (lt_cpu *)backend;
}

// Readies scratch for the kernel that is running: one part for all, and one for each worker. Both
// are aligned to 64 bytes and not cleared. It allocates only when the scratch has to grow.
lt_code lt_cpu_reserve(lt_cpu *cpu, int64_t shared_bytes, int64_t worker_bytes, lt_error *err);

static inline void *lt_shared_scratch(const lt_cpu *cpu) {
    return cpu->scratch;
}

static inline void *lt_worker_scratch(const lt_cpu *cpu, int worker) {
    return cpu->scratch + cpu->shared_bytes + worker * cpu->worker_bytes;
}

// Work of fewer cycles than this is done sooner by one thread.
enum { LT_PARALLEL_CYCLES = 20000 };

typedef void lt_range_task(void *argument, int64_t begin, int64_t end, int worker);

// Covers 0 to count - 1 with ranges, on as many threads as pay at about `cycles` an item.
void lt_cpu_split(const lt_cpu *cpu, int64_t count, double cycles, lt_range_task *task,
                  void *argument);

// Any worker may call it.
static inline void lt_cpu_fault(const lt_call *call, int32_t fault) {
    if (call->faults)
        __atomic_fetch_or(call->faults, fault, __ATOMIC_RELAXED);
}

#endif
