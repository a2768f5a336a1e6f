#include "cpu/kernels/epilogue.h"

#include "cpu/kernels/block.h"
#include "cpu/kernels/program.h"
#include "cpu/kernels/rows.h"

enum { ROWS_AHEAD = 2 };

static product_view view_of(const lt_tensor *tensor) {
    const int64_t *strides = tensor->strides + tensor->rank - 2;
    return (product_view){lt_data(tensor), tensor->rank > 2 ? tensor->strides[0] : 0, strides[0],
                          strides[1]};
}

static bool folds_columns(const epilogue *plan, int output) {
    return plan->how->reductions[output] && plan->outputs[output].column_stride == 0;
}

void plan_epilogue(epilogue *plan, const lt_call *call) {
    static const lt_epilogue none = {.program = {.inputs = 1, .outputs = 1}};
    const lt_gemm_attributes *how = call->attributes;
    *plan = (epilogue){.how = how->epilogue ? how->epilogue : &none};
    for (int i = 1; i < plan->how->program.inputs; i++)
        plan->inputs[i] = view_of(&call->inputs[2 + i]);
    for (int i = 0; i < plan->how->program.outputs; i++) {
        plan->outputs[i] = view_of(&call->outputs[i]);
        plan->reduces |= plan->how->reductions[i] != LT_REDUCE_NONE;
        plan->folding_outputs += folds_columns(plan, i);
    }
}

static strided row_in(const product_view *view, const region *part, int64_t row) {
    return (strided){view->data + part->batch * view->batch_stride +
                         (part->row + row) * view->row_stride + part->column * view->column_stride,
                     view->column_stride};
}

static bool find_rows(float_rows *to, const product_view *view, const region *block) {
    *to = (float_rows){row_in(view, block, 0).data, view->row_stride};
    return view->column_stride == 1;
}

bool find_ending(const epilogue *plan, const region *block, ending *found) {
    const lt_program *program = &plan->how->program;
    *found = (ending){.function = LT_FN_IDENTITY};
    int result = 0;
    for (int i = 0; i < program->length; result = LT_PROGRAM_INPUTS + i++) {
        const lt_instruction *step = &program->code[i];
        if (step->function == LT_FN_CONSTANT || step->arguments[0] != result ||
            found->function != LT_FN_IDENTITY)
            return false;
        const int other = step->arguments[1];
        if (lt_function_arguments(step->function) == 1)
            found->function = step->function;
        else if (step->function != LT_FN_ADD || other == 0 || other >= program->inputs ||
                 found->addend_count == MOST_ADDENDS ||
                 !find_rows(&found->addends[found->addend_count++], &plan->inputs[other], block))
            return false;
    }
    return program->outputs == 1 && program->results[0] == result && !plan->reduces &&
           find_rows(&found->out, &plan->outputs[0], block);
}

static void combine(strided total, strided items, int64_t count, lt_reduction reduction) {
    static const lt_program programs[] = {
        [LT_SUM] = {2, 1, 1, .results = {LT_PROGRAM_INPUTS}, .code = {{LT_FN_ADD, {0, 1}}}},
        [LT_MAX] = {2, 1, 1, .results = {LT_PROGRAM_INPUTS}, .code = {{LT_FN_MAXIMUM, {0, 1}}}},
        [LT_MIN] = {2, 1, 1, .results = {LT_PROGRAM_INPUTS}, .code = {{LT_FN_MINIMUM, {0, 1}}}},
    };
    run_program(&programs[reduction], (strided[]){total, items}, &total, count);
}

static float extreme(const float *items, int64_t count, lt_reduction reduction) {
    return reduction == LT_MAX ? row_max(items, count) : row_min(items, count);
}

static void fold_units(float *to, const float *items, int64_t count, lt_reduction reduction) {
    for (int64_t at = 0; at < count; at += SUM_UNIT) {
        int64_t length = lt_min(SUM_UNIT, count - at);
        *to++ = reduction == LT_SUM ? (float)row_sum(items + at, length)
                                    : extreme(items + at, length, reduction);
    }
}

// A block's rows are too short for the processor's own prefetching to predict.
static void prefetch_row(const product_view *view, const region *block, int64_t row) {
    if (row >= block->rows || view->column_stride != 1 || view->row_stride == 0)
        return;
    const float *start = row_in(view, block, row).data;
    for (int64_t at = 0; at < block->columns; at += LINE_FLOATS)
        prefetch((uintptr_t)(start + at));
}

void finish_block(const epilogue *plan, const region *block, float *sums, int64_t sums_stride,
                  partials folded) {
    const lt_program *program = &plan->how->program;
    const lt_reduction *reductions = plan->how->reductions;
    float items[LT_PROGRAM_OUTPUTS][BLOCK_COLUMNS];
    for (int64_t row = 0; row < block->rows; row++) {
        strided inputs[LT_PROGRAM_INPUTS], outputs[LT_PROGRAM_OUTPUTS];
        inputs[0] = (strided){sums + row * sums_stride, 1};
        for (int i = 1; i < program->inputs; i++)
            inputs[i] = row_in(&plan->inputs[i], block, row);
        for (int i = 0; i < program->outputs; i++)
            outputs[i] =
                reductions[i] ? (strided){items[i], 1} : row_in(&plan->outputs[i], block, row);
        for (int i = 1; i < program->inputs; i++)
            prefetch_row(&plan->inputs[i], block, row + ROWS_AHEAD);
        for (int i = 0; i < program->outputs; i++)
            prefetch_row(&plan->outputs[i], block, row + ROWS_AHEAD);
        run_program(program, inputs, outputs, block->columns);

        for (int i = 0; i < program->outputs && plan->reduces; i++) {
            if (folds_columns(plan, i)) {
                fold_units(folded.data, items[i], block->columns, reductions[i]);
                folded.data += folded.units;
            } else if (reductions[i]) {
                combine(row_in(&plan->outputs[i], block, row), outputs[i], block->columns,
                        reductions[i]);
            }
        }
    }
}

void fold_partials(const epilogue *plan, const region *rows, partials folded) {
    for (int64_t row = 0; row < rows->rows && plan->folding_outputs; row++) {
        for (int i = 0; i < plan->how->program.outputs; i++) {
            if (!folds_columns(plan, i))
                continue;
            lt_reduction reduction = plan->how->reductions[i];
            float *total = row_in(&plan->outputs[i], rows, row).data;
            if (reduction == LT_SUM) {
                double sum = 0;
                for (int64_t unit = 0; unit < folded.units; unit++)
                    sum += folded.data[unit];
                *total += (float)sum;
            } else {
                *total = extreme((float[]){*total, extreme(folded.data, folded.units, reduction)},
                                 2, reduction);
            }
            folded.data += folded.units;
        }
    }
}
