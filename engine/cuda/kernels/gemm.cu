// The matrix product: who multiplies, which operands are staged for it, and what follows.
//
//     plain and batched                  cuBLAS
//     grouped, or batch-invariant        CUTLASS
//     few rows by a scaled matrix        gemm_scaled.cu; with more, it is widened for a library
//     few rows by their experts          gemm_rows.cu
//
// Where the back end is invariant, no choice here depends on m, or on where a and c lie.
#include "cuda/cutlass/products.h"
#include "cuda/kernels/gemm.cuh"

namespace {

typedef enum { BY_BLAS, BY_CUTLASS, BY_SCALED, BY_ROWS } multiplier;

struct product_plan {
    product_task task;
    multiplier by;
    const lt_epilogue *epilogue; // NULL where the multiplier finishes the job
    bool stages_a, scales_rows, stages_b;
    int64_t a_batches, b_batches;
    int64_t piece_batches, piece_columns; // of b, that are staged at a time
    bool b_by_columns;                    // they are staged column-major
};

int64_t padded(int64_t length) {
    return lt_round_up(length, LT_CUTLASS_ALIGNMENT);
}

lt_dtype type_to_multiply_as(const lt_cuda_device *device, const lt_call *call) {
    const lt_gemm_attributes *how = (const lt_gemm_attributes *)call->attributes;
    const lt_tensor *b = &call->inputs[1];
    // Tensor cores cannot start a sum at any element.
    if (how->along == LT_ALONG_K &&
        (how->offset_multiple == 0 || how->offset_multiple % LT_CUTLASS_ALIGNMENT != 0))
        return LT_F32;
    if (lt_format_of(b) != LT_UNSCALED)
        return b->buffer->scaled.in_float32 ? LT_F32 : device->backend.cache_dtype;
    return lt_is_packed(b) ? b->dtype : LT_F32;
}

product_task describe(const lt_cuda_device *device, const lt_call *call) {
    const lt_tensor *a = &call->inputs[0], *out = &call->outputs[0];
    product_task task = {};
    task.a = as_matrices(a);
    task.b = as_matrices(&call->inputs[1]);
    task.m = out->shape[out->rank - 2];
    task.n = out->shape[out->rank - 1];
    task.k = a->shape[a->rank - 1];
    task.along = ((const lt_gemm_attributes *)call->attributes)->along;
    task.offsets = (const int32_t *)address(&call->inputs[GEMM_OFFSETS]);
    task.batches = task.along != LT_UNGROUPED ? call->inputs[GEMM_OFFSETS].shape[0]
                   : out->rank == 3           ? out->shape[0]
                                              : 1;
    task.multiply_as = type_to_multiply_as(device, call);
    task.faults = call->faults;
    return task;
}

// The schema has made sure that an input is either an output's very view, or clear of it.
bool is_input(const lt_call *call, int input, int output) {
    return address(&call->inputs[GEMM_OFFSETS + input]) == address(&call->outputs[output]);
}

bool only_stores(const lt_epilogue *epilogue) {
    return epilogue->program.outputs == 1 && epilogue->program.results[0] == 0 &&
           epilogue->reductions[0] == LT_REDUCE_NONE;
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

bool can_hold_product(const lt_tensor *out) {
    return out->dtype == LT_F32 && out->strides[out->rank - 2] >= 0;
}

// An output that can hold the product until the epilogue overwrites it, or NULL.
const lt_tensor *spare_output(const lt_call *call, const lt_epilogue *epilogue) {
    for (int output = 0; output < epilogue->program.outputs; output++) {
        bool spare = epilogue->reductions[output] == LT_REDUCE_NONE &&
                     can_hold_product(&call->outputs[output]);
        for (int input = 1; input < epilogue->program.inputs; input++)
            spare = spare && !is_input(call, input, output);
        if (spare)
            return &call->outputs[output];
    }
    return NULL;
}

// Decides what follows the product, and where the product goes. `c` has no data if the product goes
// to scratch.
void plan_output(const lt_call *call, product_plan *plan) {
    static const lt_epilogue store = {{1, 1}};
    const lt_epilogue *given = ((const lt_gemm_attributes *)call->attributes)->epilogue;
    const lt_epilogue *epilogue = given ? given : &store;
    const lt_tensor *holder = &call->outputs[0];
    const bool finishes = !plan->scales_rows && can_hold_product(holder);
    plan->task.adds = finishes && only_adds_in_place(call, epilogue);
    if (!plan->task.adds && !(finishes && only_stores(epilogue))) {
        plan->epilogue = epilogue;
        holder = spare_output(call, epilogue);
    }
    const lt_tensor *out = &call->outputs[0];
    const int64_t m = plan->task.m, n = plan->task.n;
    plan->task.c =
        holder ? as_matrices(holder) : matrices{NULL, LT_F32, out->rank == 3 ? m * n : 0, n, 1, {}};
}

void plan_pieces(const lt_cuda_device *device, product_plan *plan) {
    enum { TILE_COLUMNS = 128 };
    const product_task &task = plan->task;
    const int64_t column_bytes = lt_max(1, padded(task.k) * lt_dtype_bytes(task.multiply_as));
    const int64_t columns = ((int64_t)device->tuning.widened_mib << 20) / column_bytes;
    const int64_t step = columns >= TILE_COLUMNS ? (int)TILE_COLUMNS : (int)LT_CUTLASS_ALIGNMENT;
    // Pieces of equal width, so that the last is no sliver.
    const int64_t pieces = lt_div_up(task.n, lt_max(step, columns / step * step));
    plan->piece_columns = lt_min(task.n, lt_round_up(lt_div_up(task.n, pieces), step));
    plan->piece_batches = lt_min(plan->b_batches, lt_max(1, columns / padded(task.n)));
    plan->b_by_columns = task.b.column_stride != 1 || task.along == LT_ALONG_N;
}

void plan_operands(const lt_cuda_device *device, bool may_use_blas, product_plan *plan) {
    const product_task &task = plan->task;
    const bool a_has_type = task.a.dtype == task.multiply_as;
    if (lt_cuda_streams_scaled(device, task)) {
        plan->by = BY_SCALED;
        plan->stages_a = !a_has_type || !has_aligned_rows(task.a, PIECE_BYTES);
        return;
    }
    plan->by = may_use_blas && lt_cuda_blas_takes(task) ? BY_BLAS : BY_CUTLASS;
    if (plan->by == BY_BLAS && task.b.dtype == task.multiply_as &&
        lt_cuda_blas_reads(task.b, task.k, task.n)) {
        plan->stages_a = !a_has_type || !lt_cuda_blas_reads(task.a, task.m, task.k);
        return;
    }
    // Where b is staged, either library can take any piece.
    plan->stages_b = plan->by == BY_BLAS || !lt_cuda_cutlass_reads_b(task);
    plan->stages_a = !lt_cuda_cutlass_reads_a(task) ||
                     (plan->by == BY_BLAS && !lt_cuda_blas_reads(task.a, task.m, task.k));
    if (plan->stages_b)
        plan_pieces(device, plan);
}

product_plan plan_product(const lt_cuda_device *device, const lt_call *call, bool may_use_blas) {
    product_plan plan = {};
    plan.task = describe(device, call);
    plan.a_batches = call->inputs[0].rank == 3 ? plan.task.batches : 1;
    plan.b_batches = call->inputs[1].rank == 3 ? plan.task.batches : 1;
    const bool streams = lt_cuda_streams_groups(device, plan.task);
    plan.scales_rows = !streams && plan.task.multiply_as == LT_F16 && plan.task.a.dtype != LT_F16;
    plan_output(call, &plan);
    if (streams)
        plan.by = BY_ROWS;
    else
        plan_operands(device, may_use_blas, &plan);
    return plan;
}

// The parts of the scratch, in order.
enum { PRODUCT, ROW_SCALES, STAGED_A, STAGED_B, TABLE, EPILOGUE, PARTS };

lt_code claim_scratch(lt_cuda_device *device, const lt_call *call, const product_plan &plan,
                      void *(&parts)[PARTS], lt_error *err) {
    const product_task &task = plan.task;
    const int64_t a_rows = lt_times(plan.a_batches, task.m);
    const int64_t line_bytes = padded(task.k) * lt_dtype_bytes(task.multiply_as);
    const int64_t bytes[PARTS] = {
        task.c.data ? 0 : lt_times(lt_elements(&call->outputs[0]), sizeof(float)),
        plan.scales_rows ? lt_times(a_rows, sizeof(float)) : 0,
        plan.stages_a ? lt_times(a_rows, line_bytes) : 0,
        plan.stages_b ? lt_times(plan.piece_batches * padded(plan.piece_columns), line_bytes) : 0,
        plan.by == BY_CUTLASS || plan.stages_b ? lt_cuda_cutlass_table_bytes(task) : 0,
        plan.epilogue ? lt_cuda_epilogue_bytes(call, plan.epilogue) : 0};
    int64_t starts[PARTS + 1] = {};
    for (int part = 0; part < PARTS; part++)
        starts[part + 1] =
            starts[part] + lt_round_up(lt_min(bytes[part], INT64_MAX / 16), LT_CUDA_ALIGNMENT);
    void *scratch;
    LT_TRY(lt_cuda_scratch(device, starts[PARTS], &scratch, err));
    for (int part = 0; part < PARTS; part++)
        parts[part] = (char *)scratch + starts[part];
    return LT_OK;
}

staging_task staging(const matrices &from, int64_t batches, int64_t rows, int64_t columns,
                     int64_t padded_rows, lt_dtype dtype, void *to) {
    const int64_t stride = padded(columns);
    const matrices staged = {to, dtype, batches > 1 ? padded_rows * stride : 0, stride, 1, {}};
    return {from, staged, batches, rows, columns, padded_rows, {}};
}

// Replaces the task's b with a copy of the window's part of it.
lt_code stage_b(lt_cuda_device *device, const product_plan &plan, const product_window &window,
                void *scratch, product_task *task, lt_error *err) {
    matrices from = task->b;
    if (from.scaled.data)
        from.scaled.offset += offset_in(from, window.batches.first, 0, window.columns.first);
    else
        from.data = element_at(from, window.batches.first, 0, window.columns.first);
    const int64_t batches = lt_min(plan.b_batches, length_of(window.batches));
    const int64_t n = length_of(window.columns), k = task->k;
    const staging_task copy =
        plan.b_by_columns ? staging(transposed(from), batches, n, k, n, task->multiply_as, scratch)
                          : staging(from, batches, k, n, padded(k), task->multiply_as, scratch);
    task->b = plan.b_by_columns ? transposed(copy.to) : copy.to;
    return lt_cuda_stage(device, copy, err);
}

lt_code multiply_in_pieces(lt_cuda_device *device, const product_plan &plan, void *(&parts)[PARTS],
                           lt_error *err) {
    const product_task &whole = plan.task;
    const int64_t batches = plan.b_batches > 1 ? plan.piece_batches : whole.batches;
    for (int64_t batch = 0; batch < whole.batches; batch += batches) {
        for (int64_t left = 0; left < whole.n; left += plan.piece_columns) {
            const product_window window = {{batch, lt_min(batch + batches, whole.batches)},
                                           {left, lt_min(left + plan.piece_columns, whole.n)}};
            product_task task = whole;
            LT_TRY(stage_b(device, plan, window, parts[STAGED_B], &task, err));
            bool for_cutlass = plan.by == BY_CUTLASS;
            if (!for_cutlass)
                LT_TRY(lt_cuda_multiply_blas(device, task, window, &for_cutlass, err));
            if (for_cutlass)
                LT_TRY(lt_cuda_multiply_cutlass(device, task, window, parts[TABLE], err));
        }
    }
    return LT_OK;
}

lt_code multiply(lt_cuda_device *device, const product_plan &plan, void *(&parts)[PARTS],
                 bool *refused, lt_error *err) {
    const product_task &task = plan.task;
    const product_window whole = {{0, task.batches}, {0, task.n}};
    if (plan.stages_b)
        return multiply_in_pieces(device, plan, parts, err);
    return plan.by == BY_BLAS ? lt_cuda_multiply_blas(device, task, whole, refused, err)
           : plan.by == BY_CUTLASS
               ? lt_cuda_multiply_cutlass(device, task, whole, parts[TABLE], err)
           : plan.by == BY_SCALED ? lt_cuda_multiply_scaled(device, task, err)
                                  : lt_cuda_multiply_groups(device, task, err);
}

// If cuBLAS has refused the product, no output has changed.
lt_code run_plan(lt_cuda_device *device, const lt_call *call, product_plan plan, bool *refused,
                 lt_error *err) {
    product_task &task = plan.task;
    void *parts[PARTS];
    LT_TRY(claim_scratch(device, call, plan, parts, err));
    task.c.data = task.c.data ? task.c.data : parts[PRODUCT];
    matrices row_scales = {};
    if (plan.scales_rows) {
        // Along n, a row of the product comes from that row of every group.
        const bool by_batch = plan.a_batches > 1 && task.along == LT_UNGROUPED;
        row_scales = {parts[ROW_SCALES], LT_F32, by_batch ? task.m : 0, 1, 0, {}};
    }
    if (plan.stages_a) {
        staging_task copy = staging(task.a, plan.a_batches, task.m, task.k, task.m,
                                    task.multiply_as, parts[STAGED_A]);
        copy.row_scales = row_scales;
        LT_TRY(lt_cuda_stage(device, copy, err));
        task.a = copy.to;
    }
    LT_TRY(multiply(device, plan, parts, refused, err));
    if (*refused || !plan.epilogue)
        return LT_OK;
    return lt_cuda_epilogue(device, call, plan.epilogue, task.c, row_scales, parts[EPILOGUE], err);
}

} // namespace

lt_code lt_cuda_run_GEMM(lt_cuda_device *device, const lt_call *call, lt_error *err) {
    bool refused = false;
    LT_TRY(run_plan(device, call, plan_product(device, call, !device->backend.invariant), &refused,
                    err));
    if (!refused)
        return LT_OK;
    lt_cuda_release_scratch(device);
    refused = false;
    return run_plan(device, call, plan_product(device, call, false), &refused, err);
}
