// A product's epilogue, in one launch. A block takes one tile, and a thread four of its columns.
//
// An input is read directly, or staged in shared memory by asynchronous copies, which on a card
// that has TMA are its bulk copies. Either way it moves in the widest pieces that its transport and
// its alignment allow.
//
// A reduced output is folded to partial results in scratch. Of the tiles that fold onto the same
// elements, whichever finishes last folds all their partials, in a fixed order.
#include "cuda/kernels/gemm.cuh"
#include "cuda/kernels/program.cuh"

#include <cuda/barrier>

namespace {

enum { TILE = 32, THREADS = 256, TILE_STRIDE = TILE + (int)QUAD };
enum { BATCH, ROW, COLUMN, AXES };

// A tensor, with its transport.
struct epilogue_tensor {
    matrices at;
    bool staged;
    int width; // in elements: 1, 2 or 4
};

struct epilogue_output {
    epilogue_tensor to;
    lt_reduction reduction;
    bool folds[AXES];
    int rows, columns;      // of a tile's partial results
    int64_t peers, targets; // the tiles that fold together, and the sets of them
    float *partials;        // [targets, rows * columns, peers]
    unsigned *finished;     // [targets], zero at first
};

struct epilogue_task {
    lt_program program;
    epilogue_tensor inputs[LT_PROGRAM_INPUTS];
    epilogue_output outputs[LT_PROGRAM_OUTPUTS];
    matrices row_scales;
    bool any_staged;
    overflow_report overflows;
    int64_t m, n, tiles[AXES];
    int64_t counter_bytes, scratch_bytes;
};

typedef float tile_values[TILE][TILE_STRIDE];
typedef cuda::barrier<cuda::thread_scope_block> block_barrier;

// Tile i holds input i if that is staged, and later output i. The same thread handles an element in
// both.
struct epilogue_shared {
    alignas(PIECE_BYTES) tile_values tiles[LT_PROGRAM_INPUTS];
    block_barrier arrival;
    bool is_last;
};

struct tile_corner {
    int64_t tile[AXES];
    int rows, columns;
};

DEVICE int64_t offset_in(const matrices &of, const tile_corner &at, int row, int column) {
    return ::offset_in(of, at.tile[BATCH], at.tile[ROW] * TILE + row,
                       at.tile[COLUMN] * TILE + column);
}

DEVICE float *element_of(const matrices &of, const tile_corner &at, int row, int column) {
    return (float *)of.data + offset_in(of, at, row, column);
}

// A thread starts the copy of each row of each staged input.
DEVICE void stage_inputs(const epilogue_task &task, const tile_corner &at,
                         epilogue_shared &shared) {
    if (threadIdx.x == 0) {
        init(&shared.arrival, THREADS);
#if __CUDA_ARCH__ >= 900 // TMA sees the barrier only after this.
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
    __syncthreads();
    const int input = threadIdx.x / TILE, row = threadIdx.x % TILE;
    if (input < task.program.inputs && task.inputs[input].staged && row < at.rows) {
        const epilogue_tensor &from = task.inputs[input];
        const float *source = element_of(from.at, at, row, 0);
        float *target = shared.tiles[input][row];
        const size_t bytes = at.columns * sizeof(float);
        if (from.width == 4)
            cuda::memcpy_async(target, source, cuda::aligned_size_t<16>(bytes), shared.arrival);
        else if (from.width == 2)
            cuda::memcpy_async(target, source, cuda::aligned_size_t<8>(bytes), shared.arrival);
        else
            cuda::memcpy_async(target, source, cuda::aligned_size_t<4>(bytes), shared.arrival);
    }
    shared.arrival.arrive_and_wait();
}

// `count` is a multiple of the width.
template <int WIDTH>
DEVICE void load_pieces(const float *from, int64_t stride, int count, quad_values &values) {
#pragma unroll
    for (int i = 0; i < QUAD; i += WIDTH)
        if (i < count)
            load_vector((float(&)[WIDTH])values[i], from + i * stride);
}

template <int WIDTH>
DEVICE bool store_pieces(const matrices &to, int64_t at, int count, const quad_values &values) {
    bool overflows = false;
#pragma unroll
    for (int i = 0; i < QUAD; i += WIDTH)
        if (i < count)
            overflows |= store_vector(to.data, to.dtype, at + i, (const float(&)[WIDTH])values[i]);
    return overflows;
}

DEVICE void load_quad(const epilogue_tensor &from, const float *source, int count,
                      quad_values &values) {
    if (from.width == 4)
        load_pieces<4>(source, 1, count, values);
    else if (from.width == 2)
        load_pieces<2>(source, 1, count, values);
    else
        load_pieces<1>(source, from.at.column_stride, count, values);
}

DEVICE bool store_quad(const epilogue_tensor &to, int64_t at, int count,
                       const quad_values &values) {
    return to.width == 4   ? store_pieces<4>(to.at, at, count, values)
           : to.width == 2 ? store_pieces<2>(to.at, at, count, values)
                           : store_pieces<1>(to.at, at, count, values);
}

// Leaves each output in its tile.
DEVICE void run_quad(const epilogue_task &task, const tile_corner &at, int row, int column,
                     int count, epilogue_shared &shared) {
#pragma unroll
    for (int i = 0; i < LT_PROGRAM_INPUTS; i++) {
        if (i >= task.program.inputs || task.inputs[i].staged)
            continue;
        quad_values values = {};
        load_quad(task.inputs[i], element_of(task.inputs[i].at, at, row, column), count, values);
        store_vector(&shared.tiles[i][row][column], values);
    }
    const float scale = task.row_scales.data ? *element_of(task.row_scales, at, row, 0) : 1.0F;
#pragma unroll 1
    for (int j = column; j < column + count; j++) {
        float registers[PROGRAM_REGISTERS];
        for (int i = 0; i < task.program.inputs; i++)
            registers[i] = shared.tiles[i][row][j];
        registers[0] *= scale;
        run_program(task.program, registers);
        for (int i = 0; i < task.program.outputs; i++)
            shared.tiles[i][row][j] = registers[task.program.results[i]];
    }
}

// Folds the tile onto its first column, its first row, or both.
DEVICE void fold_tile(const epilogue_output &out, const tile_corner &at, tile_values &tile) {
    int line = threadIdx.x;
    __syncthreads();
    if (out.folds[COLUMN] && line < at.rows)
        for (int column = 1; column < at.columns; column++)
            tile[line][0] = fold(out.reduction, tile[line][0], tile[line][column]);
    __syncthreads();
    if (out.folds[ROW] && line < smaller(at.columns, out.columns))
        for (int row = 1; row < at.rows; row++)
            tile[0][line] = fold(out.reduction, tile[0][line], tile[row][line]);
    __syncthreads();
}

DEVICE void reduce_output(const epilogue_task &task, const epilogue_output &out,
                          const tile_corner &at, tile_values &tile, bool &is_last) {
    fold_tile(out, at, tile);
    int64_t target = 0, peer = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) {
        if (out.folds[axis])
            peer = peer * task.tiles[axis] + at.tile[axis];
        else
            target = target * task.tiles[axis] + at.tile[axis];
    }
    int columns = smaller(at.columns, out.columns), results = smaller(at.rows, out.rows) * columns;
    // Volatile, so that the last block reads what the others wrote and not its own cache.
    volatile float *partials = out.partials + target * out.rows * out.columns * out.peers;
    for (int i = threadIdx.x; i < results; i += THREADS)
        partials[i * out.peers + peer] = tile[i / columns][i % columns];
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last = atomicAdd(&out.finished[target], 1U) == out.peers - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last)
        return;
    for (int i = threadIdx.x / WARP; i < results; i += THREADS / WARP) {
        float total = neutral(out.reduction);
        for (int64_t other = threadIdx.x % WARP; other < out.peers; other += WARP)
            total = fold(out.reduction, total, (float)partials[i * out.peers + other]);
        total = fold_warp(out.reduction, total);
        float *to = element_of(out.to.at, at, i / columns, i % columns);
        if (threadIdx.x % WARP == 0)
            *to = fold(out.reduction, *to, total);
    }
}

