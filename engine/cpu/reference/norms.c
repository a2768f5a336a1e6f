#include "cpu/reference/reference.h"

#include <stdlib.h>

enum { X, GAIN, BIAS, RESIDUAL };
enum { Y, RSTD, SUM };

static float optional(const lt_tensor *tensor, int64_t index, float otherwise) {
    return lt_present(tensor) ? (float)lt_reference_get(tensor, index) : otherwise;
}

// What is normed at column i of the row that starts at `first`. A sum is rounded as if stored.
static double norm_input(const lt_call *call, int64_t first, int64_t i) {
    lt_norm_placement placement = ((const lt_norm_attributes *)call->attributes)->placement;
    float x = (float)lt_reference_get(&call->inputs[X], first + i);
    if (placement != LT_NORM_PRE && placement != LT_NORM_POST)
        return x;
    if (call->op == LT_OP_RMS_NORM)
        x += optional(&call->inputs[BIAS], i, 0);
    x += (float)lt_reference_get(&call->inputs[RESIDUAL], first + i);
    return lt_reference_round(call->inputs[X].dtype, x);
}

static double with_gain(const lt_call *call, double normed, int64_t i) {
    const lt_norm_attributes *how = call->attributes;
    lt_dtype dtype = call->inputs[X].dtype;
    double gain = optional(&call->inputs[GAIN], i, how->gemma ? 0 : 1);
    if (call->op == LT_OP_LAYER_NORM)
        return normed * gain + optional(&call->inputs[BIAS], i, 0);
    if (how->gemma && !how->half_precision)
        return normed * (1 + gain);
    if (how->gemma)
        gain = lt_reference_round(dtype, 1 + gain);
    return lt_reference_round(dtype, normed) * gain;
}

static void norm_row(const lt_call *call, int64_t row, int64_t width, double *values) {
    const lt_norm_attributes *how = call->attributes;
    int64_t first = row * width;
    double mean = 0, square = 0;
    for (int64_t i = 0; i < width; i++)
        values[i] = norm_input(call, first, i);
    for (int64_t i = 0; call->op == LT_OP_LAYER_NORM && i < width; i++)
        mean += values[i];
    mean /= (double)width;
    for (int64_t i = 0; i < width; i++)
        square += (values[i] - mean) * (values[i] - mean);
    double rstd = 1 / sqrt(square / (double)width + how->epsilon);
    if (how->half_precision) // but the squares, which pass float16's range from 256 on, stay wide
        rstd = lt_reference_round(LT_F16, rstd);
    if (how->rstd)
        lt_reference_set(&call->outputs[RSTD], row, rstd);
    for (int64_t i = 0; i < width; i++) {
        double y = with_gain(call, (values[i] - mean) * rstd, i);
        if (how->placement == LT_NORM_THEN_ADD)
            y = lt_reference_round(call->inputs[X].dtype, y) +
                lt_reference_get(&call->inputs[RESIDUAL], first + i);
        if (how->placement == LT_NORM_PRE)
            lt_reference_set(&call->outputs[SUM], first + i, values[i]);
        lt_reference_set(&call->outputs[Y], first + i, y);
    }
}

LT_REFERENCE_KERNEL(RMS_NORM) {
    const lt_tensor *x = &call->inputs[X];
    int64_t width = 1;
    for (int i = 1; i <= ((const lt_norm_attributes *)call->attributes)->axes; i++)
        width *= x->shape[x->rank - i];
    double *values = calloc((size_t)width, sizeof *values);
    if (!values)
        return lt_fail_memory(err);
    for (int64_t row = 0; row < lt_elements(x) / width; row++)
        norm_row(call, row, width, values);
    free(values);
    return LT_OK;
}

// This op shares the loops above, which look at the call's op.
LT_REFERENCE_KERNEL(LAYER_NORM) {
    return lt_reference_RMS_NORM(backend, call, err);
}
