// The ops on a step's rows. Each has the bits of the ops that it stands for: a map, a reduction
// (rows.h) or a product (tile.h).
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/program.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/tile.h"

// A dot product's blocks are chains of dependent instructions, so several go side by side.
enum { CHAINS = 4, STRETCH = CHAINS * DEPTH };

// Whether the op's selection, and each of its inputs, is one run.
static bool is_one_run(const lt_row_op *op, int inputs) {
    int64_t length = op->shape[1];
    bool merges = op->strides[0] == op->strides[1] * length;
    for (int i = 1; i < inputs; i++)
        merges &= op->inputs[i - 1].strides[0] == op->inputs[i - 1].strides[1] * length;
    return merges;
}

// The selection and the op's `count` - 1 other inputs, from element (i, j) on along an axis.
static void find_inputs(const lt_row_op *op, float *row, int64_t i, int64_t j, int along, int count,
                        strided *inputs) {
    inputs[0] =
        (strided){row + op->first + i * op->strides[0] + j * op->strides[1], op->strides[along]};
    for (int n = 1; n < count; n++) {
        const lt_row_input *input = &op->inputs[n - 1];
        inputs[n] = (strided){(float *)input->data + i * input->strides[0] + j * input->strides[1],
                              input->strides[along]};
    }
}

static void move_or_edit(const lt_row_op *op, float *row) {
    static const lt_program identity = {.inputs = 1, .outputs = 1};
    const lt_program *program = op->kind == LT_ROW_EDIT ? op->program : &identity;
    lt_program first_output;
    if (program->outputs > 1) {
        first_output = *program;
        first_output.outputs = 1;
        program = &first_output;
    }
    int along = op->shape[1] != 1;
    int64_t length = (int64_t)op->shape[0] * op->shape[1], runs = length > 0;
    if (along && !is_one_run(op, program->inputs))
        length = op->shape[1], runs = op->shape[0];
    for (int64_t at = 0; at < runs; at++) {
        strided inputs[LT_PROGRAM_INPUTS];
        find_inputs(op, row, at, 0, along, program->inputs, inputs);
        strided output = inputs[0];
        if (op->kind != LT_ROW_EDIT)
            *(op->kind == LT_ROW_SAVE ? &output : inputs) = (strided){op->memory + at * length, 1};
        run_program(program, inputs, &output, length);
    }
}

// Adds the blocks of a stretch to `total`. Its last block is padded with products of -0, since
// adding that changes no bit.
static float add_blocks(float total, float *a, float *b, int64_t count) {
    const int64_t depth = lt_min(count, DEPTH), blocks = lt_div_up(count, DEPTH);
    for (int64_t at = count; at < blocks * depth; at++)
        a[at] = -0.0F, b[at] = 0;
    vec chains[CHAINS] = {0};
    for (int64_t k = 0; k < depth; k++) {
        UNROLLED for (int64_t i = 0; i < CHAINS; i++) {
            if (i < blocks)
                chains[i] = fused(splat(a[i * DEPTH + k]), splat(b[i * DEPTH + k]), chains[i]);
        }
    }
    for (int64_t i = 0; i < blocks; i++)
        total += chains[i][0];
    return total;
}

static float add_up(const lt_row_op *op, float *row, int64_t i) {
    _Alignas(CACHE_LINE) float values[2][STRETCH];
    const strided outputs[] = {{values[0], 1}, {values[1], 1}};
    double sum = 0;
    float dot = op->shape[1] > 0 ? -0.0F : 0;
    for (int64_t first = 0; first < op->shape[1]; first += STRETCH) {
        const int64_t count = lt_min(STRETCH, op->shape[1] - first);
        strided inputs[LT_PROGRAM_INPUTS];
        find_inputs(op, row, i, first, 1, op->program->inputs, inputs);
        run_program(op->program, inputs, outputs, count);
        if (op->kind == LT_ROW_DOT)
            dot = add_blocks(dot, values[0], values[1], count);
        for (int64_t at = 0; op->kind == LT_ROW_SUM && at < count; at += SUM_UNIT)
            sum += row_sum(values[0] + at, lt_min(SUM_UNIT, count - at));
    }
    return op->kind == LT_ROW_DOT ? dot : (float)sum;
}

static void run_op(const lt_row_op *op, float *row) {
    if (op->kind != LT_ROW_SUM && op->kind != LT_ROW_DOT) {
        move_or_edit(op, row);
        return;
    }
    for (int64_t i = 0; i < op->shape[0]; i++)
        op->memory[i] = add_up(op, row, i);
}

static void row_ops_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const lt_call *call = ((const kernel_job *)argument)->call;
    const int32_t *starts = lt_data(&call->inputs[0]);
    for (int64_t row = begin; row < end; row++)
        for (int32_t op = starts[row]; op < starts[row + 1]; op++)
            run_op((const lt_row_op *)lt_data(&call->inputs[1]) + op,
                   row_of(&call->outputs[0], row));
}

lt_code KERNEL(ROW_OPS)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    const int32_t *starts = lt_data(&call->inputs[0]);
    int64_t rows = call->outputs[0].shape[0], width = call->outputs[0].shape[1];
    double ops_a_row = (double)(starts[rows] - starts[0]) / (double)rows;
    return split_call(backend, call, rows, ops_a_row * (double)width / 2, row_ops_range);
}
