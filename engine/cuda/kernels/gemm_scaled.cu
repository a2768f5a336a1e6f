// Few rows times a scaled matrix's transpose, as in decoding, where the time goes on reading the
// codes. They are widened in registers, to the values that staging them would give.
#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/gemm.cuh"
#include "cuda/kernels/tensor_cores.cuh"

namespace {

// A lane widens this many codes at once. No block of scales is shorter.
enum { LANE_CODES = 16 };

// On tensor cores. The weights are the left operand, so that a's rows come in eights. A block has
// COLUMNS columns of the product, and its warps split them in two and each stage's depth in four.
// The order of a sum depends on k alone.
enum { COLUMNS = 32, DEPTH = 256, QUARTERS = 4, THREADS = 2 * QUARTERS * (int)WARP };
enum { SCALE_WINDOW = 32 }; // aligned bytes that hold all of a row's scales for a stage

// Each row's padding puts the lanes that read together in different banks.
template <lt_element_type ELEMENT, int ROWS> struct alignas(PIECE_BYTES) pipeline_stage {
    static constexpr int CODE_BYTES = DEPTH / LANE_CODES * code_piece<ELEMENT, LANE_CODES>::BYTES;
    uint8_t codes[COLUMNS][CODE_BYTES + CODE_BYTES / 4];
    uint8_t scales[COLUMNS][SCALE_WINDOW];
    uint16_t a[ROWS][DEPTH + 8];
};

// What one pass of a block works on.
struct scaled_tile {
    span rows;
    int64_t left;          // its first column
    stored_place corner;   // of b
    int64_t column_stride; // in bytes
};

DEVICE const uint8_t *stored_row(const product_task &task, const scaled_tile &tile, int column) {
    return tile.corner.row + smaller((int64_t)column, task.n - 1 - tile.left) * tile.column_stride;
}

DEVICE int64_t scale_byte(const lt_scaled_layout &layout, int64_t column) {
    return layout.scales_at +
           (column >> layout.block_shift) * (layout.scale == LT_SCALE_F32 ? 4 : 1);
}

DEVICE int64_t scale_window(const lt_scaled_layout &layout, int64_t column) {
    return scale_byte(layout, column) / PIECE_BYTES * PIECE_BYTES;
}

// What is past the end of a row, or past the last row, becomes zeros.
template <lt_element_type ELEMENT, int ROWS>
DEVICE void start_stage(const product_task &task, const scaled_tile &tile, int64_t depth,
                        pipeline_stage<ELEMENT, ROWS> &to) {
    constexpr int CODE_PIECES = pipeline_stage<ELEMENT, ROWS>::CODE_BYTES / PIECE_BYTES;
    constexpr int BITS = code_piece<ELEMENT, LANE_CODES>::BITS;
    const lt_scaled_layout &layout = task.b.scaled.layout;
#pragma unroll
    for (int first = 0; first < COLUMNS * CODE_PIECES; first += THREADS) {
        const int column = (first + threadIdx.x) / CODE_PIECES, piece = threadIdx.x % CODE_PIECES;
        const int64_t k = depth + piece * (DEPTH / CODE_PIECES);
        const int64_t byte = layout.codes_at + (tile.corner.column + k) * BITS / 8;
        copy_async(&to.codes[column][piece * PIECE_BYTES],
                   stored_row(task, tile, column) + (k < task.k ? byte : 0),
                   k < task.k ? PIECE_BYTES : 0);
    }
    if (threadIdx.x < 2 * COLUMNS) {
        const int column = threadIdx.x / 2, at = threadIdx.x % 2 * PIECE_BYTES;
        const int64_t byte = scale_window(layout, tile.corner.column + depth) + at;
        copy_async(&to.scales[column][at],
                   stored_row(task, tile, column) + (byte < layout.codes_at ? byte : 0));
    }
    const int64_t k = depth + threadIdx.x % WARP * 8;
#pragma unroll
    for (int top = 0; top < ROWS; top += 8) {
        const int row = top + threadIdx.x / WARP;
        const bool real = row < length_of(tile.rows) && k < task.k;
        if (top < length_of(tile.rows))
            copy_async(&to.a[row][threadIdx.x % WARP * 8],
                       (const uint16_t *)task.a.data +
                           (real ? offset_in(task.a, 0, tile.rows.first + row, k) : 0),
                       real ? PIECE_BYTES : 0);
    }
}

// A lane takes 16 adjacent steps of k from both operands, where mma's layout has four pairs. The
// two are permuted alike, so the products are the same ones.
template <typename T, lt_element_type ELEMENT, int ROWS>
DEVICE void multiply_stage(const product_task &task, const scaled_tile &tile, int64_t depth,
                           const pipeline_stage<ELEMENT, ROWS> &from, const float (&outer)[2],
                           float (&sums)[ROWS / 8][4]) {
    using codes = code_piece<ELEMENT, LANE_CODES>;
    const lt_scaled_layout &layout = task.b.scaled.layout;
    const int warp = threadIdx.x / WARP, line = threadIdx.x % WARP / 4;
    const int k = warp / 2 * (DEPTH / QUARTERS) + threadIdx.x % 4 * LANE_CODES;
    const int64_t first = tile.corner.column + depth;
    const int scale_at = (int)(scale_byte(layout, first + k) - scale_window(layout, first));
    uint32_t weights[4][4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int column = warp % 2 * 16 + half * 8 + line;
        const codes piece = *(const codes *)&from.codes[column][k / LANE_CODES * codes::BYTES];
        const uint8_t *stored = &from.scales[column][scale_at];
        float scale = layout.scale == LT_SCALE_F32
                          ? *(const float *)stored
                          : lt_block_scale(layout.format, *stored, outer[half]);
        scale = depth + k < task.k ? scale : 0.0F;
#pragma unroll
        for (int i = 0; i < LANE_CODES; i += 2)
            weights[i / 4][i % 4 + half] =
                pack_pair<T>(widen_code(piece, i) * scale, widen_code(piece, i + 1) * scale);
    }
#pragma unroll
    for (int eight = 0; eight < ROWS / 8; eight++) {
        if (eight * 8 >= length_of(tile.rows))
            continue;
        const uint4 *a = (const uint4 *)&from.a[eight * 8 + line][k];
        const uint4 low = a[0], high = a[1];
        mma<T>(sums[eight], weights[0], low.x, low.y);
        mma<T>(sums[eight], weights[1], low.z, low.w);
        mma<T>(sums[eight], weights[2], high.x, high.y);
        mma<T>(sums[eight], weights[3], high.z, high.w);
    }
}

template <lt_element_type ELEMENT, int ROWS> union tile_memory {
    static constexpr int STAGES = ROWS <= 16 ? 4 : 3; // within 99 KiB
    pipeline_stage<ELEMENT, ROWS> stages[STAGES];
    float sums[QUARTERS][ROWS][COLUMNS + 4];
};

template <lt_element_type ELEMENT, int ROWS>
DEVICE void store_tile(const product_task &task, const scaled_tile &tile,
                       const float (&sums)[ROWS / 8][4], tile_memory<ELEMENT, ROWS> &shared) {
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++)
        shared.sums[warp / 2][i / 4 * 8 + lane % 4 * 2 + i % 2]
                   [warp % 2 * 16 + i % 4 / 2 * 8 + lane / 4] = sums[i / 4][i % 4];
    __syncthreads();
    for (int row = warp; row < length_of(tile.rows); row += THREADS / WARP) {
        float sum = 0;
#pragma unroll
        for (int quarter = 0; quarter < QUARTERS; quarter++)
            sum += shared.sums[quarter][row][lane];
        if (tile.left + lane < task.n)
            store_product(task, tile.rows.first + row, tile.left + lane, sum);
    }
    __syncthreads();
}

