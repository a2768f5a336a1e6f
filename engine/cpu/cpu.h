// The two back ends that run on the host. Close either with its `close`.
#ifndef LT_CPU_CPU_H
#define LT_CPU_CPU_H

#include "cpu/reference/backend.h"
#include "ops/backend.h"

typedef struct {
    int threads; // 0: one for each CPU that the process may use
    // "avx512", "avx2", "neon" or "portable". NULL: the best that this processor has.
    const char *instructions;
} lt_cpu_options;

// The instruction sets that this processor has, the best first, and NULL after the last.
const char *lt_cpu_instructions(int index);

// The tuned kernels. LT_UNAVAILABLE if the processor lacks the instructions asked for.
lt_code lt_cpu_open(const lt_cpu_options *options, lt_backend **backend, lt_error *err);

#endif
