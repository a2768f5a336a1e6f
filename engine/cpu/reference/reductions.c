#include "cpu/reference/reference.h"

#include <stdlib.h>

// Whether a comes before b in a ranking: NaN first, then the largest.
static bool outranks(double a, double b) {
    return a > b || (isnan(a) && !isnan(b));
}

double lt_reference_combine(lt_reduction reduction, double total, double item) {
    if (reduction == LT_SUM)
        return total + item;
    return (reduction == LT_MIN ? outranks(-item, -total) : outranks(item, total)) ? item : total;
}

static double reduce_line(lt_reduction reduction, const float *items, int64_t n, int64_t stride) {
    double total = n > 0 ? items[0] : 0;
    int64_t best = 0;
    for (int64_t i = 1; i < n; i++) {
        if (outranks(items[i * stride], total))
            best = i;
        total = lt_reference_combine(reduction, total, items[i * stride]);
    }
    return reduction == LT_ARGMAX ? (double)best : total;
}

LT_REFERENCE_KERNEL(REDUCE) {
    const lt_reduce_attributes *how = call->attributes;
    const lt_tensor *out = &call->outputs[0];
    const float *source = lt_data(&call->inputs[0]);
    int64_t n = call->inputs[0].shape[1], inner = out->shape[1];
    for (int64_t i = 0, count = lt_elements(out); i < count; i++) {
        const float *items = source + i / inner * n * inner + i % inner;
        if (!how->onto)
            lt_reference_set(out, i, reduce_line(how->reduction, items, n, inner));
        for (int64_t j = 0; how->onto && j < n; j++)
            lt_reference_set(
                out, i,
                lt_reference_combine(how->reduction, lt_reference_get(out, i), items[j * inner]));
    }
    return LT_OK;
}

LT_REFERENCE_KERNEL(CUMULATE) {
    const lt_cumulate_attributes *how = call->attributes;
    const lt_tensor *items = &call->inputs[0], *cuts = &call->inputs[1];
    const int64_t n = items->shape[1], inner = items->shape[2];
    for (int64_t line = 0; line < items->shape[0] * inner; line++) {
        double total = 0;
        for (int64_t i = 0; i < n; i++) {
            const int64_t at =
                (line / inner * n + (how->backwards ? n - 1 - i : i)) * inner + line % inner;
            const bool starts =
                i == 0 ||
                (lt_present(cuts) && lt_reference_get(cuts, how->backwards ? at + inner : at) != 0);
            const double item = lt_reference_get(items, at);
            total = starts ? item : lt_reference_combine(how->reduction, total, item);
            total = how->in_double ? total : (float)total;
            lt_reference_set(&call->outputs[0], at, total);
        }
    }
    return LT_OK;
}

void lt_reference_softmax(const float *row, float *out, int64_t n, lt_softmax_attributes how,
                          float sink) {
    double largest = reduce_line(LT_MAX, row, n, 1);
    largest = sink > largest ? sink : largest;
    double sum = exp(sink - largest);
    for (int64_t i = 0; i < n; i++)
        sum += exp(row[i] - largest);
    for (int64_t i = 0; i < n; i++) {
        if (how.empty_is_zero && largest == -INFINITY)
            out[i] = 0;
        else
            out[i] = (float)(how.log ? row[i] - largest - log(sum) : exp(row[i] - largest) / sum);
    }
}

LT_REFERENCE_KERNEL(SOFTMAX) {
    const lt_tensor *source = &call->inputs[0], *sinks = &call->inputs[1];
    for (int64_t row = 0; row < source->shape[0]; row++)
        lt_reference_softmax(
            lt_reference_row(source, row), lt_reference_row(&call->outputs[0], row),
            source->shape[1], *(const lt_softmax_attributes *)call->attributes,
            lt_reference_sink(sinks, lt_present(sinks) ? row % sinks->shape[0] : 0));
    return LT_OK;
}

static int compare_ranks(const void *left, const void *right, void *values) {
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    const float *row = values;
    return outranks(row[a], row[b]) ? -1 : outranks(row[b], row[a]) ? 1 : (a > b) - (a < b);
}

static int compare_rising(const void *left, const void *right, void *values) {
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    const float *row = values;
    return outranks(row[b], row[a]) ? -1 : outranks(row[a], row[b]) ? 1 : (a > b) - (a < b);
}

int32_t *lt_reference_ranking(const float *row, int64_t n) {
    int32_t *order = calloc((size_t)n, sizeof *order);
    if (!order)
        return NULL;
    for (int32_t i = 0; i < n; i++)
        order[i] = i;
    qsort_r(order, (size_t)n, sizeof *order, compare_ranks, (void *)row);
    return order;
}

LT_REFERENCE_KERNEL(TOPK) {
    const lt_tensor *source = &call->inputs[0];
    int64_t k = call->outputs[0].shape[1];
    for (int64_t row = 0; row < source->shape[0]; row++) {
        const float *values = lt_reference_row(source, row);
        int32_t *order = lt_reference_ranking(values, source->shape[1]);
        if (!order)
            return lt_fail_memory(err);
        if (((const lt_topk_attributes *)call->attributes)->smallest)
            qsort_r(order, (size_t)source->shape[1], sizeof *order, compare_rising, (void *)values);
        for (int64_t i = 0; i < k; i++) {
            lt_reference_set(&call->outputs[0], row * k + i, values[order[i]]);
            lt_reference_set(&call->outputs[1], row * k + i, order[i]);
        }
        free(order);
    }
    return LT_OK;
}