__global__ void __launch_bounds__(THREADS)
    epilogue_kernel(const __grid_constant__ epilogue_task task) {
    LT_DYNAMIC_SHARED(epilogue_shared,
                      shared); // A barrier cannot be declared without running code.
    tile_corner at;
    at.tile[BATCH] = blockIdx.x;
    at.tile[COLUMN] = divide(&at.tile[BATCH], task.tiles[COLUMN]);
    at.tile[ROW] = divide(&at.tile[BATCH], task.tiles[ROW]);
    at.rows = (int)smaller(task.m - at.tile[ROW] * TILE, (int64_t)TILE);
    at.columns = (int)smaller(task.n - at.tile[COLUMN] * TILE, (int64_t)TILE);
    if (task.any_staged)
        stage_inputs(task, at, shared);
    const int row = threadIdx.x / (TILE / QUAD), column = threadIdx.x % (TILE / QUAD) * QUAD;
    const int count = row < at.rows ? smaller(at.columns - column, (int)QUAD) : 0;
    if (count > 0)
        run_quad(task, at, row, column, count, shared);
#pragma unroll 1
    for (int i = 0; i < task.program.outputs; i++) {
        const epilogue_output &out = task.outputs[i];
        quad_values values;
        load_vector(values, &shared.tiles[i][row][column]);
        if (out.reduction != LT_REDUCE_NONE)
            reduce_output(task, out, at, shared.tiles[i], shared.is_last);
        else if (store_quad(out.to, offset_in(out.to.at, at, row, column), count, values))
            raise_overflow(task.overflows, at.tile[ROW] * TILE + row);
    }
}

