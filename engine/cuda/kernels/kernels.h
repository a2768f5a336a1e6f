// What the host code calls in the .cu files. Each function queues work on the device's stream.
#ifndef LT_CUDA_KERNELS_KERNELS_H
#define LT_CUDA_KERNELS_KERNELS_H

#include "cuda/host/device.h"

#ifdef __cplusplus
extern "C" {
#endif

// lt_cuda_run_COPY and so on: an op without its kernel does not link.
#define LT_CUDA_DECLARE(constant, name) \
    lt_code lt_cuda_run_##constant(lt_cuda_device *device, const lt_call *call, lt_error *err);
LT_KERNELS(LT_CUDA_DECLARE)

// A small copy that shares a launch with others; see host/copies.c.
typedef struct {
    const void *from;
    void *to;
    int32_t *faults; // NULL unless it narrows floats
    lt_dtype from_type, to_type;
    int32_t items;
    int32_t first_block;             // of the launch
    int32_t rank;                    // 0 with LT_BYTE: the items are consecutive
    int32_t shape[LT_MAX_RANK];      // the last axis first
    int64_t strides[LT_MAX_RANK][2]; // of `from` and `to`
} lt_cuda_copy;

typedef struct {
    int blocks, threads;
} lt_cuda_copy_grid;

// Describes a call of LT_OP_COPY whose source is not scaled. It queues nothing.
lt_cuda_copy lt_cuda_describe_copy(const lt_call *call);
// Sets each copy's `first_block`. It queues nothing.
lt_cuda_copy_grid lt_cuda_plan_copies(lt_cuda_copy *list, int count);
// The list is in the card's memory, and none of its copies touches what another writes.
lt_code lt_cuda_run_copies(lt_cuda_device *device, const lt_cuda_copy *list, int count,
                           lt_cuda_copy_grid grid, lt_error *err);
lt_code lt_cuda_run_copy(lt_cuda_device *device, const lt_cuda_copy *copy, lt_error *err);

lt_code lt_cuda_probe_tensor_cores(lt_backend *backend, const lt_tensor *operands,
                                   const lt_tensor *products, lt_error *err);

#ifdef __cplusplus
}
#endif

#endif
