// Reading and writing elements of each type, and walking strided tensors.
#ifndef LT_CUDA_KERNELS_ELEMENTS_CUH
#define LT_CUDA_KERNELS_ELEMENTS_CUH

#include "cuda/kernels/launch.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>

#define DEVICE static __device__ __forceinline__
#define HOST_DEVICE static __host__ __device__ __forceinline__

template <typename T> HOST_DEVICE T smaller(T a, T b) {
    return a < b ? a : b;
}

template <typename T> HOST_DEVICE T larger(T a, T b) {
    return a > b ? a : b;
}

DEVICE float widen(float value) {
    return value;
}

DEVICE float widen(__half value) {
    return __half2float(value);
}

DEVICE float widen(__nv_bfloat16 value) {
    return __bfloat162float(value);
}

DEVICE void put(float *to, float value) {
    *to = value;
}

DEVICE void put(__half *to, float value) {
    *to = __float2half_rn(value);
}

DEVICE void put(__nv_bfloat16 *to, float value) {
    *to = __float2bfloat16_rn(value);
}

// Calls the template `function` with the C++ type of a float type.
#define FOR_FLOAT_TYPE(dtype, function, ...)             \
    ((dtype) == LT_F32   ? function<float>(__VA_ARGS__)  \
     : (dtype) == LT_F16 ? function<__half>(__VA_ARGS__) \
                         : function<__nv_bfloat16>(__VA_ARGS__))

// These three are for a float type that is known only when the kernel runs.
DEVICE float load(const void *data, lt_dtype dtype, int64_t at) {
    if (dtype == LT_F32)
        return ((const float *)data)[at];
    if (dtype == LT_BF16)
        return widen(((const __nv_bfloat16 *)data)[at]);
    return widen(((const __half *)data)[at]);
}

DEVICE void store(void *data, lt_dtype dtype, int64_t at, float value) {
    if (dtype == LT_F32)
        put((float *)data + at, value);
    else if (dtype == LT_BF16)
        put((__nv_bfloat16 *)data + at, value);
    else
        put((__half *)data + at, value);
}

DEVICE float round_to(lt_dtype dtype, float value) {
    if (dtype == LT_F32)
        return value;
    return dtype == LT_BF16 ? widen(__float2bfloat16_rn(value)) : widen(__float2half_rn(value));
}

DEVICE bool is_nan(float value) {
    return value != value;
}

DEVICE bool is_finite(float value) {
    return fabsf(value) < INFINITY;
}

DEVICE void raise_fault(int32_t *faults, int32_t fault) {
    if (faults)
        atomicOr(faults, fault);
}

// Where a kernel says that a value was too large for 16 bits.
struct overflow_report {
    int32_t *faults, *rows;
};

static inline overflow_report overflow_report_of(const lt_call *call) {
    return {call->faults, call->overflowed_rows};
}

DEVICE void raise_overflow(const overflow_report &report, int64_t row) {
    raise_fault(report.faults, LT_FAULT_OVERFLOW);
    if (report.rows)
        report.rows[row] = 1;
}

// Gives the remainder, and leaves the quotient. A card divides 64 bits several times slower.
DEVICE int64_t divide(int64_t *value, int64_t by) {
    int64_t whole = *value;
    *value = (whole | by) >> 32 ? whole / by : (int64_t)((uint32_t)whole / (uint32_t)by);
    return whole - *value * by;
}

// NULL for a tensor that is absent or scaled. A packed one is row-major, like its views.
static inline void *address(const lt_tensor *tensor) {
    return lt_present(tensor) && lt_format_of(tensor) == LT_UNSCALED ? lt_data(tensor) : NULL;
}

// What stands in for the address of a view of a scaled matrix, whose panels are single rows.
struct scaled_view {
    const uint8_t *data; // NULL for any other tensor
    lt_scaled_layout layout;
    int64_t columns, offset;
};

static inline scaled_view scaled_view_of(const lt_tensor *tensor) {
    if (lt_format_of(tensor) == LT_UNSCALED)
        return {};
    const lt_buffer *matrix = tensor->buffer;
    return {(const uint8_t *)matrix->data, matrix->scaled, matrix->packed_columns, tensor->offset};
}

// From a float tensor that may be scaled.
DEVICE float load(const void *data, lt_dtype dtype, const scaled_view &scaled, int64_t at) {
    if (!scaled.data)
        return load(data, dtype, at);
    int64_t row = scaled.offset + at;
    const int64_t column = divide(&row, scaled.columns);
    return lt_panel_element(&scaled.layout, scaled.data + row * scaled.layout.panel_bytes, 0,
                            column);
}

// Some axes of N tensors of one shape, with those merged that can be. The last axis comes first.
template <int N> struct walk {
    int64_t items;
    int rank;
    int64_t shape[LT_MAX_RANK];
    int64_t strides[LT_MAX_RANK][N];
};

// Over the axes from `first` up to `end`. A tensor's strides are NULL where it is absent.
template <int N>
static walk<N> plan_walk(const int64_t *shape, int first, int end,
                         const int64_t *const (&strides)[N]) {
    walk<N> plan = {};
    plan.items = 1;
    for (int axis = end - 1; axis >= first; axis--) {
        plan.items *= shape[axis];
        if (shape[axis] == 1)
            continue;
        int last = plan.rank - 1;
        bool merges = last >= 0;
        for (int i = 0; i < N && merges; i++)
            merges = !strides[i] || strides[i][axis] == plan.strides[last][i] * plan.shape[last];
        if (merges) {
            plan.shape[last] *= shape[axis];
            continue;
        }
        for (int i = 0; i < N; i++)
            plan.strides[plan.rank][i] = strides[i] ? strides[i][axis] : 0;
        plan.shape[plan.rank++] = shape[axis];
    }
    return plan;
}

static inline const int64_t *strides_of(const lt_tensor *tensor) {
    return lt_present(tensor) ? tensor->strides : NULL;
}

// Each tensor's offset of the item that comes at `item` in row-major order.
template <int N> DEVICE void locate(const walk<N> &plan, int64_t item, int64_t (&offsets)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        offsets[i] = 0;
#pragma unroll 1
    for (int axis = 0; axis < plan.rank; axis++) {
        int64_t index = axis == plan.rank - 1 ? item : divide(&item, plan.shape[axis]);
#pragma unroll
        for (int i = 0; i < N; i++)
            offsets[i] += index * plan.strides[axis][i];
    }
}

// A tensor [rows, n] or [rows, heads, n] whose last stride is 1.
template <typename T> struct rows_of {
    T *data;
    int64_t row_stride, head_stride;
};

template <typename T> static rows_of<T> as_rows(const lt_tensor *tensor) {
    return {(T *)address(tensor), tensor->strides[0], tensor->rank > 2 ? tensor->strides[1] : 0};
}

template <typename T> DEVICE T *row_at(const rows_of<T> &rows, int64_t row, int64_t head = 0) {
    return rows.data + row * rows.row_stride + head * rows.head_stride;
}

#endif
