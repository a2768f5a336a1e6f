// The convolution and the scan. A state is rounded to float32 after each position, as one that
// passes from call to call is.
#include "cpu/reference/reference.h"

#include <stdlib.h>

// One sequence of a call: its rows, from `first` to before `end`.
typedef struct {
    const lt_call *call;
    const lt_recurrent_form *form;
    lt_recurrent_row start;
    int64_t first, end;
} sequence;

static int64_t row_count(const lt_call *call) {
    return call->inputs[1].shape[0];
}

static sequence sequence_from(const lt_call *call, int64_t first) {
    sequence it = {call, call->attributes, lt_recurrent_row_at(call, first), first, first + 1};
    while (it.end < row_count(call) && !lt_recurrent_row_at(call, it.end).starts)
        it.end++;
    return it;
}

#define EACH_SEQUENCE(it, call)    \
    for (sequence it = {.end = 0}; \
         (it).end < row_count(call) && ((it) = sequence_from(call, (it).end), true);)

// The row that has the position, or -1.
static int64_t row_at_position(const sequence *it, int32_t position) {
    for (int64_t row = it->first; row < it->end; row++)
        if (lt_recurrent_row_at(it->call, row).position == position)
            return row;
    return -1;
}

static float *record_of(const lt_call *call, const lt_recurrent_row *row, int32_t position) {
    return lt_reference_row(&call->outputs[1], row->slots[position]);
}

// Each row that asks for it puts its part of `input` in its record.
static void write_records(const lt_call *call, int input, int64_t at) {
    const int64_t width = lt_elements(&call->inputs[input]) / row_count(call);
    for (int64_t i = 0; i < row_count(call); i++) {
        const lt_recurrent_row row = lt_recurrent_row_at(call, i);
        for (int64_t j = 0; row.records && row.position >= 0 && j < width; j++)
            record_of(call, &row, row.position)[at + j] =
                (float)lt_reference_get(&call->inputs[input], i * width + j);
    }
}

// The convolution

static float convolved_input(const sequence *it, int32_t position, int64_t channel) {
    const int64_t channels = lt_convolved_channels(it->form);
    if (position < 0)
        return 0;
    if (position < it->start.known) {
        const int64_t index = it->form->convolution_width - 1 - (it->start.known - position);
        return it->start.from[lt_matrix_floats(it->form) + index * channels + channel];
    }
    const int64_t row = row_at_position(it, position);
    return row >= 0 ? lt_reference_row(&it->call->inputs[1], row)[channel]
                    : record_of(it->call, &it->start, position)[channel];
}

static void convolve_element(const sequence *it, int64_t index, int64_t channel) {
    const lt_tensor *weight = &it->call->inputs[2], *bias = &it->call->inputs[3];
    const lt_recurrent_row row = lt_recurrent_row_at(it->call, index);
    const int width = it->form->convolution_width;
    float *out = &lt_reference_row(&it->call->outputs[0], index)[channel];
    *out = 0;
    if (row.position < 0)
        return;
    float window[LT_MAX_CONVOLUTION_WIDTH] = {0};
    double sum = lt_present(bias) ? lt_reference_get(bias, channel) : 0;
    for (int i = 0; i < width; i++) {
        window[i] = convolved_input(it, row.position - (width - 1) + i, channel);
        sum += (double)window[i] * lt_reference_row(weight, i)[channel];
    }
    *out = (float)sum;
    for (int i = 1; row.to && i < width; i++)
        row.to[lt_matrix_floats(it->form) + (i - 1) * weight->shape[1] + channel] = window[i];
}

LT_REFERENCE_KERNEL(CONVOLVE) {
    write_records(call, 1, 0);
    EACH_SEQUENCE(it, call)
    for (int64_t row = it.first; row < it.end; row++)
        for (int64_t channel = 0; channel < call->inputs[1].shape[1]; channel++)
            convolve_element(&it, row, channel);
    return LT_OK;
}

// The scan

