#include "cpu/reference/reference.h"

#include <stdlib.h>

enum { OFFSETS = 2, EPILOGUE_INPUTS = 3 };

static void finish(const lt_call *call, int64_t index, float product) {
    const lt_epilogue *epilogue = ((const lt_gemm_attributes *)call->attributes)->epilogue;
    if (!epilogue) {
        lt_reference_set(&call->outputs[0], index, product);
        return;
    }
    float inputs[LT_PROGRAM_INPUTS] = {product}, outputs[LT_PROGRAM_OUTPUTS];
    for (int i = 1; i < epilogue->program.inputs; i++)
        inputs[i] = (float)lt_reference_get(&call->inputs[EPILOGUE_INPUTS + i - 1], index);
    lt_reference_program(&epilogue->program, inputs, outputs);
    for (int i = 0; i < epilogue->program.outputs; i++) {
        const lt_tensor *out = &call->outputs[i];
        double value = outputs[i];
        if (epilogue->reductions[i] != LT_REDUCE_NONE)
            value =
                lt_reference_combine(epilogue->reductions[i], lt_reference_get(out, index), value);
        lt_reference_set(out, index, value);
    }
}

// Multiplies two matrices. The product's first element has the index `first` in the outputs.
static void multiply(const lt_call *call, lt_tensor a, lt_tensor b, int64_t first, double *column) {
    const lt_tensor *product = &call->outputs[0];
    int64_t width = product->shape[product->rank - 1], depth = a.shape[1];
    for (int64_t n = 0; n < b.shape[1]; n++) {
        for (int64_t k = 0; k < depth; k++)
            column[k] = lt_reference_get(&b, k * b.shape[1] + n);
        for (int64_t m = 0; m < a.shape[0]; m++) {
            const float *row = lt_reference_row(&a, m);
            double sum = 0;
            for (int64_t k = 0; k < depth; k++)
                sum += row[k * a.strides[1]] * column[k];
            finish(call, first + m * width + n, (float)sum);
        }
    }
}

// Where a group ends, kept between its start and the axis's length, at which the last one ends.
static int64_t group_end(const lt_call *call, int64_t group, int64_t start, int64_t length) {
    const lt_tensor *offsets = &call->inputs[OFFSETS];
    int64_t given = (int64_t)lt_reference_get(offsets, group);
    int64_t end = group == offsets->shape[0] - 1 ? length : lt_min(lt_max(given, start), length);
    if (end != given)
        lt_reference_fault(call, LT_FAULT_OFFSETS);
    return end;
}

static void multiply_groups(const lt_call *call, lt_grouping along, double *column) {
    lt_tensor a = call->inputs[0], b = call->inputs[1];
    int64_t m = a.shape[a.rank - 2], n = b.shape[b.rank - 1];
    int64_t length = along == LT_ALONG_M ? m : along == LT_ALONG_N ? n : a.shape[1];
    for (int64_t group = 0, start = 0; group < call->inputs[OFFSETS].shape[0]; group++) {
        int64_t count = group_end(call, group, start, length) - start;
        if (along == LT_ALONG_M)
            multiply(call, lt_slice(a, 0, start, count, 1), lt_select(b, 0, group), start * n,
                     column);
        else if (along == LT_ALONG_N)
            multiply(call, lt_select(a, 0, group), lt_slice(b, 1, start, count, 1), start, column);
        else
            multiply(call, lt_slice(a, 1, start, count, 1), lt_slice(b, 0, start, count, 1),
                     group * m * n, column);
        start += count;
    }
}

LT_REFERENCE_KERNEL(GEMM) {
    lt_grouping along = ((const lt_gemm_attributes *)call->attributes)->along;
    lt_tensor a = call->inputs[0], b = call->inputs[1];
    double *column = calloc((size_t)a.shape[a.rank - 1] + 1, sizeof *column);
    if (!column)
        return lt_fail_memory(err);
    if (along != LT_UNGROUPED)
        multiply_groups(call, along, column);
    else if (a.rank == 2)
        multiply(call, a, b, 0, column);
    else
        for (int64_t batch = 0; batch < a.shape[0]; batch++)
            multiply(call, lt_select(a, 0, batch), lt_select(b, 0, batch),
                     batch * a.shape[1] * b.shape[2], column);
    free(column);
    return LT_OK;
}
