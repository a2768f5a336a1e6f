// The matrix product. cuBLAS computes the plain ones whose b it can read where it lies.
#include "cuda/kernels/gemm.cuh"

namespace {

// cuBLAS is column-major, and so sees each of our matrices as its transpose.
struct blas_layout {
    cublasOperation_t operation;
    int leading; // 0: it cannot read this matrix
};

blas_layout layout_of(const matrices &of, int64_t rows, int64_t columns) {
    int64_t by_rows = rows == 1 ? columns : of.row_stride;
    int64_t by_columns = columns == 1 ? rows : of.column_stride;
    if (of.batch_stride < 0)
        return {CUBLAS_OP_N, 0};
    if ((columns == 1 || of.column_stride == 1) && by_rows >= columns && by_rows <= INT32_MAX)
        return {CUBLAS_OP_N, (int)by_rows};
    if ((rows == 1 || of.row_stride == 1) && by_columns >= rows && by_columns <= INT32_MAX)
        return {CUBLAS_OP_T, (int)by_columns};
    return {CUBLAS_OP_N, 0};
}

bool suits_blas(const product_task &task) {
    enum { MOST_BATCHES = 65535 }; // the limit of a grid's third axis, which some releases inherit
    return task.along == LT_UNGROUPED && task.k > 0 && task.batches <= MOST_BATCHES &&
           lt_max(task.m, lt_max(task.n, task.k)) <= INT32_MAX && !task.b.scaled.data &&
           task.b.dtype == task.multiply_as && layout_of(task.b, task.k, task.n).leading > 0;
}

// cuBLAS writes row-major products, each past the end of the one before.
bool blas_can_write(const product_task &task) {
    blas_layout c = layout_of(task.c, task.m, task.n);
    return c.leading > 0 && c.operation == CUBLAS_OP_N &&
           (task.batches == 1 || task.c.batch_stride >= task.m * c.leading);
}

cublasStatus_t call_blas(cublasHandle_t blas, const product_task &task) {
    blas_layout a = layout_of(task.a, task.m, task.k), b = layout_of(task.b, task.k, task.n);
    int c_leading = layout_of(task.c, task.m, task.n).leading;
    cudaDataType type = task.multiply_as == LT_F32   ? CUDA_R_32F
                        : task.multiply_as == LT_F16 ? CUDA_R_16F
                                                     : CUDA_R_16BF;
    // The pedantic kind rules out TF32, whatever the environment asks for.
    cublasComputeType_t sums =
        type == CUDA_R_32F ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F;
    const float alpha = 1, beta = task.adds ? 1 : 0;
    if (task.batches == 1)
        return cublasGemmEx(blas, b.operation, a.operation, (int)task.n, (int)task.m, (int)task.k,
                            &alpha, task.b.data, type, b.leading, task.a.data, type, a.leading,
                            &beta, task.c.data, CUDA_R_32F, c_leading, sums, CUBLAS_GEMM_DEFAULT);
    return cublasGemmStridedBatchedEx(
        blas, b.operation, a.operation, (int)task.n, (int)task.m, (int)task.k, &alpha, task.b.data,
        type, b.leading, task.b.batch_stride, task.a.data, type, a.leading, task.a.batch_stride,
        &beta, task.c.data, CUDA_R_32F, c_leading, task.c.batch_stride, (int)task.batches, sums,
        CUBLAS_GEMM_DEFAULT);
}

// The bytes of the copy of a that cuBLAS needs, if it needs one.
int64_t staged_bytes(const product_task &task) {
    if (!suits_blas(task) ||
        (task.multiply_as == LT_F32 && layout_of(task.a, task.m, task.k).leading > 0))
        return 0;
    return task.batches * task.m * task.k * lt_dtype_bytes(task.multiply_as);
}

lt_code multiply(lt_cuda_device *device, const product_task &task, const lt_tensor *a,
                 void *staging, lt_error *err) {
    if (lt_cuda_streams_scaled(task))
        return lt_cuda_multiply_scaled(device, task, err);
    if (lt_cuda_streams_groups(task))
        return lt_cuda_multiply_groups(device, task, err);
    if (!suits_blas(task) || !blas_can_write(task))
        return lt_cuda_multiply_tiles(device, task, err);
    product_task ready = task;
    if (staged_bytes(task) > 0) {
        lt_buffer buffer = {};
        buffer.data = staging;
        lt_call copy = {};
        copy.inputs[0] = *a;
        copy.outputs[0] = lt_view(&buffer, task.multiply_as, a->rank, a->shape);
        LT_TRY(lt_cuda_run_COPY(device, &copy, err));
        ready.a = as_matrices(&copy.outputs[0]);
    }
    cublasStatus_t status = call_blas(device->blas, ready);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) {
        device->backend.slow_paths[LT_SLOW_BLAS_REFUSED]++;
        return lt_cuda_multiply_tiles(device, task, err);
    }
    return lt_cuda_check_blas(device, status, "cublasGemmEx", err);
}

