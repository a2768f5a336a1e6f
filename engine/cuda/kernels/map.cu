// The kernels that run elementwise functions: map, and the ops on a step's rows.
#include "cuda/kernels/program.cuh"

namespace {

enum { MAP_TENSORS = (int)LT_PROGRAM_INPUTS + (int)LT_PROGRAM_OUTPUTS, ROW_OP_THREADS = 512 };

struct map_task {
    lt_program program;
    float *data[MAP_TENSORS]; // the inputs, then from LT_PROGRAM_INPUTS the outputs
    walk<MAP_TENSORS> plan;
};

__global__ void __launch_bounds__(ITEM_THREADS) map_kernel(const __grid_constant__ map_task task) {
    float registers[PROGRAM_REGISTERS];
    registers[0] = 0;
    FOR_EACH_ITEM(item, task.plan.items) {
        int64_t at[MAP_TENSORS];
        locate(task.plan, item, at);
#pragma unroll
        for (int i = 0; i < LT_PROGRAM_INPUTS; i++)
            if (i < task.program.inputs)
                registers[i] = task.data[i][at[i]];
        run_program(task.program, registers);
#pragma unroll
        for (int i = 0; i < LT_PROGRAM_OUTPUTS; i++)
            if (i < task.program.outputs)
                task.data[LT_PROGRAM_INPUTS + i][at[LT_PROGRAM_INPUTS + i]] =
                    registers[task.program.results[i]];
    }
}

// The program's first output, which a dot product multiplies by its second.
DEVICE float compute(const lt_row_op &op, float value, int64_t i, int64_t j) {
    float registers[PROGRAM_REGISTERS];
    registers[0] = value;
    for (int input = 1; input < op.program->inputs; input++) {
        const lt_row_input &operand = op.inputs[input - 1];
        registers[input] = operand.data[i * operand.strides[0] + j * operand.strides[1]];
    }
    run_program(*op.program, registers);
    const float first = registers[op.program->results[0]];
    return op.kind == LT_ROW_DOT ? first * registers[op.program->results[1]] : first;
}

// The whole block takes a lone sum, and a warp each of several. The order of summing depends on the
// op and the row's width alone, so a row has the same bits in any batch.
DEVICE void add_up(const lt_row_op &op, const float *row) {
    const bool lone = op.shape[0] == 1;
    const int team = lone ? (int)blockDim.x : (int)WARP, member = (int)threadIdx.x % team;
    for (int64_t i = (int)threadIdx.x / team; i < op.shape[0]; i += (int)blockDim.x / team) {
        float sum = 0;
        for (int64_t j = member; j < op.shape[1]; j += team)
            sum += compute(op, row[op.first + i * op.strides[0] + j * op.strides[1]], i, j);
        sum = lone ? fold_block(LT_SUM, sum) : fold_warp(LT_SUM, sum);
        if (member == 0)
            op.memory[i] = sum;
    }
}

DEVICE void move_or_edit(const lt_row_op &op, float *row) {
    FOR_BLOCK_ITEM(item, (int64_t)op.shape[0] * op.shape[1]) {
        int64_t i = item, j = divide(&i, op.shape[1]);
        float *element = row + op.first + i * op.strides[0] + j * op.strides[1];
        if (op.kind == LT_ROW_SAVE)
            op.memory[item] = *element;
        else
            *element = op.kind == LT_ROW_LOAD ? op.memory[item] : compute(op, *element, i, j);
    }
}

// A block for each row. The ops are data, so a graph replays whichever a step has.
__global__ void __launch_bounds__(ROW_OP_THREADS)
    row_ops_kernel(rows_of<float> value, const int32_t *starts, const lt_row_op *ops) {
    float *row = row_at(value, blockIdx.x);
    for (int32_t at = starts[blockIdx.x], end = starts[blockIdx.x + 1]; at < end; at++) {
        const lt_row_op op = ops[at];
        if (op.kind == LT_ROW_SUM || op.kind == LT_ROW_DOT)
            add_up(op, row);
        else
            move_or_edit(op, row);
        __syncthreads();
    }
}

} // namespace

lt_code lt_cuda_run_MAP(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    map_task task = {*(const lt_program *)call->attributes, {}, {}};
    const int64_t *strides[MAP_TENSORS] = {};
    for (int i = 0; i < task.program.inputs; i++) {
        task.data[i] = (float *)address(&call->inputs[i]);
        strides[i] = call->inputs[i].strides;
    }
    for (int i = 0; i < task.program.outputs; i++) {
        task.data[LT_PROGRAM_INPUTS + i] = (float *)address(&call->outputs[i]);
        strides[LT_PROGRAM_INPUTS + i] = call->outputs[i].strides;
    }
    task.plan = plan_walk(call->outputs[0].shape, 0, call->outputs[0].rank, strides);
    return launch(device, err, each_item(device, task.plan.items), map_kernel, task);
}

lt_code lt_cuda_run_ROW_OPS(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *value = &call->outputs[0];
    return launch(device, err,
                  {value->shape[0], threads_for(value->shape[1], 2, ROW_OP_THREADS), 0},
                  row_ops_kernel, as_rows<float>(value), (const int32_t *)address(&call->inputs[0]),
                  (const lt_row_op *)address(&call->inputs[1]));
}
