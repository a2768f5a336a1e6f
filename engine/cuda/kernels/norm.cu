// RMSNorm and LayerNorm with their residual adds, on strided views.
#include "cuda/kernels/block.cuh"
#include "cuda/kernels/vectors.cuh"

namespace {

enum { X, RESIDUAL, Y, SUM, VIEWS };

struct norm_task {
    lt_norm_attributes how;
    bool centred; // a LayerNorm
    lt_dtype gain_type, bias_type, y_type;
    void *views[VIEWS];
    const void *gain, *bias;
    float *rstd;
    overflow_report overflows;
    walk<VIEWS> rows, within;
};

// A block's row, which its threads take four elements at a time. Where everything is float32 and
// aligned, those are one load; the order of the sums is the same either way.
template <typename T, bool VECTORS> struct norm_row { int64_t starts[VIEWS]; };

DEVICE int64_t offset_of(const norm_task &task, int view, int64_t i) {
    int64_t at[VIEWS];
    locate(task.within, i, at);
    return at[view];
}

// Past the row's end, these two give zeros.
template <typename T, bool VECTORS>
DEVICE void load_quad(const norm_task &task, const norm_row<T, VECTORS> &row, int view,
                      int64_t first, quad_values &values) {
    const T *from = (const T *)task.views[view] + row.starts[view];
    if constexpr (VECTORS) {
        load_vector(values, from + first);
    } else {
#pragma unroll
        for (int i = 0; i < QUAD; i++)
            values[i] =
                first + i < task.within.items ? widen(from[offset_of(task, view, first + i)]) : 0;
    }
}

template <bool VECTORS>
DEVICE void load_weights(const norm_task &task, const void *data, lt_dtype dtype, int64_t first,
                         quad_values &values) {
    if constexpr (VECTORS) {
        load_vector(values, (const float *)data + first);
    } else {
#pragma unroll
        for (int i = 0; i < QUAD; i++)
            values[i] = first + i < task.within.items ? load(data, dtype, first + i) : 0;
    }
}

// Returns whether a value was too large for `dtype`.
template <typename T, bool VECTORS>
DEVICE bool store_quad(const norm_task &task, const norm_row<T, VECTORS> &row, int view,
                       lt_dtype dtype, int64_t first, const quad_values &values) {
    if constexpr (VECTORS)
        return store_vector(task.views[view], dtype, row.starts[view] + first, values);
    bool overflows = false;
#pragma unroll
    for (int i = 0; i < QUAD; i++)
        if (first + i < task.within.items)
            overflows |= store_vector(task.views[view], dtype,
                                      row.starts[view] + offset_of(task, view, first + i),
                                      (const float(&)[1])values[i]);
    return overflows;
}

template <typename T> DEVICE float rounded(float value) {
    T narrow;
    put(&narrow, value);
    return widen(narrow);
}

// The norm's input, which is x, or its sum with the bias and the residual.
template <typename T, bool VECTORS>
DEVICE void load_input(const norm_task &task, const norm_row<T, VECTORS> &row, int64_t first,
                       quad_values &values) {
    load_quad(task, row, X, first, values);
    if (task.how.placement != LT_NORM_PRE && task.how.placement != LT_NORM_POST)
        return;
    quad_values bias = {}, residual;
    const bool has_bias = task.bias && !task.centred;
    if (has_bias)
        load_weights<VECTORS>(task, task.bias, task.bias_type, first, bias);
    load_quad(task, row, RESIDUAL, first, residual);
#pragma unroll
    for (int i = 0; i < QUAD; i++)
        values[i] = rounded<T>((has_bias ? values[i] + bias[i] : values[i]) + residual[i]);
}

template <typename T>
DEVICE float scale_and_shift(const norm_task &task, float normed, float gain, float bias) {
    if (task.centred) {
        normed = task.gain ? normed * gain : normed;
        return task.bias ? normed + bias : normed;
    }
    if (!task.gain)
        return normed;
    if (!task.how.gemma)
        return rounded<T>(normed) * gain;
    return task.how.half_precision ? rounded<T>(normed) * rounded<T>(1.0F + gain)
                                   : normed * (1.0F + gain);
}

template <typename T, bool VECTORS>
DEVICE void finish_quad(const norm_task &task, const norm_row<T, VECTORS> &row, int64_t first,
                        float mean, float rstd) {
    quad_values values, y, gain = {}, bias = {}, residual = {};
    const bool then_adds = task.how.placement == LT_NORM_THEN_ADD;
    load_input(task, row, first, values);
    if (task.gain)
        load_weights<VECTORS>(task, task.gain, task.gain_type, first, gain);
    if (task.bias && task.centred)
        load_weights<VECTORS>(task, task.bias, task.bias_type, first, bias);
    if (then_adds)
        load_quad(task, row, RESIDUAL, first, residual);
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
        y[i] = scale_and_shift<T>(task, (values[i] - mean) * rstd, gain[i], bias[i]);
        y[i] = then_adds ? rounded<T>(y[i]) + residual[i] : y[i];
    }
    if (task.how.placement == LT_NORM_PRE)
        store_quad(task, row, SUM, sizeof(T) == sizeof(float) ? LT_F32 : task.y_type, first,
                   values);
    if (store_quad(task, row, Y, task.y_type, first, y) && sizeof(T) == sizeof(float))
        raise_overflow(task.overflows, blockIdx.x);
}

