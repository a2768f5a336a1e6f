// The plain kernels. They are written to be read: one element at a time, summing in double, with
// libm's functions. A packed matrix is stored by columns, so that reading one as if it were not
// packed gives a wrong answer here too.
#ifndef LT_CPU_REFERENCE_REFERENCE_H
#define LT_CPU_REFERENCE_REFERENCE_H

#include "base/util.h"
#include "ops/backend.h"

#include <math.h>

#define LT_REFERENCE_KERNEL_NAME(constant, name) lt_kernel lt_reference_##constant;
LT_KERNELS(LT_REFERENCE_KERNEL_NAME)

// Opens the definition of a kernel, which has `call` and `err`.
#define LT_REFERENCE_KERNEL(constant)                                            \
    lt_code lt_reference_##constant(__attribute__((unused)) lt_backend *backend, \
                                    const lt_call *call, __attribute__((unused)) lt_error *err)

// Elements go by their row-major index in the view. Double holds every type exactly.
void *lt_reference_address(const lt_tensor *tensor, int64_t index);
double lt_reference_get(const lt_tensor *tensor, int64_t index);
// Rounds to float32, then to the tensor's type.
void lt_reference_set(const lt_tensor *tensor, int64_t index, double value);
// The value that a tensor of this type would hold.
double lt_reference_round(lt_dtype dtype, double value);

float lt_reference_function(lt_function function, float a, float b, float c);
// `inputs` and `outputs` are as long as the program says.
void lt_reference_program(const lt_program *program, const float *inputs, float *outputs);
// Sum, max or min.
double lt_reference_combine(lt_reduction reduction, double total, double item);
// `out` may be `row`.
// `sink` is one more entry, which the result leaves out; -inf for none.
void lt_reference_softmax(const float *row, float *out, int64_t n, lt_softmax_attributes how,
                          float sink);
// A head's sink and ALiBi's part of its score, from tensors that may be absent.
float lt_reference_sink(const lt_tensor *sinks, int64_t head);
double lt_reference_alibi(const lt_attention_form *form, const lt_tensor *slopes, int64_t head,
                          int64_t key, int64_t position);
// The indices of a row in topk's order, to be freed. NULL when memory runs out.
int32_t *lt_reference_ranking(const float *row, int64_t n);

// A row of a float32 matrix.
static inline float *lt_reference_row(const lt_tensor *matrix, int64_t row) {
    return (float *)lt_data(matrix) + row * matrix->strides[0];
}

static inline void lt_reference_fault(const lt_call *call, int32_t fault) {
    if (call->faults)
        *call->faults |= fault;
}

// Element i of int32 `indices`, or -1 if it is not below `limit`.
static inline int64_t lt_reference_index(const lt_call *call, const lt_tensor *indices, int64_t i,
                                         int64_t limit) {
    int64_t index = (int64_t)lt_reference_get(indices, i);
    if (index >= 0 && index < limit)
        return index;
    lt_reference_fault(call, LT_FAULT_INDEX);
    return -1;
}

#endif