product_task describe(const lt_cuda_device *device, const lt_call *call) {
    const lt_tensor *a = &call->inputs[0], *b = &call->inputs[1], *out = &call->outputs[0];
    product_task task = {};
    task.a = as_matrices(a);
    task.b = as_matrices(b);
    task.m = out->shape[out->rank - 2];
    task.n = out->shape[out->rank - 1];
    task.k = a->shape[a->rank - 1];
    task.along = ((const lt_gemm_attributes *)call->attributes)->along;
    task.offsets = (const int32_t *)address(&call->inputs[GEMM_OFFSETS]);
    task.batches = task.along != LT_UNGROUPED ? call->inputs[GEMM_OFFSETS].shape[0]
                   : out->rank == 3           ? out->shape[0]
                                              : 1;
    const bool as_cache = task.b.scaled.data && !b->buffer->scaled.in_float32;
    task.multiply_as = as_cache ? device->backend.cache_dtype : lt_is_packed(b) ? b->dtype : LT_F32;
    task.faults = call->faults;
    return task;
}

// The schema has made sure that an input is either an output's very view, or clear of it.
bool is_input(const lt_call *call, int input, int output) {
    return address(&call->inputs[GEMM_OFFSETS + input]) == address(&call->outputs[output]);
}

bool only_stores(const lt_epilogue *epilogue) {
    return !epilogue || (epilogue->program.outputs == 1 && epilogue->program.results[0] == 0 &&
                         epilogue->reductions[0] == LT_REDUCE_NONE);
}

// A residual add: out = out + product.
bool only_adds_in_place(const lt_call *call, const lt_epilogue *epilogue) {
    const lt_program &program = epilogue->program;
    const uint8_t *arguments = program.code[0].arguments;
    return program.inputs == 2 && program.outputs == 1 && program.length == 1 &&
           program.code[0].function == LT_FN_ADD && arguments[0] + arguments[1] == 1 &&
           program.results[0] == LT_PROGRAM_INPUTS && epilogue->reductions[0] == LT_REDUCE_NONE &&
           is_input(call, 1, 0);
}

// An output that can hold the product until the epilogue overwrites it, or NULL.
const lt_tensor *spare_output(const lt_call *call, const lt_epilogue *epilogue) {
    for (int output = 0; output < epilogue->program.outputs; output++) {
        bool spare = epilogue->reductions[output] == LT_REDUCE_NONE;
        for (int input = 1; input < epilogue->program.inputs; input++)
            spare = spare && !is_input(call, input, output);
        if (spare)
            return &call->outputs[output];
    }
    return NULL;
}

} // namespace

lt_code lt_cuda_run_GEMM(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_epilogue *epilogue = ((const lt_gemm_attributes *)call->attributes)->epilogue;
    const lt_tensor *out = &call->outputs[0];
    product_task task = describe(device, call);
    task.adds = epilogue && only_adds_in_place(call, epilogue);
    bool finishes = !task.adds && !only_stores(epilogue);
    const lt_tensor *holder = finishes ? spare_output(call, epilogue) : out;

    // The scratch holds the product, if no output does; then the copy of a, which is dead by the
    // time that the epilogue takes its place.
    int64_t product_bytes = holder ? 0 : lt_round_up(lt_bytes(out), LT_CUDA_ALIGNMENT);
    int64_t other_bytes = lt_max(staged_bytes(task), finishes ? lt_cuda_epilogue_bytes(call) : 0);
    lt_buffer scratch = {};
    LT_TRY(lt_cuda_scratch(device, product_bytes + other_bytes, &scratch.data, err));
    lt_tensor product = holder ? *holder : lt_view(&scratch, LT_F32, out->rank, out->shape);
    void *other = (char *)scratch.data + product_bytes;

    task.c = as_matrices(&product);
    LT_TRY(multiply(device, task, &call->inputs[0], other, err));
    return finishes ? lt_cuda_epilogue(device, call, &product, other, err) : LT_OK;
}
