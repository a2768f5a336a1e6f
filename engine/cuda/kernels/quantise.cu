// Rows of floats into codes and scales, to the bits of base/narrow.h.
#include "cuda/kernels/block.cuh"

namespace {

// A thread's elements. With four, a warp spans the widest block that is less than a row.
enum { SHARE = 4 };

struct quantise_task {
    rows_of<const float> from;
    rows_of<uint8_t> to;
    int64_t columns, code_bytes, row_bytes;
    lt_format format;
    lt_element_type element;
    bool float_scales;
    int width; // of a block; 0 for the whole row
    int32_t *faults;
};

// A row's floats lie at any address.
DEVICE void put_float(uint8_t *to, float value) {
    for (int i = 0; i < 4; i++)
        to[i] = (uint8_t)(__float_as_uint(value) >> 8 * i);
}

// Gives the scale of the block that starts at or before `first`, and stores it. Every lane of the
// warp calls it.
DEVICE float block_scale(const quantise_task &task, const float (&values)[SHARE], int64_t first,
                         float outer, uint8_t *scales) {
    float largest = 0;
    int finite = 1;
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
        largest = lt_largest_finite(largest, values[i]);
        finite &= lt_is_finite(values[i]);
    }
    for (int distance = task.width / SHARE / 2; distance > 0; distance /= 2) {
        largest = larger(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
        finite &= __shfl_xor_sync(ALL_LANES, finite, distance);
    }
    int64_t block = first;
    const bool stores = divide(&block, task.width) == 0 && first < task.columns;
    if (task.float_scales) {
        const float scale = lt_float_scale(task.format, largest);
        if (stores)
            put_float(scales + 4 * block, scale);
        return scale;
    }
    const uint8_t code = lt_block_scale_code(task.format, largest, finite, outer);
    if (stores)
        scales[block] = code;
    if (stores && !finite && task.element == LT_E2M1)
        raise_fault(task.faults, LT_FAULT_NOT_FINITE);
    return lt_block_scale(task.format, code, outer);
}

// A block of threads for each row.
__global__ void __launch_bounds__(ITEM_THREADS) quantise_kernel(const quantise_task task) {
    const float *row = row_at(task.from, blockIdx.x);
    uint8_t *codes = row_at(task.to, blockIdx.x);
    float row_scale = 1; // FP8's only one, or NVFP4's outer one. Either ends the row.
    if (task.width == 0 || task.format == LT_NVFP4) {
        float largest = 0;
        FOR_BLOCK_ITEM(i, task.columns) {
            largest = lt_largest_finite(largest, row[i]);
        }
        row_scale = lt_float_scale(task.format, fold_block(LT_MAX, largest));
        if (threadIdx.x == 0)
            put_float(codes + task.row_bytes - 4, row_scale);
    }
    for (int64_t start = 0; start < task.columns; start += (int64_t)blockDim.x * SHARE) {
        const int64_t first = start + (int64_t)threadIdx.x * SHARE;
        float values[SHARE];
#pragma unroll
        for (int i = 0; i < SHARE; i++)
            values[i] = first + i < task.columns ? row[first + i] : 0;
        const float scale =
            task.width ? block_scale(task, values, first, row_scale, codes + task.code_bytes)
                       : row_scale;
#pragma unroll
        for (int i = 0; i < SHARE; i += 2) {
            const int64_t at = first + i;
            const uint8_t even = lt_encode(task.element, values[i], scale);
            const uint8_t odd = lt_encode(task.element, values[i + 1], scale);
            if (task.element == LT_E2M1 && at < task.columns)
                codes[at / 2] = (uint8_t)(even | odd << 4);
            if (task.element == LT_E4M3 && at < task.columns)
                codes[at] = even;
            if (task.element == LT_E4M3 && at + 1 < task.columns)
                codes[at + 1] = odd;
        }
    }
}

} // namespace

lt_code lt_cuda_run_QUANTISE(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    const lt_tensor *source = &call->inputs[0], *out = &call->outputs[0];
    const lt_format format = ((const lt_quantise_attributes *)call->attributes)->format;
    const lt_format_traits traits = lt_traits_of(format);
    const int64_t columns = source->shape[1];
    const quantise_task task = {as_rows<const float>(source),
                                as_rows<uint8_t>(out),
                                columns,
                                lt_code_bytes(traits.element, columns),
                                out->shape[1],
                                format,
                                traits.element,
                                traits.scale == LT_SCALE_F32,
                                traits.block_columns,
                                call->faults};
    return launch(device, err, {source->shape[0], threads_for(columns, SHARE, ITEM_THREADS), 0},
                  quantise_kernel, task);
}