// What one position puts into one head.
typedef struct {
    const float *key, *value;
    double decay, beta;
} token;

static float *head_in(const lt_tensor *tensor, int64_t row, int64_t head) {
    return lt_reference_row(tensor, row) + head * tensor->strides[1];
}

static int64_t key_head_of(const lt_recurrent_form *form, int64_t head) {
    return head / (form->heads / form->key_heads);
}

static token token_at(const sequence *it, int32_t position, int64_t head) {
    const lt_tensor *in = it->call->inputs;
    const int64_t row = row_at_position(it, position), key_head = key_head_of(it->form, head);
    if (row >= 0)
        return (token){
            head_in(&in[LT_SCAN_KEYS], row, key_head), head_in(&in[LT_SCAN_VALUES], row, head),
            *head_in(&in[LT_SCAN_DECAYS], row, head), *head_in(&in[LT_SCAN_BETAS], row, head)};
    const float *record = record_of(it->call, &it->start, position);
    const lt_record_layout at = lt_record_layout_of(it->form);
    return (token){record + at.keys + key_head * it->form->key_dim,
                   record + at.values + head * it->form->value_dim, record[at.decays + head],
                   record[at.betas + head]};
}

// Element j of key @ matrix.
static double look_up(const lt_recurrent_form *form, const float *key, const float *matrix,
                      int64_t j) {
    double sum = 0;
    for (int64_t i = 0; i < form->key_dim; i++)
        sum += (double)key[i] * matrix[i * form->value_dim + j];
    return sum;
}

// Element j of what the token writes, before its beta.
static double news_of(const lt_recurrent_form *form, token t, const float *matrix, int64_t j) {
    return t.value[j] - (form->delta_rule ? exp(t.decay) * look_up(form, t.key, matrix, j) : 0);
}

// `after` may be `before`.
static void advance(const lt_recurrent_form *form, token t, const float *before, float *after) {
    const double kept = exp(t.decay);
    for (int64_t j = 0; j < form->value_dim; j++) {
        const double written = t.beta * news_of(form, t, before, j);
        for (int64_t i = 0; i < form->key_dim; i++)
            after[i * form->value_dim + j] =
                (float)(kept * before[i * form->value_dim + j] + t.key[i] * written);
    }
}

static void scan_head(const sequence *it, int64_t head, float *matrix) {
    const lt_recurrent_form *form = it->form;
    const int64_t size = (int64_t)form->key_dim * form->value_dim;
    const size_t bytes = (size_t)size * sizeof *matrix;
    memset(matrix, 0, bytes);
    if (it->start.from)
        memcpy(matrix, it->start.from + head * size, bytes);
    int32_t position = it->start.known;
    for (int64_t index = it->first; index < it->end; index++) {
        const lt_recurrent_row row = lt_recurrent_row_at(it->call, index);
        float *out = head_in(&it->call->outputs[0], index, head);
        memset(out, 0, (size_t)form->value_dim * sizeof *out);
        if (row.position < 0)
            continue;
        for (; position < row.position; position++)
            advance(form, token_at(it, position, head), matrix, matrix);
        if (row.before)
            memcpy(row.before + head * size, matrix, bytes);
        advance(form, token_at(it, position++, head), matrix, matrix);
        if (row.after)
            memcpy(row.after + head * size, matrix, bytes);
        if (row.to)
            memcpy(row.to + head * size, matrix, bytes);
        const float *query =
            head_in(&it->call->inputs[LT_SCAN_QUERIES], index, key_head_of(form, head));
        for (int64_t j = 0; j < form->value_dim; j++)
            out[j] = (float)look_up(form, query, matrix, j);
    }
}

