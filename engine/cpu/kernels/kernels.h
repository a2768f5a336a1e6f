// The tuned kernels, as ops/kernel.h defines them. This folder is compiled once for each
// instruction set; docs/cpu.md says how the kernels keep their bits.
#ifndef LT_CPU_KERNELS_KERNELS_H
#define LT_CPU_KERNELS_KERNELS_H

#include "cpu/kernels/vector.h"
#include "cpu/workers.h"

// A kernel is named after its op's constant, as in KERNEL(COPY).
#define KERNEL(constant) kernel_##constant
#define DECLARE_KERNEL(constant, name) lt_kernel KERNEL(constant) PER_SET(kernel_##constant);
LT_KERNELS(DECLARE_KERNEL)

int64_t packed_bytes(lt_backend *backend, lt_dtype dtype, int64_t rows, int64_t columns)
    PER_SET(packed_bytes);
lt_code pack(lt_backend *backend, const lt_tensor *matrix, const lt_host_matrix *part,
             lt_error *err) PER_SET(pack);
void install(lt_backend *backend) PER_SET(install);

// What most kernels hand to their tasks.
typedef struct {
    const lt_cpu *cpu;
    const lt_call *call;
} kernel_job;

static inline lt_code split_call(lt_backend *backend, const lt_call *call, int64_t count,
                                 double cycles, lt_range_task *task) {
    kernel_job job = {lt_cpu_of(backend), call};
    lt_cpu_split(job.cpu, count, cycles, task, &job);
    return LT_OK;
}

// Whether an index is in range. If it is not, this reports a fault.
static inline bool is_inside(const lt_call *call, int32_t index, int64_t limit) {
    if (index >= 0 && index < limit)
        return true;
    lt_cpu_fault(call, LT_FAULT_INDEX);
    return false;
}

// Item `index` along the first axis of a plain tensor.
static inline void *row_of(const lt_tensor *tensor, int64_t index) {
    return (char *)lt_data(tensor) + index * tensor->strides[0] * lt_dtype_bytes(tensor->dtype);
}

// Of a float32 tensor [rows, heads, n].
static inline float *head_of(const lt_tensor *tensor, int64_t row, int64_t head) {
    return (float *)lt_data(tensor) + row * tensor->strides[0] + head * tensor->strides[1];
}

#endif