template <typename T, lt_element_type ELEMENT, int ROWS>
DEVICE void multiply_tile(const product_task &task, const scaled_tile &tile,
                          tile_memory<ELEMENT, ROWS> &shared) {
    constexpr int STAGES = tile_memory<ELEMENT, ROWS>::STAGES;
    const int steps = (int)((task.k + DEPTH - 1) / DEPTH);
    const int column = threadIdx.x / WARP % 2 * 16 + threadIdx.x % WARP / 4;
    float outer[2] = {}, sums[ROWS / 8][4] = {};
    if (task.b.scaled.layout.format == LT_NVFP4) {
        outer[0] = *(const float *)stored_row(task, tile, column);
        outer[1] = *(const float *)stored_row(task, tile, column + 8);
    }
#pragma unroll 1
    for (int step = 1 - STAGES; step < steps; step++) {
        const int ahead = step + STAGES - 1;
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        if (ahead < steps)
            start_stage(task, tile, (int64_t)ahead * DEPTH, shared.stages[ahead % STAGES]);
        commit_copies();
        if (step >= 0)
            multiply_stage<T>(task, tile, (int64_t)step * DEPTH, shared.stages[step % STAGES],
                              outer, sums);
    }
    store_tile(task, tile, sums, shared);
}

// How many blocks share a tile of columns. In a grouped product, each block takes one group. If
// there are fewer rows than groups, each takes the group that starts at its row.
HOST_DEVICE int64_t row_blocks(const product_task &task, int rows) {
    return task.along == LT_ALONG_M ? smaller(task.m, task.batches) : (task.m + rows - 1) / rows;
}

