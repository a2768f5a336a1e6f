// activation(gate) * up, with the bits that a map gives.
#include "cuda/kernels/program.cuh"
#include "cuda/kernels/vectors.cuh"

namespace {

struct gate_task {
    rows_of<const float> gate, up;
    void *out;
    lt_dtype out_type;
    int64_t out_stride, rows, n;
    int activation;
    overflow_report overflows;
};

enum { ANY_ACTIVATION = -1 };

// A thread takes WIDTH elements at once.
template <int WIDTH, int ACTIVATION>
__global__ void __launch_bounds__(ITEM_THREADS) gate_kernel(const gate_task task) {
    const int activation = ACTIVATION == ANY_ACTIVATION ? task.activation : ACTIVATION;
    FOR_EACH_ITEM(item, task.rows * task.n / WIDTH) {
        int64_t row = item;
        const int64_t column = divide(&row, task.n / WIDTH) * WIDTH;
        float gate[WIDTH], up[WIDTH];
        load_vector(gate, row_at(task.gate, row) + column);
        load_vector(up, row_at(task.up, row) + column);
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            gate[i] = apply(activation, gate[i], 0, 0) * up[i];
        if (store_vector(task.out, task.out_type, row * task.out_stride + column, gate))
            raise_overflow(task.overflows, row);
    }
}

} // namespace

lt_code lt_cuda_run_GATE(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *gate = &call->inputs[0], *up = &call->inputs[1], *out = &call->outputs[0];
    const gate_task task = {as_rows<const float>(gate),
                            as_rows<const float>(up),
                            address(out),
                            out->dtype,
                            out->strides[0],
                            out->shape[0],
                            out->shape[1],
                            ((const lt_gate_attributes *)call->attributes)->activation,
                            overflow_report_of(call)};
    const bool in_quads = is_in_quads(gate) && is_in_quads(up) && is_in_quads(out);
    const launch_shape quads = each_item(device, task.rows * task.n / QUAD);
    if (in_quads && task.activation == LT_FN_SILU)
        return launch(device, err, quads, gate_kernel<QUAD, LT_FN_SILU>, task);
    if (in_quads && task.activation == LT_FN_GELU_TANH)
        return launch(device, err, quads, gate_kernel<QUAD, LT_FN_GELU_TANH>, task);
    return launch(device, err, each_item(device, task.rows * task.n),
                  gate_kernel<1, ANY_ACTIVATION>, task);
}
