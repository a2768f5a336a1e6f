// The kernels that move elements: copy, index_select, index_put, gather and scatter.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/storage.h"
#include "cpu/kernels/walk.h"

enum { TO, FROM };

typedef struct {
    const lt_call *call;
    storage ends[2];
    walk tensors;

    const int32_t *indices;
    int64_t index_count, index_stride;
    int indexed;           // the end that the indices point into
    int64_t limit;         // of an index
    int64_t axis_steps[2]; // each end's stride along the axis
} movement;

static void plan_movement(movement *move, const lt_call *call, unsigned axes) {
    const lt_tensor *ends[] = {&call->outputs[0], &call->inputs[0]};
    move->call = call;
    move->ends[TO] = storage_of(ends[TO]);
    move->ends[FROM] = storage_of(ends[FROM]);
    walk_axes(&move->tensors, ends, 2, axes);
}

static double element_cycles(const movement *move) {
    if (move->ends[FROM].packed_columns)
        return 8; // each is on a cache line of its own
    return move->tensors.steps[TO] == 1 && move->tensors.steps[FROM] == 1 ? 1 : 2;
}

static run run_at(const movement *move, const cursor *at, int end, int64_t shift) {
    return (run){&move->ends[end], at->offsets[end] + shift, move->tensors.steps[end]};
}

static void copy_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const movement *move = argument;
    bool overflowed = false;
    for (cursor at = walk_from(&move->tensors, begin, end); walk_on(&at);)
        overflowed |= move_run(run_at(move, &at, TO, 0), run_at(move, &at, FROM, 0), at.length);
    if (overflowed)
        lt_cpu_fault(move->call, LT_FAULT_OVERFLOW);
}

lt_code KERNEL(COPY)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    movement move;
    plan_movement(&move, call, ~0U);
    lt_cpu_split(lt_cpu_of(backend), move.tensors.elements, element_cycles(&move), copy_range,
                 &move);
    return LT_OK;
}

// Moves a whole slice for each index.
static void slices_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const movement *move = argument;
    float zero = 0;
    const storage zeros = {(char *)&zero, LT_F32};
    for (int64_t i = begin; i < end; i++) {
        int64_t places[2] = {i, i};
        places[move->indexed] = move->indices[i * move->index_stride];
        bool inside = is_inside(move->call, (int32_t)places[move->indexed], move->limit);
        if (!inside && move->indexed == TO)
            continue;
        for (cursor at = walk_from(&move->tensors, 0, move->tensors.elements); walk_on(&at);) {
            run from = run_at(move, &at, FROM, places[FROM] * move->axis_steps[FROM]);
            move_run(run_at(move, &at, TO, places[TO] * move->axis_steps[TO]),
                     inside ? from : (run){&zeros}, at.length);
        }
    }
}

// Moves single words, with the indices innermost.
static void words_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const movement *move = argument;
    for (cursor at = walk_from(&move->tensors, begin, end); walk_on(&at);) {
        for (int64_t row = 0; row < at.length; row++) {
            char *to = move->ends[TO].data + (at.offsets[TO] + row * move->tensors.steps[TO]) * 4;
            int64_t from = at.offsets[FROM] + row * move->tensors.steps[FROM];
            for (int64_t i = 0; i < move->index_count; i++) {
                int64_t places[2] = {i, i};
                places[move->indexed] = move->indices[i * move->index_stride];
                if (is_inside(move->call, (int32_t)places[move->indexed], move->limit))
                    memcpy(to + places[TO] * move->axis_steps[TO] * 4,
                           move->ends[FROM].data +
                               (from + places[FROM] * move->axis_steps[FROM]) * 4,
                           4);
                else if (move->indexed == FROM)
                    memset(to + i * move->axis_steps[TO] * 4, 0, 4);
            }
        }
    }
}

static lt_code move_indexed(lt_backend *backend, const lt_call *call, int indexed) {
    int axis = ((const lt_axis_attributes *)call->attributes)->axis;
    const lt_tensor *to = &call->outputs[0], *from = &call->inputs[0], *indices = &call->inputs[1];
    if (indices->shape[0] == 0)
        return LT_OK;
    movement move = {.indices = lt_data(indices),
                     .index_count = indices->shape[0],
                     .index_stride = indices->strides[0],
                     .indexed = indexed,
                     .limit = (indexed == TO ? to : from)->shape[axis],
                     .axis_steps = {to->strides[axis], from->strides[axis]}};
    plan_movement(&move, call, ~(1U << axis));
    if (axis == to->rank - 1 && to->dtype == from->dtype && lt_dtype_bytes(to->dtype) == 4 &&
        !lt_is_packed(from))
        lt_cpu_split(lt_cpu_of(backend), move.tensors.elements, 4.0 * (double)move.index_count,
                     words_range, &move);
    else
        lt_cpu_split(lt_cpu_of(backend), move.index_count,
                     40 + element_cycles(&move) * (double)move.tensors.elements, slices_range,
                     &move);
    return LT_OK;
}

lt_code KERNEL(INDEX_SELECT)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    return move_indexed(backend, call, FROM);
}

lt_code KERNEL(INDEX_PUT)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    return move_indexed(backend, call, TO);
}

static void gather_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const lt_call *call = ((const kernel_job *)argument)->call;
    for (int64_t row = begin; row < end; row++) {
        const uint32_t *from = row_of(&call->inputs[0], row);
        const int32_t *indices = row_of(&call->inputs[1], row);
        uint32_t *to = row_of(&call->outputs[0], row);
        for (int64_t i = 0; i < call->outputs[0].shape[1]; i++)
            to[i] = is_inside(call, indices[i], call->inputs[0].shape[1]) ? from[indices[i]] : 0;
    }
}

lt_code KERNEL(GATHER)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    const int64_t *shape = call->outputs[0].shape;
    return split_call(backend, call, shape[0], 4.0 * (double)shape[1], gather_range);
}

static void scatter_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const lt_call *call = ((const kernel_job *)argument)->call;
    int64_t width = call->outputs[0].shape[1], count = call->inputs[1].shape[1];
    for (int64_t row = begin; row < end; row++) {
        uint32_t *to = row_of(&call->outputs[0], row);
        memmove(to, row_of(&call->inputs[0], row), (size_t)width * sizeof *to);
        if (count == 0)
            continue;
        const int32_t *indices = row_of(&call->inputs[1], row);
        const uint32_t *values = row_of(&call->inputs[2], row);
        for (int64_t i = 0; i < count; i++)
            if (is_inside(call, indices[i], width))
                to[indices[i]] = values[i];
    }
}

lt_code KERNEL(SCATTER)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    const int64_t *shape = call->outputs[0].shape;
    double cycles = 0.3 * (double)shape[1] + 4.0 * (double)call->inputs[1].shape[1];
    return split_call(backend, call, shape[0], cycles, scatter_range);
}