template <typename T, lt_element_type ELEMENT, int ROWS>
__global__ void __launch_bounds__(THREADS)
    multiply_scaled_kernel(const __grid_constant__ product_task task) {
    using memory = tile_memory<ELEMENT, ROWS>;
    LT_DYNAMIC_SHARED(memory, shared);
    int64_t column_tile = blockIdx.x, group = 0;
    const int64_t index = divide(&column_tile, row_blocks(task, ROWS));
    span rows = {index * ROWS, smaller(index * ROWS + ROWS, task.m)};
    if (task.along == LT_ALONG_M) {
        const bool by_row = task.m < task.batches;
        group = by_row ? group_of_row(task, index) : index;
        rows = group_span(task, group, task.m);
        rows.end = by_row && rows.first != index ? rows.first : rows.end;
    }
    const scaled_view &b = task.b.scaled;
    scaled_tile tile = {{}, column_tile * COLUMNS, {}, 0};
    tile.corner = place_of(b, offset_in(task.b, group, 0, tile.left));
    tile.column_stride = task.b.column_stride / b.columns * b.layout.panel_bytes;
    for (int64_t top = rows.first; top < rows.end; top += ROWS) {
        tile.rows = {top, smaller(top + ROWS, rows.end)};
        multiply_tile<T>(task, tile, shared);
    }
}

template <typename T, lt_element_type ELEMENT, int ROWS>
lt_code launch_tiles(lt_cuda_device *device, const product_task &task, lt_error *err) {
    const int64_t blocks = row_blocks(task, ROWS) * lt_div_up(task.n, COLUMNS);
    return launch(device, err, {blocks, THREADS, sizeof(tile_memory<ELEMENT, ROWS>)},
                  multiply_scaled_kernel<T, ELEMENT, ROWS>, task);
}

// The kernel for a model that runs in float32. A warp computes one column for ROWS rows.
enum { FLOAT_WARPS = 8, FLOAT_ROWS = 4, MOST_FLOAT_ROWS = 8 };

