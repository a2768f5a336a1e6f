// The causal convolution: the records, then the results, and then the states, which may replace
// those that the results were made from.
#include "cuda/kernels/sequences.cuh"

namespace {

struct convolve_task {
    recurrent_rows rows;
    rows_of<const float> x, weight;
    const float *bias;
    rows_of<float> out;
    int64_t channels, matrix_floats, turns;
    int width;
};

__global__ void __launch_bounds__(ITEM_THREADS) record_inputs_kernel(const convolve_task task) {
    FOR_EACH_ITEM(item, task.rows.count * task.channels) {
        int64_t index = item, channel = divide(&index, task.channels);
        const lt_recurrent_row row = recurrent_row(task.rows, index);
        if (row.records && row.position >= 0)
            record_of(task.rows, row, row.position)[channel] = row_at(task.x, index)[channel];
    }
}

// At a position that is not after the row's own.
DEVICE float input_at(const convolve_task &task, int64_t index, int32_t position, int64_t channel) {
    if (position < 0)
        return 0;
    lt_recurrent_row nearest = recurrent_row(task.rows, index);
    while (index > 0 && !nearest.starts && nearest.position > position)
        nearest = recurrent_row(task.rows, --index);
    if (nearest.position == position)
        return row_at(task.x, index)[channel];
    if (!nearest.starts || position >= nearest.known)
        return record_of(task.rows, nearest, position)[channel];
    const int64_t age = nearest.known - position;
    return nearest.from[task.matrix_floats + (task.width - 1 - age) * task.channels + channel];
}

__global__ void __launch_bounds__(ITEM_THREADS) convolve_kernel(const convolve_task task) {
    FOR_EACH_ITEM(item, task.rows.count * task.channels) {
        int64_t index = item, channel = divide(&index, task.channels);
        const int32_t position = recurrent_row(task.rows, index).position;
        float sum = task.bias ? task.bias[channel] : 0;
        for (int i = 0; i < task.width; i++)
            sum = fmaf(input_at(task, index, position - (task.width - 1) + i, channel),
                       row_at(task.weight, i)[channel], sum);
        row_at(task.out, index)[channel] = position < 0 ? 0 : sum;
    }
}

// A thread takes one channel through a sequence in order, and each state's oldest input first, so
// that a state which is its own source shifts in place.
__global__ void __launch_bounds__(ITEM_THREADS) keep_inputs_kernel(const convolve_task task) {
    const int64_t channel = (int64_t)(blockIdx.x / task.turns) * blockDim.x + threadIdx.x;
    FOR_EACH_SEQUENCE(first, task.rows, blockIdx.x % task.turns, task.turns) {
        const int64_t end = find_start(task.rows, first, 1);
        for (int64_t index = first; index < end && channel < task.channels; index++) {
            const lt_recurrent_row *row = &task.rows.table[index];
            for (int i = 0; row->to && row->position >= 0 && i < task.width - 1; i++)
                row->to[task.matrix_floats + i * task.channels + channel] =
                    input_at(task, index, row->position - (task.width - 2) + i, channel);
        }
    }
}

} // namespace

lt_code lt_cuda_run_CONVOLVE(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_recurrent_form *form = (const lt_recurrent_form *)call->attributes;
    const int64_t rows = call->inputs[1].shape[0], channels = lt_convolved_channels(form);
    const convolve_task task = {recurrent_rows_of(call),
                                as_rows<const float>(&call->inputs[1]),
                                as_rows<const float>(&call->inputs[2]),
                                (const float *)address(&call->inputs[3]),
                                as_rows<float>(&call->outputs[0]),
                                channels,
                                lt_matrix_floats(form),
                                turns_for(device, rows, lt_div_up(channels, WARP), 64),
                                form->convolution_width};
    if (task.rows.records.data)
        LT_TRY(launch(device, err, each_item(device, rows * channels), record_inputs_kernel, task));
    LT_TRY(launch(device, err, each_item(device, rows * channels), convolve_kernel, task));
    if (!task.rows.table)
        return LT_OK;
    const int threads = threads_for(channels, 1, ITEM_THREADS);
    return launch(device, err, {task.turns * lt_div_up(channels, threads), threads, 0},
                  keep_inputs_kernel, task);
}
