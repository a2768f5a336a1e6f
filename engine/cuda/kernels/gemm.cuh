// The parts of a matrix product. gemm.cu chooses who multiplies, stages the operands that the
// chosen one cannot read where they lie, and then applies the epilogue.
#ifndef LT_CUDA_KERNELS_GEMM_CUH
#define LT_CUDA_KERNELS_GEMM_CUH

#include "cuda/kernels/block.cuh"
#include "cuda/kernels/vectors.cuh"

// A tensor of rank 2 or 3. At rank 2 its batch stride is 0.
struct matrices {
    void *data;
    lt_dtype dtype;
    int64_t batch_stride, row_stride, column_stride;
    scaled_view scaled;
};

static inline matrices as_matrices(const lt_tensor *tensor) {
    const int64_t *last = tensor->strides + tensor->rank - 1;
    return {address(tensor), tensor->dtype, tensor->rank == 3 ? last[-2] : 0,
            last[-1],        last[0],       scaled_view_of(tensor)};
}

static inline matrices transposed(const matrices &of) {
    return {of.data, of.dtype, of.batch_stride, of.column_stride, of.row_stride, of.scaled};
}

HOST_DEVICE int64_t offset_in(const matrices &of, int64_t batch, int64_t row, int64_t column) {
    return batch * of.batch_stride + row * of.row_stride + column * of.column_stride;
}

// An element's address in a matrix that is not scaled.
HOST_DEVICE void *element_at(const matrices &of, int64_t batch, int64_t row, int64_t column) {
    return (char *)of.data + offset_in(of, batch, row, column) * (of.dtype == LT_F32 ? 4 : 2);
}

// Whether each row is contiguous, and starts at a multiple of `bytes`.
static inline bool has_aligned_rows(const matrices &of, int bytes) {
    const int64_t length = bytes / lt_dtype_bytes(of.dtype);
    return of.data && of.column_stride == 1 && (uintptr_t)of.data % bytes == 0 &&
           of.row_stride % length == 0 && of.batch_stride % length == 0;
}

enum { PIECE_BYTES = 16 }; // a thread's widest load

struct span {
    int64_t first, end;
};

HOST_DEVICE int64_t length_of(span of) {
    return of.end - of.first;
}

struct product_task {
    matrices a, b, c;
    int64_t m, n, k;
    int64_t batches; // or groups
    lt_grouping along;
    const int32_t *offsets;
    lt_dtype
        multiply_as; // a packed b's type, or for a scaled b the cache's; both are rounded to it
    bool adds;       // onto what c holds
    int32_t *faults;
};

// The part of a product that a library computes in one call. The task's b starts at its corner.
struct product_window {
    span batches, columns;
};

// A group's stretch of the grouped axis. Offsets cannot fall, and the last group ends at `length`.
// Every lane of a warp calls it, and takes a share of the offsets.
DEVICE span group_span(const product_task &task, int64_t group, int64_t length) {
    unsigned long long highest = 0;
    for (int64_t before = threadIdx.x % WARP; before < group; before += WARP)
        highest = larger(highest, (unsigned long long)larger(task.offsets[before], 0));
    const int64_t first = smaller((int64_t)fold_warp(LT_MAX, highest), length);
    const int64_t offset = task.offsets[group];
    const int64_t end = group == task.batches - 1 ? length : smaller(larger(offset, first), length);
    if (end != offset)
        raise_fault(task.faults, LT_FAULT_OFFSETS);
    return {first, end};
}

// The group whose span holds a row: the first whose offset is past it, or the last. Every lane of a
// warp calls it too.
DEVICE int64_t group_of_row(const product_task &task, int64_t row) {
    const int64_t last = task.batches - 1;
    unsigned long long groups_after = 0;
    for (int64_t group = threadIdx.x % WARP; group <= last; group += WARP) {
        const int64_t offset = task.offsets[group];
        if (offset < (group ? task.offsets[group - 1] : 0) || (group == last && offset != task.m))
            raise_fault(task.faults, LT_FAULT_OFFSETS);
        if (offset > row)
            groups_after = larger(groups_after, (unsigned long long)(last - group));
    }
    return last - (int64_t)fold_warp(LT_MAX, groups_after);
}

DEVICE void store_product(const product_task &task, int64_t row, int64_t column, float sum) {
    float *to = (float *)task.c.data + offset_in(task.c, 0, row, column);
    *to = task.adds ? *to + sum : sum;
}

// Each of the next four files says which tasks it takes, and multiplies them.

// gemm_blas.cu. `refused` says that cuBLAS does not support the product, and has done nothing.
bool lt_cuda_blas_reads(const matrices &operand, int64_t rows, int64_t columns);
bool lt_cuda_blas_takes(const product_task &task);
lt_code lt_cuda_multiply_blas(lt_cuda_device *device, const product_task &task,
                              const product_window &window, bool *refused, lt_error *err);

// gemm_cutlass.cu takes any task whose operands it reads. `table` is scratch.
bool lt_cuda_cutlass_reads_a(const product_task &task);
bool lt_cuda_cutlass_reads_b(const product_task &task);
int64_t lt_cuda_cutlass_table_bytes(const product_task &task);
lt_code lt_cuda_multiply_cutlass(lt_cuda_device *device, const product_task &task,
                                 const product_window &window, void *table, lt_error *err);

// gemm_scaled.cu: few rows by a scaled matrix. Its a has aligned rows of the type to multiply as.
bool lt_cuda_streams_scaled(const lt_cuda_device *device, const product_task &task);
lt_code lt_cuda_multiply_scaled(lt_cuda_device *device, const product_task &task, lt_error *err);

// gemm_rows.cu: a few float32 rows, each by its group's matrix.
bool lt_cuda_streams_groups(const lt_cuda_device *device, const product_task &task);
lt_code lt_cuda_multiply_groups(lt_cuda_device *device, const product_task &task, lt_error *err);

// gemm_staging.cu: copies of operands, dense and row-major, with zeros around what is copied.
struct staging_task {
    matrices from, to;
    int64_t batches, rows, columns; // to copy
    int64_t padded_rows;            // of each batch of `to`, whose row stride is a multiple of 8
    // Optional, for a float16 `to`. Each row is multiplied by the power of two that suits float16's
    // range, and the inverse goes here, by batch and row. With a batch stride of 0, the rows at one
    // index share theirs.
    matrices row_scales;
};
lt_code lt_cuda_stage(lt_cuda_device *device, const staging_task &task, lt_error *err);

// epilogue.cu: the epilogue on the call's inputs and outputs, in one launch. If there are row
// scales, the product is first multiplied by them.
int64_t lt_cuda_epilogue_bytes(const lt_call *call, const lt_epilogue *epilogue);
lt_code lt_cuda_epilogue(lt_cuda_device *device, const lt_call *call, const lt_epilogue *epilogue,
                         const matrices &product, const matrices &row_scales, void *scratch,
                         lt_error *err);

enum { GEMM_OFFSETS = 2 }; // among a call's inputs; the epilogue's input i > 0 is i places later

#endif