template <lt_element_type ELEMENT, int ROWS>
__global__ void __launch_bounds__(FLOAT_WARPS *WARP)
    multiply_scaled_floats_kernel(const __grid_constant__ product_task task) {
    int64_t column = blockIdx.x;
    const int64_t top = divide(&column, (task.m + ROWS - 1) / ROWS) * ROWS;
    column = column * FLOAT_WARPS + threadIdx.x / WARP;
    if (column >= task.n)
        return;
    const scaled_view &b = task.b.scaled;
    const int64_t group = task.along == LT_ALONG_M ? group_of_row(task, top) : 0;
    const stored_place stored = place_of(b, offset_in(task.b, group, 0, column));

    float sums[ROWS] = {};
    for (int64_t k = threadIdx.x % WARP * LANE_CODES; k < task.k; k += (int)WARP * LANE_CODES) {
        const auto codes = load_codes<ELEMENT, LANE_CODES>(b, stored.row, stored.column + k);
        const float scale = lt_panel_scale(&b.layout, stored.row, 0, stored.column + k);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            float a[LANE_CODES];
            load_vector(a, (const float *)element_at(task.a, 0, smaller(top + row, task.m - 1), k));
#pragma unroll
            for (int i = 0; i < LANE_CODES; i++)
                sums[row] = fmaf(a[i], widen_code(codes, i) * scale, sums[row]);
        }
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        const float sum = fold_warp(LT_SUM, sums[row]);
        if (threadIdx.x % WARP == 0 && top + row < task.m)
            store_product(task, top + row, column, sum);
    }
}

template <lt_element_type ELEMENT, int ROWS>
lt_code launch_floats(lt_cuda_device *device, const product_task &task, lt_error *err) {
    const int64_t blocks = lt_div_up(task.m, ROWS) * lt_div_up(task.n, FLOAT_WARPS);
    return launch(device, err, {blocks, (int)FLOAT_WARPS * WARP, 0},
                  multiply_scaled_floats_kernel<ELEMENT, ROWS>, task);
}

int64_t rows_for_each_matrix(const product_task &task) {
    return lt_div_up(task.m, task.batches);
}

template <lt_element_type ELEMENT>
lt_code multiply_codes(lt_cuda_device *device, const product_task &task, lt_error *err) {
    if (task.multiply_as == LT_F32)
        return task.m == 1 || task.along == LT_ALONG_M
                   ? launch_floats<ELEMENT, 1>(device, task, err)
                   : launch_floats<ELEMENT, FLOAT_ROWS>(device, task, err);
    const bool few = rows_for_each_matrix(task) <= 16;
    if (task.multiply_as == LT_F16)
        return few ? launch_tiles<__half, ELEMENT, 16>(device, task, err)
                   : launch_tiles<__half, ELEMENT, 32>(device, task, err);
    return few ? launch_tiles<__nv_bfloat16, ELEMENT, 16>(device, task, err)
               : launch_tiles<__nv_bfloat16, ELEMENT, 32>(device, task, err);
}

// Whether b is a matrix's transpose, of which each column is whole pieces of one stored row.
bool is_in_pieces(const product_task &task) {
    const matrices &b = task.b;
    const int64_t columns = b.scaled.columns, first = b.scaled.offset % columns;
    const int64_t piece = b.scaled.layout.element == LT_E4M3 ? PIECE_BYTES : 2 * PIECE_BYTES;
    return b.row_stride == 1 && (task.n == 1 || b.column_stride % columns == 0) &&
           b.batch_stride % columns == 0 && first % piece == 0 && task.k % piece == 0 &&
           task.k > 0 && first + task.k <= columns;
}

} // namespace

bool lt_cuda_streams_scaled(const lt_cuda_device *device, const product_task &task) {
    if (!task.b.scaled.data || !is_in_pieces(task) ||
        (task.along != LT_ALONG_M && (task.along != LT_UNGROUPED || task.batches > 1)))
        return false;
    if (task.multiply_as == LT_F32)
        return !device->backend.invariant && rows_for_each_matrix(task) <= MOST_FLOAT_ROWS;
    // Too few experts fit the scratch at once to fill a card, so they are not worth widening.
    return device->backend.invariant || task.along == LT_ALONG_M ||
           task.m <= device->tuning.scaled_rows;
}

lt_code lt_cuda_multiply_scaled(lt_cuda_device *device, const product_task &task, lt_error *err) {
    return task.b.scaled.layout.element == LT_E4M3 ? multiply_codes<LT_E4M3>(device, task, err)
                                                   : multiply_codes<LT_E2M1>(device, task, err);
}
