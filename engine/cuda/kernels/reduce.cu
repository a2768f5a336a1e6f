// Reductions and running totals along an axis, and the softmax.
#include "cuda/kernels/block.cuh"

namespace {

struct reduce_task {
    const float *from;
    void *to;
    int64_t outputs, n, inner;
    lt_reduction reduction;
    bool onto;
};

DEVICE const float *first_item(const reduce_task &task, int64_t output) {
    int64_t inner = divide(&output, task.inner);
    return task.from + output * task.n * task.inner + inner;
}

// A thread for each output takes its items in order.
__global__ void reduce_in_order_kernel(const reduce_task task) {
    FOR_EACH_ITEM(output, task.outputs) {
        const float *items = first_item(task, output);
        if (task.reduction == LT_ARGMAX) {
            rank_key best = key_of(-INFINITY, 0);
            for (int64_t i = 0; i < task.n; i++)
                best = larger(best, key_of(items[i * task.inner], i));
            ((int32_t *)task.to)[output] = index_of(best);
            continue;
        }
        float *to = (float *)task.to + output, total = task.onto ? *to : neutral(task.reduction);
        for (int64_t i = 0; i < task.n; i++)
            total = fold(task.reduction, total, items[i * task.inner]);
        *to = total;
    }
}

// A block for each output. A thread's own sum is in double, since it may be of millions.
__global__ void __launch_bounds__(MAX_THREADS) reduce_in_block_kernel(const reduce_task task) {
    const float *items = first_item(task, blockIdx.x);
    if (task.reduction == LT_ARGMAX) {
        int32_t best = block_argmax(items, task.n, task.inner);
        if (threadIdx.x == 0)
            ((int32_t *)task.to)[blockIdx.x] = best;
        return;
    }
    float total = neutral(task.reduction);
    double sum = 0;
    FOR_BLOCK_ITEM(i, task.n) {
        if (task.reduction == LT_SUM)
            sum += items[i * task.inner];
        else
            total = fold(task.reduction, total, items[i * task.inner]);
    }
    total = fold_block(task.reduction, task.reduction == LT_SUM ? (float)sum : total);
    if (threadIdx.x == 0)
        ((float *)task.to)[blockIdx.x] = total;
}

struct cumulate_task {
    const float *from, *cuts;
    float *to;
    int64_t lines, n, inner;
    lt_cumulate_attributes how;
};

// A thread for each line takes its items in order, since the order is part of the result.
__global__ void cumulate_kernel(const cumulate_task task) {
    FOR_EACH_ITEM(line, task.lines) {
        int64_t outer = line;
        const int64_t column = divide(&outer, task.inner),
                      first = outer * task.n * task.inner + column;
        float total = 0;
        double wide = 0;
        for (int64_t i = 0; i < task.n; i++) {
            const int64_t at = first + (task.how.backwards ? task.n - 1 - i : i) * task.inner;
            const float item = task.from[at];
            if (i == 0 || (task.cuts && task.cuts[task.how.backwards ? at + task.inner : at] != 0))
                wide = total = item;
            else if (task.how.in_double && task.how.reduction == LT_SUM)
                total = (float)(wide += item);
            else
                total = fold(task.how.reduction, total, item);
            task.to[at] = total;
        }
    }
}

// A block for each row. Entry i is thread i % MAX_THREADS's however long the row is, so trailing
// entries of -inf only add zeros.
__global__ void __launch_bounds__(MAX_THREADS)
    softmax_kernel(rows_of<const float> from, rows_of<float> to, int64_t n,
                   lt_softmax_attributes how, const float *sinks, int64_t period) {
    const float sink = sinks ? sinks[blockIdx.x % period] : -INFINITY;
    const float *x = row_at(from, blockIdx.x);
    float *y = row_at(to, blockIdx.x), top = sink, sum = 0;
    FOR_BLOCK_ITEM(i, n) {
        top = fold(LT_MAX, top, x[i]);
    }
    top = fold_block(LT_MAX, top);
    FOR_BLOCK_ITEM(i, n) {
        sum += expf(x[i] - top);
    }
    sum = fold_block(LT_SUM, sum) + expf(sink - top);
    float log_sum = logf(sum);
    bool zero = how.empty_is_zero && top == -INFINITY;
    FOR_BLOCK_ITEM(i, n) {
        y[i] = zero ? 0.0F : how.log ? x[i] - top - log_sum : expf(x[i] - top) / sum;
    }
}

} // namespace

lt_code lt_cuda_run_REDUCE(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_reduce_attributes *how = (const lt_reduce_attributes *)call->attributes;
    const lt_tensor *from = &call->inputs[0];
    reduce_task task = {(const float *)address(from),
                        address(&call->outputs[0]),
                        from->shape[0] * from->shape[2],
                        from->shape[1],
                        from->shape[2],
                        how->reduction,
                        how->onto};
    // Neighbouring threads should read neighbouring items, and none should have very many.
    bool in_order = task.n <= 64 || (task.inner >= WARP && task.n <= 1024);
    if (how->onto || in_order)
        return launch(device, err, each_item(device, task.outputs), reduce_in_order_kernel, task);
    return launch(device, err, {task.outputs, threads_for(task.n, 8), 0}, reduce_in_block_kernel,
                  task);
}

lt_code lt_cuda_run_CUMULATE(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *from = &call->inputs[0];
    cumulate_task task = {(const float *)address(from),
                          (const float *)address(&call->inputs[1]),
                          (float *)address(&call->outputs[0]),
                          from->shape[0] * from->shape[2],
                          from->shape[1],
                          from->shape[2],
                          *(const lt_cumulate_attributes *)call->attributes};
    return launch(device, err, each_item(device, task.lines), cumulate_kernel, task);
}

lt_code lt_cuda_run_SOFTMAX(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *to = &call->outputs[0];
    return launch(device, err, {to->shape[0], threads_for(to->shape[1], 1), 0}, softmax_kernel,
                  as_rows<const float>(&call->inputs[0]), as_rows<float>(to), to->shape[1],
                  *(const lt_softmax_attributes *)call->attributes,
                  (const float *)address(&call->inputs[1]), call->inputs[1].shape[0]);
}