// A block for each row. Only the last pass writes, and each element is one thread's throughout, so
// outputs may be inputs.
template <typename T, bool VECTORS>
__global__ void __launch_bounds__(MAX_THREADS) norm_kernel(const __grid_constant__ norm_task task) {
    const int64_t n = task.within.items, quads = (n + QUAD - 1) / QUAD;
    norm_row<T, VECTORS> row;
    locate(task.rows, blockIdx.x, row.starts);

    quad_values values;
    float mean = 0, squares = 0;
    if (task.centred) {
        FOR_BLOCK_ITEM(quad, quads) {
            load_input(task, row, quad * QUAD, values);
            mean += (values[0] + values[1]) + (values[2] + values[3]);
        }
        mean = fold_block(LT_SUM, mean) / (float)n;
    }
    FOR_BLOCK_ITEM(quad, quads) {
        load_input(task, row, quad * QUAD, values);
#pragma unroll
        for (int i = 0; i < QUAD; i++) {
            const float value = VECTORS || quad * QUAD + i < n ? values[i] - mean : 0;
            squares = fmaf(value, value, squares);
        }
    }
    float rstd = 1.0F / sqrtf(fold_block(LT_SUM, squares) / (float)n + task.how.epsilon);
    if (task.how.half_precision)
        rstd = rounded<T>(rstd);
    if (task.rstd && threadIdx.x == 0)
        task.rstd[blockIdx.x] = rstd;
    FOR_BLOCK_ITEM(quad, quads) {
        finish_quad(task, row, quad * QUAD, mean, rstd);
    }
}

bool suits_vectors(const lt_call *call, const norm_task &task) {
    bool suits = task.within.rank == 1;
    for (const lt_tensor &input : call->inputs)
        suits = suits && (!lt_present(&input) || (input.dtype == LT_F32 && is_in_quads(&input)));
    const lt_tensor *sum = &call->outputs[2];
    return suits && is_in_quads(&call->outputs[0]) && (!lt_present(sum) || is_in_quads(sum));
}

lt_code run_norm(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *x = &call->inputs[0], *gain = &call->inputs[1], *bias = &call->inputs[2];
    const lt_tensor *views[VIEWS] = {x, &call->inputs[3], &call->outputs[0], &call->outputs[2]};
    norm_task task = {};
    task.how = *(const lt_norm_attributes *)call->attributes;
    task.centred = call->op == LT_OP_LAYER_NORM;
    task.gain = address(gain);
    task.gain_type = gain->dtype;
    task.bias = address(bias);
    task.bias_type = bias->dtype;
    task.y_type = views[Y]->dtype;
    task.rstd = (float *)address(&call->outputs[1]);
    task.overflows = overflow_report_of(call);
    const int64_t *strides[VIEWS];
    for (int view = 0; view < VIEWS; view++) {
        task.views[view] = address(views[view]);
        strides[view] = strides_of(views[view]);
    }
    task.rows = plan_walk(x->shape, 0, x->rank - task.how.axes, strides);
    task.within = plan_walk(x->shape, x->rank - task.how.axes, x->rank, strides);
    return launch(device, err, {task.rows.items, threads_for(task.within.items, QUAD), 0},
                  suits_vectors(call, task) ? norm_kernel<float, true>
                  : x->dtype == LT_F32      ? norm_kernel<float, false>
                  : x->dtype == LT_F16      ? norm_kernel<__half, false>
                                            : norm_kernel<__nv_bfloat16, false>,
                  task);
}

} // namespace

lt_code lt_cuda_run_RMS_NORM(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    return run_norm(device, call, err);
}

lt_code lt_cuda_run_LAYER_NORM(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    return run_norm(device, call, err);
}
