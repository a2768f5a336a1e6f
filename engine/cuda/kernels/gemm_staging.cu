// Copies of a product's operands, in the type and the layout that the multiplying kernel reads.
#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/gemm.cuh"

namespace {

enum { OCTET = 8, SCALING_THREADS = 512 };
typedef float octet_values[OCTET];

// Whether a thread can read its 8 elements together. It never can for a last, ragged octet.
typedef enum { ONE_BY_ONE, FLOATS, E4M3_CODES, E2M1_CODES } octet_source;

octet_source source_of(const matrices &from) {
    const scaled_view &view = from.scaled;
    if (!view.data)
        return from.dtype == LT_F32 && has_aligned_rows(from, PIECE_BYTES) ? FLOATS : ONE_BY_ONE;
    if (from.column_stride != 1 || from.row_stride % view.columns != 0 ||
        from.batch_stride % view.columns != 0 || view.offset % view.columns % OCTET != 0)
        return ONE_BY_ONE;
    return view.layout.element == LT_E4M3 ? E4M3_CODES : E2M1_CODES;
}

template <lt_element_type ELEMENT>
DEVICE void read_codes(const scaled_view &view, stored_place place, octet_values &values) {
    const auto codes = load_codes<ELEMENT, OCTET>(view, place.row, place.column);
    const float scale = lt_panel_scale(&view.layout, place.row, 0, place.column);
#pragma unroll
    for (int i = 0; i < OCTET; i++)
        values[i] = widen_code(codes, i) * scale;
}

DEVICE void read_octet(const staging_task &task, octet_source source, int64_t batch, int64_t row,
                       int64_t column, octet_values &values) {
    const matrices &from = task.from;
    const int64_t at = offset_in(from, batch, row, column);
    const int64_t count = row < task.rows ? task.columns - column : 0;
    const stored_place place = source >= E4M3_CODES ? place_of(from.scaled, at) : stored_place{};
    if (source == FLOATS && count >= OCTET) {
        load_vector(values, (const float *)from.data + at);
    } else if (source == ONE_BY_ONE || count < OCTET || place.column % OCTET != 0 ||
               place.column + OCTET > from.scaled.columns) {
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            values[i] = i < count
                            ? load(from.data, from.dtype, from.scaled, at + i * from.column_stride)
                            : 0.0F;
    } else if (source == E4M3_CODES) {
        read_codes<LT_E4M3>(from.scaled, place, values);
    } else {
        read_codes<LT_E2M1>(from.scaled, place, values);
    }
}

template <typename T>
__global__ void __launch_bounds__(ITEM_THREADS)
    stage_kernel(const __grid_constant__ staging_task task, octet_source source) {
    const int64_t octets = task.to.row_stride / OCTET;
    FOR_EACH_ITEM(item, task.batches * task.padded_rows * octets) {
        int64_t batch = item;
        const int64_t column = divide(&batch, octets) * OCTET;
        const int64_t row = divide(&batch, task.padded_rows);
        octet_values values;
        read_octet(task, source, batch, row, column, values);
        store_vector((T *)task.to.data + item * OCTET, values);
    }
}

// The power of two that takes `largest` to [2^14, 2^15), as far as a float's exponents go. Small
// gradients then keep their bits, and large activations stay finite.
DEVICE int shift_for(float largest) {
    return largest == 0 ? 0 : smaller(14 + 127 - (int)(lt_float_bits(largest) >> 23), 126);
}

DEVICE float power_of_two(int exponent) {
    return lt_bits_float((uint32_t)(exponent + 127) << 23);
}

// A block for each row scale.
__global__ void __launch_bounds__(SCALING_THREADS)
    scale_rows_kernel(const __grid_constant__ staging_task task, octet_source source) {
    int64_t first_batch = blockIdx.x;
    const int64_t row = divide(&first_batch, task.rows), octets = task.to.row_stride / OCTET;
    const int64_t items = (task.row_scales.batch_stride ? 1 : task.batches) * octets;
    octet_values values;
    float largest = 0;
    FOR_BLOCK_ITEM(item, items) {
        int64_t batch = item;
        const int64_t column = divide(&batch, octets) * OCTET;
        read_octet(task, source, first_batch + batch, row, column, values);
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            largest = lt_largest_finite(largest, values[i]);
    }
    const int shift = shift_for(fold_block(LT_MAX, largest));
    if (threadIdx.x == 0)
        *(float *)element_at(task.row_scales, first_batch, row, 0) = power_of_two(-shift);
    FOR_BLOCK_ITEM(item, items) {
        int64_t batch = item;
        const int64_t column = divide(&batch, octets) * OCTET;
        read_octet(task, source, first_batch + batch, row, column, values);
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            values[i] *= power_of_two(shift);
        store_vector((__half *)element_at(task.to, first_batch + batch, row, column), values);
    }
}

template <typename T>
lt_code stage_as(lt_cuda_device *device, const staging_task &task, lt_error *err) {
    const int64_t items = task.batches * task.padded_rows * task.to.row_stride / OCTET;
    return launch(device, err, each_item(device, items), stage_kernel<T>, task,
                  source_of(task.from));
}

} // namespace

lt_code lt_cuda_stage(lt_cuda_device *device, const staging_task &task, lt_error *err) {
    if (!task.row_scales.data)
        return FOR_FLOAT_TYPE(task.to.dtype, stage_as, device, task, err);
    const int64_t blocks = task.rows * (task.row_scales.batch_stride ? task.batches : 1);
    return launch(device, err, {blocks, threads_for(task.columns, OCTET, SCALING_THREADS), 0},
                  scale_rows_kernel, task, source_of(task.from));
}
