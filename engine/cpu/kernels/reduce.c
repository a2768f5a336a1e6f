// The kernels that fold an axis: reduce, cumulate and softmax.
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/head_terms.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

// Up to a vector of neighbouring columns, to be folded down their length.
typedef struct {
    const float *top;
    int64_t length, stride, width;
} columns;

static vec item_of(const columns *from, int64_t index) {
    return load_part(from->top + index * from->stride, from->width);
}

// Sums each column in the same order as row_sum sums a row.
static vec sum_columns(const columns *from) {
    dvec total = {0};
    for (int64_t first = 0; first < from->length; first += SUM_UNIT) {
        // The rounds that would only add padding are left out.
        int64_t count = lt_min(SUM_UNIT, from->length - first), half = SUM_UNIT / 2;
        while (half > 1 && half >= count)
            half /= 2;
        vec unit[SUM_UNIT / 2];
        for (int64_t i = 0; i < half; i++)
            unit[i] = item_of(from, first + i) +
                      (i + half < count ? item_of(from, first + i + half) : splat(0));
        while ((half /= 2) > 0)
            for (int64_t i = 0; i < half; i++)
                unit[i] += unit[i + half];
        total += __builtin_convertvector(unit[0], dvec);
    }
    return __builtin_convertvector(total, vec);
}

static vec fold_columns(const columns *from, lt_reduction reduction, vec total) {
    for (int64_t i = 0; i < from->length; i++) {
        vec item = item_of(from, i);
        if (reduction == LT_SUM)
            total += item;
        else
            total = reduction == LT_MAX ? vec_maximum(total, item) : vec_minimum(total, item);
    }
    return total;
}

static ivec argmax_columns(const columns *from) {
    vec best = item_of(from, 0);
    ivec where = {0};
    for (int32_t i = 1; i < from->length; i++) {
        vec item = item_of(from, i);
        ivec wins = ~(item <= best) & ~is_nan(best);
        best = choose(wins, item, best);
        where = (wins & i) | (~wins & where);
    }
    return where;
}

static void reduce_columns(float *to, const columns *from, const lt_reduce_attributes *how) {
    vec result;
    if (how->onto)
        result = fold_columns(from, how->reduction, load_part(to, from->width));
    else if (how->reduction == LT_SUM)
        result = sum_columns(from);
    else if (how->reduction == LT_ARGMAX)
        result = (vec)argmax_columns(from);
    else // Adding 0 settles a zero's sign as row_max does.
        result = 0.0F + fold_columns(from, how->reduction,
                                     splat(how->reduction == LT_MAX ? -INFINITY : INFINITY));
    store_part(to, result, from->width);
}

static void reduce_row(float *to, const float *row, int64_t length, lt_reduction reduction) {
    if (reduction == LT_SUM)
        *to = (float)row_sum(row, length);
    else if (reduction == LT_ARGMAX)
        *(int32_t *)to = (int32_t)row_argmax(row, length);
    else
        *to = reduction == LT_MAX ? row_max(row, length) : row_min(row, length);
}

static void reduce_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const lt_call *call = ((const kernel_job *)argument)->call;
    const lt_reduce_attributes *how = call->attributes;
    const float *source = lt_data(&call->inputs[0]);
    int64_t length = call->inputs[0].shape[1], inner = call->inputs[0].shape[2];
    int64_t vectors = lt_div_up(inner, LANES);
    for (int64_t item = begin; item < end; item++) {
        int64_t outer = item / vectors, column = item % vectors * LANES;
        float *to = (float *)row_of(&call->outputs[0], outer) + column;
        columns from = {source + outer * length * inner + column, length, inner, inner - column};
        if (inner == 1 && !how->onto)
            reduce_row(to, from.top, length, how->reduction);
        else
            reduce_columns(to, &from, how);
    }
}

lt_code KERNEL(REDUCE)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    const int64_t *shape = call->inputs[0].shape;
    double cycles = 20 + (double)shape[1] * (shape[2] == 1 ? 0.3 : 4);
    return split_call(backend, call, shape[0] * lt_div_up(shape[2], LANES), cycles, reduce_range);
}

// `cuts` may be NULL, and is laid out as the columns are.
static void cumulate_columns(float *to, const columns *from, const float *cuts,
                             const lt_cumulate_attributes *how) {
    vec total = {0};
    dvec wide = {0};
    for (int64_t i = 0; i < from->length; i++) {
        const int64_t at = how->backwards ? from->length - 1 - i : i;
        const vec item = item_of(from, at);
        if (i == 0) {
            total = item;
            wide = __builtin_convertvector(item, dvec);
        } else if (how->reduction == LT_MAX) {
            total = choose(is_nan(total) | (total >= item), total, item);
        } else if (how->in_double) {
            wide += __builtin_convertvector(item, dvec);
            total = __builtin_convertvector(wide, vec);
        } else {
            total += item;
        }
        if (cuts && i > 0) {
            const ivec starts =
                load_part(cuts + (at + how->backwards) * from->stride, from->width) != 0.0F;
            total = choose(starts, item, total);
            for (int lane = 0; how->in_double && lane < LANES; lane++)
                wide[lane] = starts[lane] ? item[lane] : wide[lane];
        }
        store_part(to + at * from->stride, total, from->width);
    }
}

static void cumulate_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const lt_call *call = ((const kernel_job *)argument)->call;
    const float *source = lt_data(&call->inputs[0]);
    const float *cuts = lt_present(&call->inputs[1]) ? lt_data(&call->inputs[1]) : NULL;
    const int64_t length = call->inputs[0].shape[1], inner = call->inputs[0].shape[2];
    const int64_t vectors = lt_div_up(inner, LANES);
    for (int64_t item = begin; item < end; item++) {
        const int64_t column = item % vectors * LANES,
                      first = item / vectors * length * inner + column;
        cumulate_columns((float *)lt_data(&call->outputs[0]) + first,
                         &(columns){source + first, length, inner, inner - column},
                         cuts ? cuts + first : NULL, call->attributes);
    }
}

lt_code KERNEL(CUMULATE)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    const int64_t *shape = call->inputs[0].shape;
    return split_call(backend, call, shape[0] * lt_div_up(shape[2], LANES),
                      20 + 6.0 * (double)shape[1], cumulate_range);
}

static void log_softmax(float *to, const float *row, int64_t count, bool empty_is_zero) {
    float largest = row_max(row, count);
    if (empty_is_zero && largest == -INFINITY) {
        row_fill(to, count, 0);
        return;
    }
    float log_total = (float)log(row_exp(NULL, row, count, largest));
    for (int64_t at = 0; at < count; at += LANES)
        store_part(to + at, load_part(row + at, count - at) - largest - log_total, count - at);
}

static void softmax_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const lt_call *call = ((const kernel_job *)argument)->call;
    const lt_softmax_attributes *how = call->attributes;
    const lt_tensor *sinks = &call->inputs[1];
    const int64_t count = call->inputs[0].shape[1],
                  period = lt_present(sinks) ? sinks->shape[0] : 1;
    for (int64_t row = begin; row < end; row++) {
        float *to = row_of(&call->outputs[0], row);
        const float *from = row_of(&call->inputs[0], row);
        if (how->log)
            log_softmax(to, from, count, how->empty_is_zero);
        else
            row_softmax(to, from, count, how->empty_is_zero, sink_of(sinks, row % period));
    }
}

lt_code KERNEL(SOFTMAX)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    const int64_t *shape = call->inputs[0].shape;
    return split_call(backend, call, shape[0], 100 + 16.0 * (double)shape[1] / LANES,
                      softmax_range);
}