LT_REFERENCE_KERNEL(SCAN) {
    const lt_recurrent_form *form = call->attributes;
    const lt_record_layout at = lt_record_layout_of(form);
    float *matrix = calloc((size_t)form->key_dim * (size_t)form->value_dim, sizeof *matrix);
    if (!matrix)
        return lt_fail_memory(err);
    write_records(call, LT_SCAN_KEYS, at.keys);
    write_records(call, LT_SCAN_VALUES, at.values);
    write_records(call, LT_SCAN_DECAYS, at.decays);
    write_records(call, LT_SCAN_BETAS, at.betas);
    EACH_SEQUENCE(it, call)
    for (int64_t head = 0; head < form->heads; head++)
        scan_head(&it, head, matrix);
    free(matrix);
    return LT_OK;
}

// `slope` is the gradient at the matrix after the row, from later rows, and becomes the one at the
// matrix before it. The matrix after follows `before` in memory.
static void go_back_over_row(const sequence *it, int64_t row, int64_t head, const float *before,
                             double *slope) {
    const lt_recurrent_form *form = it->form;
    const lt_tensor *in = it->call->inputs, *out = it->call->outputs;
    const int64_t keys = form->key_dim, values = form->value_dim;
    const token t = token_at(it, (int32_t)(row - it->first), head);
    const float *query = head_in(&in[LT_SCAN_QUERIES], row, key_head_of(form, head));
    const float *g = head_in(&in[LT_SCAN_GRADIENT], row, head), *after = before + keys * values;
    const double kept = exp(t.decay);
    double at_query[LT_MAX_RECURRENT_KEY_DIM] = {0}, at_key[LT_MAX_RECURRENT_KEY_DIM] = {0};
    double at_decay = 0, at_beta = 0;
    for (int64_t j = 0; j < values; j++) {
        const double news = news_of(form, t, before, j);
        double at_written = 0;
        for (int64_t i = 0; i < keys; i++) {
            at_query[i] += (double)after[i * values + j] * g[j];
            slope[i * values + j] += (double)query[i] * g[j];
            at_written += t.key[i] * slope[i * values + j];
        }
        at_beta += at_written * news;
        head_in(&out[LT_SCAN_AT_VALUES], row, head)[j] = (float)(at_written * t.beta);
        const double at_recalled = form->delta_rule ? -at_written * t.beta : 0;
        for (int64_t i = 0; i < keys; i++) {
            const double decayed = kept * before[i * values + j];
            const double at_decayed = slope[i * values + j] + t.key[i] * at_recalled;
            at_key[i] += slope[i * values + j] * t.beta * news + decayed * at_recalled;
            at_decay += at_decayed * decayed;
            slope[i * values + j] = kept * at_decayed;
        }
    }
    for (int64_t i = 0; i < keys; i++) {
        head_in(&out[LT_SCAN_AT_QUERIES], row, head)[i] = (float)at_query[i];
        head_in(&out[LT_SCAN_AT_KEYS], row, head)[i] = (float)at_key[i];
    }
    head_in(&out[LT_SCAN_AT_RATES], row, 0)[head] = (float)at_decay;
    head_in(&out[LT_SCAN_AT_RATES], row, 1)[head] = (float)at_beta;
}

// It keeps every state.
static bool go_back_over_head(const sequence *it, int64_t head) {
    const int64_t size = (int64_t)it->form->key_dim * it->form->value_dim;
    const int64_t rows = it->end - it->first;
    float *matrices = calloc((size_t)((rows + 1) * size), sizeof *matrices);
    double *slope = calloc((size_t)size, sizeof *slope);
    const bool allocated = matrices && slope;
    for (int64_t i = 0; allocated && i < rows; i++)
        advance(it->form, token_at(it, (int32_t)i, head), matrices + i * size,
                matrices + (i + 1) * size);
    for (int64_t i = rows - 1; allocated && i >= 0; i--)
        go_back_over_row(it, it->first + i, head, matrices + i * size, slope);
    free(matrices);
    free(slope);
    return allocated;
}

LT_REFERENCE_KERNEL(SCAN_BACKWARD) {
    EACH_SEQUENCE(it, call)
    for (int64_t head = 0; head < it.form->heads; head++)
        if (!go_back_over_head(&it, head))
            return lt_fail_memory(err);
    return LT_OK;
}
