// The causal convolution. A task takes one sequence through a band of channels.
#include "cpu/kernels/sequences.h"

enum { X = 1, WEIGHT, BIAS };
enum { BAND = 512 };

static void record_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const lt_call *call = ((const recurrent_job *)argument)->call;
    for (int64_t row = begin; row < end; row++) {
        float *record = own_record(call, row);
        if (record)
            copy_floats(record, row_of(&call->inputs[X], row), call->inputs[X].shape[1]);
    }
}

// The input at a position that is not after the row's own; NULL before the sequence's start.
static const float *input_at(const recurrent_job *job, int64_t first_row, int64_t row,
                             int32_t position) {
    if (position < 0)
        return NULL;
    while (row > first_row && lt_recurrent_row_at(job->call, row).position > position)
        row--;
    const lt_recurrent_row nearest = lt_recurrent_row_at(job->call, row);
    if (nearest.position == position)
        return row_of(&job->call->inputs[X], row);
    if (row > first_row || position >= nearest.known)
        return record_of(job->call, &nearest, position);
    const int64_t index = job->form->convolution_width - 1 - (nearest.known - position);
    return nearest.from + lt_matrix_floats(job->form) + index * lt_convolved_channels(job->form);
}

static void convolve_row(const recurrent_job *job, int64_t first_row, int64_t index, int64_t begin,
                         int64_t count) {
    static const float zeros[BAND];
    const lt_tensor *in = job->call->inputs;
    const lt_recurrent_row row = lt_recurrent_row_at(job->call, index);
    const int width = job->form->convolution_width;
    float *out = (float *)row_of(&job->call->outputs[0], index) + begin;
    if (row.position < 0) {
        copy_floats(out, zeros, count);
        return;
    }
    const float *window[LT_MAX_CONVOLUTION_WIDTH];
    for (int i = 0; i < width; i++) {
        const float *input = input_at(job, first_row, index, row.position - (width - 1) + i);
        window[i] = input ? input + begin : zeros;
    }
    const float *weight = (const float *)lt_data(&in[WEIGHT]) + begin;
    const float *bias = lt_present(&in[BIAS]) ? (const float *)lt_data(&in[BIAS]) + begin : zeros;
    const int64_t weight_stride = in[WEIGHT].strides[0];
    for (int64_t at = 0; at < count; at += LANES) {
        vec sum = load_part(bias + at, count - at);
        for (int i = 0; i < width; i++)
            sum = fused(load_part(window[i] + at, count - at),
                        load_part(weight + i * weight_stride + at, count - at), sum);
        store_part(out + at, sum, count - at);
    }
    // Oldest first, so that a state which is its own source shifts in place.
    for (int i = 1; row.to && i < width; i++)
        memmove(row.to + lt_matrix_floats(job->form) + (i - 1) * in[X].shape[1] + begin, window[i],
                (size_t)count * sizeof(float));
}

static void convolve_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const recurrent_job *job = argument;
    const int64_t channels = job->call->inputs[X].shape[1];
    for (int64_t task = begin; task < end; task++) {
        const int64_t *rows = job->starts + task % job->sequences;
        const int64_t first = task / job->sequences * BAND;
        for (int64_t row = rows[0]; row < rows[1]; row++)
            convolve_row(job, rows[0], row, first, lt_min(BAND, channels - first));
    }
}

lt_code KERNEL(CONVOLVE)(lt_backend *backend, const lt_call *call, lt_error *err) {
    const int64_t rows = call->inputs[X].shape[0], channels = call->inputs[X].shape[1];
    recurrent_job job;
    LT_TRY(find_sequences(backend, call, 0, &job, err));
    if (lt_present(&call->outputs[1]))
        lt_cpu_split(job.cpu, rows, (double)channels / 2, record_range, &job);
    lt_cpu_split(job.cpu, job.sequences * lt_div_up(channels, BAND),
                 (double)rows * BAND / (double)job.sequences, convolve_range, &job);
    return LT_OK;
}
