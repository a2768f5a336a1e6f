// Grouped and batch-invariant products, by CUTLASS. A kernel of ours lists them on the device.
#include "cuda/cutlass/products.h"
#include "cuda/kernels/gemm.cuh"

namespace {

// CUTLASS takes a product's tiles row by row, and so reads all of b for each row of tiles. A wide b
// is listed in strips of this many columns, each of which stays in the L2 cache meanwhile.
enum { STRIP_COLUMNS = 2048 };

struct listing_task {
    product_task product;
    product_window window;
    int64_t strips;
    lt_cutlass_products list;
};

DEVICE span overlap(span one, span other) {
    const int64_t first = larger(one.first, other.first);
    return {first, larger(first, smaller(one.end, other.end))};
}

// CUTLASS reads out of bounds where k is 0, so such a product's zeros are written here.
DEVICE void clear(const product_task &task, int64_t batch, span rows, span columns) {
    FOR_BLOCK_ITEM(item, length_of(rows) * length_of(columns)) {
        int64_t row = item;
        const int64_t column = divide(&row, length_of(columns));
        *(float *)element_at(task.c, batch, rows.first + row, columns.first + column) = 0;
    }
}

// A warp for each strip of each batch or group.
__global__ void __launch_bounds__(WARP) list_kernel(const __grid_constant__ listing_task listing) {
    const product_task &task = listing.product;
    const product_window &window = listing.window;
    int64_t batch_in_window = blockIdx.x;
    const int64_t left =
        window.columns.first + divide(&batch_in_window, listing.strips) * STRIP_COLUMNS;
    const int64_t batch = window.batches.first + batch_in_window;
    span rows = {0, task.m}, depth = {0, task.k};
    span columns = overlap(window.columns, {left, left + STRIP_COLUMNS});
    if (task.along == LT_ALONG_M)
        rows = group_span(task, batch, task.m);
    else if (task.along == LT_ALONG_N)
        columns = overlap(columns, group_span(task, batch, task.n));
    else if (task.along == LT_ALONG_K)
        depth = group_span(task, batch, task.k);

    const int step = task.multiply_as == LT_F32 ? 1 : LT_CUTLASS_ALIGNMENT;
    if (depth.first % step != 0 || (depth.end % step != 0 && task.along == LT_ALONG_K)) {
        raise_fault(task.faults, LT_FAULT_OFFSETS); // The caller broke its promise.
        depth = {0, 0};
    }
    if (length_of(depth) == 0 && !task.adds)
        clear(task, batch, rows, columns);
    if (threadIdx.x > 0)
        return;
    // Where k is ragged, the staged operands go on with zeros.
    const int64_t k = (length_of(depth) + step - 1) / step * step;
    const lt_cutlass_products &list = listing.list;
    const unsigned at = blockIdx.x;
    list.sizes[at] = {k ? (int32_t)length_of(rows) : 0, (int32_t)length_of(columns),
                      k ? (int32_t)k : step};
    list.a[at] = element_at(task.a, batch, rows.first, depth.first);
    list.b[at] =
        element_at(task.b, batch_in_window, depth.first, columns.first - window.columns.first);
    list.c[at] = element_at(task.c, batch, rows.first, columns.first);
    list.a_leading[at] = task.a.row_stride;
    list.b_leading[at] = list.b_column_major ? task.b.column_stride : task.b.row_stride;
    list.c_leading[at] = task.c.row_stride;
}

bool has_readable_rows(const product_task &task, const matrices &of) {
    const int bytes = task.multiply_as == LT_F32 ? (int)sizeof(float) : (int)PIECE_BYTES;
    return of.dtype == task.multiply_as && of.row_stride >= 0 && has_aligned_rows(of, bytes);
}

bool is_whole_pieces(const product_task &task, int64_t length) {
    return task.multiply_as == LT_F32 || length % LT_CUTLASS_ALIGNMENT == 0;
}

bool reads_b_by_columns(const product_task &task) {
    return has_readable_rows(task, transposed(task.b));
}

} // namespace

bool lt_cuda_cutlass_reads_a(const product_task &task) {
    return has_readable_rows(task, task.a) && is_whole_pieces(task, task.k);
}

bool lt_cuda_cutlass_reads_b(const product_task &task) {
    // Groups along n may start at any column.
    const bool by_rows = has_readable_rows(task, task.b) && is_whole_pieces(task, task.n) &&
                         (task.along != LT_ALONG_N || task.multiply_as == LT_F32);
    return is_whole_pieces(task, task.k) && (reads_b_by_columns(task) || by_rows);
}

int64_t lt_cuda_cutlass_table_bytes(const product_task &task) {
    const int64_t entry = 3 * sizeof(void *) + 3 * sizeof(int64_t) + sizeof(lt_cutlass_size);
    return lt_times(task.batches, lt_div_up(task.n, STRIP_COLUMNS) * entry);
}

lt_code lt_cuda_multiply_cutlass(lt_cuda_device *device, const product_task &task,
                                 const product_window &window, void *table, lt_error *err) {
    const int64_t strips = lt_div_up(length_of(window.columns), STRIP_COLUMNS);
    const int64_t count = length_of(window.batches) * strips;
    if (lt_max(count, lt_max(task.m, task.k + LT_CUTLASS_ALIGNMENT)) > INT32_MAX)
        return lt_fail(err, LT_RESOURCE_EXHAUSTED, "a product is too large for one GPU kernel");
    const int64_t rows_each = task.along == LT_ALONG_M ? task.m / task.batches : task.m;
    listing_task listing = {task, window, strips, {}};
    lt_cutlass_products &list = listing.list;
    list.dtype = task.multiply_as;
    list.b_column_major = reads_b_by_columns(task);
    list.adds = task.adds;
    list.few_rows = rows_each <= device->tuning.small_tile_rows;
    list.count = (int)count;
    list.a = (void **)table;
    list.b = list.a + count;
    list.c = list.b + count;
    list.a_leading = (int64_t *)(list.c + count);
    list.b_leading = list.a_leading + count;
    list.c_leading = list.b_leading + count;
    list.sizes = (lt_cutlass_size *)(list.c_leading + count);
    LT_TRY(launch(device, err, {count, WARP, 0}, list_kernel, listing));
    LT_CUDA_TRY(device, err, lt_cutlass_multiply, &list, device->multiprocessors, device->stream);
    return LT_OK;
}
