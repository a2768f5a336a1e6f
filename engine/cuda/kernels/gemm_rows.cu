// A product grouped along m with few rows in all, as a mixture of experts has in decoding a few
// runs. The time goes on reading the groups that have rows, and a tile would be nearly empty. A
// warp computes COLUMNS columns of one row, and each lane reads 16 bytes of each at once.
#include "cuda/kernels/gemm.cuh"

namespace {

// Each row reads its group's whole matrix, from the cache if a neighbour has just read it. So this
// kernel suits only a few rows for each group.
enum { WARPS = 4, COLUMNS = 4, MOST_ROWS_PER_GROUP = 4 };

template <typename T>
__global__ void __launch_bounds__(WARPS *WARP)
    multiply_rows_kernel(const __grid_constant__ product_task task) {
    constexpr int LENGTH = PIECE_BYTES / sizeof(T);
    int64_t left = blockIdx.x;
    const int64_t row = divide(&left, task.m);
    left = (left * WARPS + threadIdx.x / WARP) * COLUMNS;
    if (left >= task.n)
        return;
    const float *a = (const float *)task.a.data + row * task.a.row_stride;
    const T *b = (const T *)task.b.data + group_of_row(task, row) * task.b.batch_stride;

    float sums[COLUMNS] = {};
#pragma unroll 2
    for (int64_t k = threadIdx.x % WARP * LENGTH; k < task.k; k += (int)WARP * LENGTH) {
        float inputs[LENGTH], weights[COLUMNS][LENGTH];
        load_vector(inputs, a + k);
#pragma unroll
        for (int j = 0; j < COLUMNS; j++)
            load_vector(weights[j], b + smaller(left + j, task.n - 1) * task.b.column_stride + k);
#pragma unroll
        for (int i = 0; i < LENGTH * COLUMNS; i++)
            sums[i % COLUMNS] =
                fmaf(inputs[i / COLUMNS], weights[i % COLUMNS][i / COLUMNS], sums[i % COLUMNS]);
    }
#pragma unroll
    for (int j = 0; j < COLUMNS; j++) {
        const float sum = fold_warp(LT_SUM, sums[j]);
        if (threadIdx.x % WARP == 0 && left + j < task.n)
            store_product(task, row, left + j, sum);
    }
}

template <typename T>
lt_code launch_for(lt_cuda_device *device, const product_task &task, lt_error *err) {
    const int64_t blocks = task.m * lt_div_up(task.n, WARPS * COLUMNS);
    return launch(device, err, {blocks, (int)WARPS * WARP, 0}, multiply_rows_kernel<T>, task);
}

} // namespace

bool lt_cuda_streams_groups(const lt_cuda_device *device, const product_task &task) {
    return !device->backend.invariant && task.along == LT_ALONG_M &&
           task.m <= lt_min(device->tuning.streamed_rows, MOST_ROWS_PER_GROUP * task.batches) &&
           task.a.dtype == LT_F32 && has_aligned_rows(task.a, PIECE_BYTES) &&
           has_aligned_rows(transposed(task.b), PIECE_BYTES) &&
           task.k * lt_dtype_bytes(task.b.dtype) % PIECE_BYTES == 0;
}

lt_code lt_cuda_multiply_groups(lt_cuda_device *device, const product_task &task, lt_error *err) {
    return FOR_FLOAT_TYPE(task.b.dtype, launch_for, device, task, err);
}