// Only a tensor whose rows are contiguous can be staged, or moved in wider pieces than an element.
epilogue_tensor plan_transport(const matrices &of, int64_t n, lt_transport how, bool stages) {
    const int element_bytes = (int)lt_dtype_bytes(of.dtype);
    int width = how.copy_bits ? (int)lt_min(QUAD, how.copy_bits / 8 / element_bytes) : (int)QUAD;
    while (width > 1 && (n % width != 0 || !has_aligned_rows(of, width * element_bytes)))
        width /= 2;
    if (how.via != LT_TRANSPORT_ANY)
        stages = how.via == LT_TRANSPORT_STAGED;
    return {of, stages && of.column_stride == 1, width};
}

void plan_reduction(const epilogue_task &task, epilogue_output *out) {
    const matrices &to = out->to.at;
    const int64_t strides[AXES] = {to.batch_stride, to.row_stride, to.column_stride};
    out->peers = out->targets = 1;
    for (int axis = 0; axis < AXES; axis++) {
        out->folds[axis] = strides[axis] == 0;
        (out->folds[axis] ? out->peers : out->targets) *= task.tiles[axis];
    }
    out->rows = out->folds[ROW] ? 1 : (int)lt_min(task.m, TILE);
    out->columns = out->folds[COLUMN] ? 1 : (int)lt_min(task.n, TILE);
}

// The scratch holds every output's counters, and then their partials. It is NULL to only measure.
epilogue_task plan_outputs(const lt_call *call, const lt_epilogue *epilogue, char *scratch) {
    const lt_tensor *shape = &call->outputs[0];
    epilogue_task task = {};
    task.program = epilogue->program;
    task.overflows = overflow_report_of(call);
    task.m = shape->shape[shape->rank - 2];
    task.n = shape->shape[shape->rank - 1];
    task.tiles[BATCH] = shape->rank == 3 ? shape->shape[0] : 1;
    task.tiles[ROW] = lt_div_up(task.m, TILE);
    task.tiles[COLUMN] = lt_div_up(task.n, TILE);
    for (int i = 0; i < task.program.outputs; i++) {
        epilogue_output *out = &task.outputs[i];
        out->to = plan_transport(as_matrices(&call->outputs[i]), task.n, epilogue->stores[i], true);
        out->reduction = epilogue->reductions[i];
        if (out->reduction != LT_REDUCE_NONE)
            plan_reduction(task, out);
        out->finished = scratch ? (unsigned *)(scratch + task.counter_bytes) : NULL;
        task.counter_bytes += out->targets * (int64_t)sizeof(unsigned);
    }
    task.scratch_bytes = task.counter_bytes;
    for (int i = 0; i < task.program.outputs; i++) {
        epilogue_output *out = &task.outputs[i];
        out->partials = scratch ? (float *)(scratch + task.scratch_bytes) : NULL;
        task.scratch_bytes +=
            out->targets * out->rows * out->columns * out->peers * (int64_t)sizeof(float);
    }
    return task;
}

} // namespace

int64_t lt_cuda_epilogue_bytes(const lt_call *call, const lt_epilogue *epilogue) {
    return plan_outputs(call, epilogue, NULL).scratch_bytes;
}

lt_code lt_cuda_epilogue(lt_cuda_device *device, const lt_call *call, const lt_epilogue *epilogue,
                         const matrices &product, const matrices &row_scales, void *scratch,
                         lt_error *err) {
    epilogue_task task = plan_outputs(call, epilogue, (char *)scratch);
    task.row_scales = row_scales;
    for (int i = 0; i < task.program.inputs; i++) {
        const matrices input = i == 0 ? product : as_matrices(&call->inputs[GEMM_OFFSETS + i]);
        task.inputs[i] =
            plan_transport(input, task.n, epilogue->loads[i], device->tuning.staged_epilogues);
        task.any_staged |= task.inputs[i].staged;
    }
    if (task.counter_bytes > 0)
        LT_CUDA_TRY(device, err, cudaMemsetAsync, scratch, 0, (size_t)task.counter_bytes,
                    device->stream);
    const int64_t tiles = task.tiles[BATCH] * task.tiles[ROW] * task.tiles[COLUMN];
    return launch(device, err, {tiles, THREADS, sizeof(epilogue_shared)}, epilogue_kernel, task);
}
