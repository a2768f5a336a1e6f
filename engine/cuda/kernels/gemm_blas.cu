// Plain and batched products, by cuBLAS.
#include "cuda/kernels/gemm.cuh"

namespace {

// cuBLAS is column-major, and so sees each of our matrices as its transpose.
struct blas_layout {
    cublasOperation_t operation;
    int leading; // 0: it cannot read this matrix
};

blas_layout layout_of(const matrices &of, int64_t rows, int64_t columns) {
    // Some releases give wrong results where a leading dimension passes 2 GiB.
    const int64_t most = INT32_MAX / lt_dtype_bytes(of.dtype);
    const int64_t by_rows = rows == 1 ? columns : of.row_stride;
    const int64_t by_columns = columns == 1 ? rows : of.column_stride;
    if ((columns == 1 || of.column_stride == 1) && by_rows >= columns && by_rows <= most)
        return {CUBLAS_OP_N, (int)by_rows};
    if ((rows == 1 || of.row_stride == 1) && by_columns >= rows && by_columns <= most)
        return {CUBLAS_OP_T, (int)by_columns};
    return {CUBLAS_OP_N, 0};
}

} // namespace

bool lt_cuda_blas_reads(const matrices &operand, int64_t rows, int64_t columns) {
    return operand.data && layout_of(operand, rows, columns).leading > 0;
}

bool lt_cuda_blas_takes(const product_task &task) {
    enum { MOST_BATCHES = 65535 }; // the limit of a grid's third axis, which some releases inherit
    const blas_layout c = layout_of(task.c, task.m, task.n);
    // cuBLAS 13.1 reads out of bounds where a batch's stride is 0.
    const bool batches_rise = task.a.batch_stride > 0 && task.b.batch_stride > 0 &&
                              task.c.batch_stride >= task.m * c.leading;
    return task.along == LT_UNGROUPED && task.k > 0 && lt_max(task.m, task.k) < INT32_MAX / 8 &&
           c.leading > 0 && c.operation == CUBLAS_OP_N &&
           (task.batches == 1 || (batches_rise && task.batches <= MOST_BATCHES));
}

lt_code lt_cuda_multiply_blas(lt_cuda_device *device, const product_task &task,
                              const product_window &window, bool *refused, lt_error *err) {
    const int m = (int)task.m, n = (int)length_of(window.columns), k = (int)task.k;
    const int batches = (int)length_of(window.batches);
    const blas_layout a = layout_of(task.a, m, k), b = layout_of(task.b, k, n);
    const int c_leading = layout_of(task.c, m, task.n).leading;
    const void *a_data = element_at(task.a, window.batches.first, 0, 0);
    void *c_data = element_at(task.c, window.batches.first, 0, window.columns.first);
    const cudaDataType type = task.multiply_as == LT_F32   ? CUDA_R_32F
                              : task.multiply_as == LT_F16 ? CUDA_R_16F
                                                           : CUDA_R_16BF;
    // The pedantic kind rules out TF32, whatever the environment asks for.
    const cublasComputeType_t sums =
        type == CUDA_R_32F ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F;
    const float alpha = 1, beta = task.adds ? 1 : 0;
    const cublasStatus_t status =
        batches == 1
            ? cublasGemmEx(device->blas, b.operation, a.operation, n, m, k, &alpha, task.b.data,
                           type, b.leading, a_data, type, a.leading, &beta, c_data, CUDA_R_32F,
                           c_leading, sums, CUBLAS_GEMM_DEFAULT)
            : cublasGemmStridedBatchedEx(device->blas, b.operation, a.operation, n, m, k, &alpha,
                                         task.b.data, type, b.leading, task.b.batch_stride, a_data,
                                         type, a.leading, task.a.batch_stride, &beta, c_data,
                                         CUDA_R_32F, c_leading, task.c.batch_stride, batches, sums,
                                         CUBLAS_GEMM_DEFAULT);
    *refused = status == CUBLAS_STATUS_NOT_SUPPORTED;
    device->backend.slow_paths[LT_SLOW_BLAS_REFUSED] += *refused;
    return *refused ? LT_OK : lt_cuda_check_blas(device, status, "cublasGemmEx", err);
}
