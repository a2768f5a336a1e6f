#include "check/self_test.h"

#include "base/util.h"
#include "cpu/reference/backend.h"
#include "ops/functions.h"

#include <math.h>
#include <stdlib.h>

enum { ROWS = 4, HEADS = 4, KV_HEADS = 2, HEAD_DIM = 16, HIDDEN = HEADS * HEAD_DIM, STEPS = 6 };
enum { QKV_HEADS = HEADS + 2 * KV_HEADS, WORKSPACE_BYTES = 1 << 16 };

// Everything that changes from step to step. It is uploaded to one address, and its pointers are
// into that uploaded copy.
typedef struct {
    float stream[ROWS][HIDDEN], vectors[ROWS][HIDDEN], captured[ROWS][HIDDEN];
    lt_key_row rows[ROWS];
    lt_row_op ops[2 * ROWS];
    lt_row_input inputs[ROWS];
    lt_program add;
    int32_t slots[ROWS][STEPS], starts[ROWS + 1];
} step_plan;

typedef struct {
    lt_context ctx;
    lt_tensor plan, qkv, out, frequencies, cache;
} tiny_model;

typedef struct {
    float stream[ROWS][HIDDEN], captured[ROWS][HIDDEN];
} step_result;

static void fill_noise(float *values, int count, uint64_t seed, float scale) {
    for (int i = 0; i < count; i++) // Few enough bits for every float type to hold.
        values[i] = scale * (float)((int)(lt_mix(seed << 32 | (uint64_t)i) % 127) - 63) / 64;
}

static lt_tensor random_matrix(lt_context *ctx, lt_dtype dtype, int rows) {
    float values[QKV_HEADS * HEAD_DIM * HIDDEN];
    fill_noise(values, rows * HIDDEN, (uint64_t)rows, 0.25F);
    lt_tensor matrix = lt_empty_packed(ctx, dtype, rows, HIDDEN);
    if (!lt_failed(ctx))
        ctx->backend->pack(ctx->backend, &matrix,
                           &(lt_host_matrix){values, LT_F32, rows, HIDDEN, HIDDEN, 1}, &ctx->error);
    return lt_transpose(matrix, 0, 1);
}

static void open_model(tiny_model *model, lt_backend *backend, lt_dtype dtype) {
    *model = (tiny_model){.ctx = {.backend = backend}};
    lt_context *ctx = &model->ctx;
    static const float frequencies[] = {1, 0.5F, 0.1F, 0.01F};
    model->plan = lt_empty(ctx, LT_BYTE, LT_SHAPE(sizeof(step_plan)));
    model->qkv = random_matrix(ctx, dtype, QKV_HEADS * HEAD_DIM);
    model->out = random_matrix(ctx, dtype, HIDDEN);
    model->frequencies = lt_upload(ctx, frequencies, LT_F32, LT_SHAPE(LT_COUNT(frequencies)));
    model->cache = lt_empty(ctx, backend->cache_dtype,
                            LT_SHAPE(ROWS, KV_HEADS, LT_PAGE_SLOTS, 2LL * HEAD_DIM));
    ctx->workspace = lt_empty(ctx, LT_BYTE, LT_SHAPE(WORKSPACE_BYTES));
}

// Row r is padding until step r. Which rows are steered, and which captured, changes every step.
static void plan_step(step_plan *plan, step_plan *there, int step) {
    *plan = (step_plan){.add = {.inputs = 2, .outputs = 1}};
    plan->add.results[0] = (uint8_t)lt_program_apply(&plan->add, LT_FN_ADD, 0, 1, 0);
    int ops = 0;
    for (int row = 0; row < ROWS; row++) {
        fill_noise(plan->stream[row], HIDDEN, (uint64_t)(1000 + step * ROWS + row), 1);
        fill_noise(plan->vectors[row], HIDDEN, (uint64_t)(2000 + step * ROWS + row), 2);
        for (int position = 0; position < STEPS; position++)
            plan->slots[row][position] = (ROWS - 1 - row) * LT_PAGE_SLOTS + position;
        plan->rows[row] = (lt_key_row){there->slots[row], step < row ? -1 : step - row};
        plan->inputs[row] = (lt_row_input){there->vectors[row], {0, 1}};
        lt_row_op op = {LT_ROW_EDIT,          0,           {1, HIDDEN},        {0, 1},
                        there->captured[row], &there->add, &there->inputs[row]};
        if ((step + row) % 2 == 0)
            plan->ops[ops++] = op;
        op.kind = LT_ROW_SAVE;
        if ((step + row) % 3 != 0)
            plan->ops[ops++] = op;
        plan->starts[row + 1] = ops;
    }
}

static lt_tensor plan_part(const tiny_model *model, size_t at, size_t bytes, lt_dtype dtype) {
    int64_t size = lt_dtype_bytes(dtype);
    lt_tensor part = lt_view(model->plan.buffer, dtype, LT_SHAPE((int64_t)bytes / size));
    part.offset = (int64_t)at / size;
    return part;
}
#define PLAN_PART(model, field, dtype) \
    plan_part(model, offsetof(step_plan, field), sizeof((step_plan *)0)->field, dtype)

static void run_step(tiny_model *model) {
    lt_context *ctx = &model->ctx;
    lt_scope scope = lt_scope_open(ctx);
    lt_tensor stream = lt_split_axis(PLAN_PART(model, stream, LT_F32), 0, HIDDEN);
    lt_row_ops(ctx, stream, PLAN_PART(model, starts, LT_I32), PLAN_PART(model, ops, LT_BYTE));
    lt_tensor normed = lt_rms_norm(ctx, &(lt_norm_arguments){{1e-5F, 1}, stream});
    lt_tensor heads =
        lt_reshape(ctx, lt_matmul(ctx, normed, model->qkv), LT_SHAPE(ROWS, QKV_HEADS, HEAD_DIM));
    lt_tensor queries = lt_slice(heads, 1, 0, HEADS, 1);
    lt_attending at = {PLAN_PART(model, rows, LT_BYTE),
                       model->cache,
                       {.form = {.scale = 0.25F}, .heads = HEADS, .rotary = {.scale = 1}}};
    lt_cache_write(ctx, &at, lt_slice(heads, 1, HEADS, KV_HEADS, 1),
                   lt_slice(heads, 1, HEADS + KV_HEADS, KV_HEADS, 1), model->frequencies, queries);
    lt_tensor mixed =
        lt_reshape(ctx, lt_attention(ctx, &at, queries, LT_NO_TENSOR), LT_SHAPE(ROWS, HIDDEN));
    lt_tensor terms[] = {stream, lt_matmul(ctx, mixed, model->out)};
    lt_apply(ctx, LT_FN_ADD, terms, stream);
    lt_scope_close(ctx, scope);
}

static lt_code record_step(tiny_model *model, void **graph) {
    lt_context *ctx = &model->ctx;
    LT_TRY(ctx->backend->graphs->begin(ctx->backend, &ctx->error));
    run_step(model);
    lt_error ending = {0};
    if (ctx->backend->graphs->end(ctx->backend, graph, &ending) != LT_OK && !lt_failed(ctx))
        ctx->error = ending;
    return ctx->error.code;
}

// The first step is eager, as it is in the engine. Failures are left in the context.
static lt_code run_steps(tiny_model *model, void **graph, step_result results[STEPS]) {
    lt_context *ctx = &model->ctx;
    lt_backend *backend = ctx->backend;
    LT_TRY(ctx->error.code);
    step_plan plan, *there = lt_data(&model->plan);
    for (int step = 0; step < STEPS; step++) {
        plan_step(&plan, there, step);
        LT_TRY(backend->upload(backend, there, &plan, sizeof plan, &ctx->error));
        if (step == 1 && backend->graphs)
            LT_TRY(record_step(model, graph));
        if (*graph)
            LT_TRY(backend->graphs->launch(backend, *graph, &ctx->error));
        else
            run_step(model);
        lt_download(ctx, results[step].stream, PLAN_PART(model, stream, LT_F32));
        lt_download(ctx, results[step].captured, PLAN_PART(model, captured, LT_F32));
        LT_TRY(ctx->error.code);
    }
    return LT_OK;
}

static lt_code decode(lt_backend *backend, lt_dtype dtype, step_result results[STEPS],
                      lt_error *err) {
    tiny_model model;
    void *graph = NULL;
    open_model(&model, backend, dtype);
    lt_code code = run_steps(&model, &graph, results);
    if (code != LT_OK)
        *err = model.ctx.error;
    if (graph)
        backend->graphs->destroy(backend, graph);
    lt_context_free(&model.ctx);
    return code;
}

lt_code lt_check_replay(lt_backend *backend, double *worst, lt_error *err) {
    enum { FLOATS = STEPS * sizeof(step_result) / sizeof(float) };
    union {
        step_result steps[STEPS];
        float floats[FLOATS];
    } got, want;
    *worst = 0;
    lt_backend *reference;
    LT_TRY(lt_reference_open(&reference, err));
    lt_code code = decode(reference, backend->cache_dtype, want.steps, err);
    reference->close(reference);
    LT_TRY(code);
    LT_TRY(decode(backend, backend->cache_dtype, got.steps, err));
    // Values reach about 5, and a stale edit or position moves them by about 1.
    double tolerance = backend->cache_dtype == LT_F32 ? 1e-4 : 0.1;
    for (int i = 0; i < FLOATS; i++) {
        double share = fabs((double)got.floats[i] - want.floats[i]) / tolerance;
        *worst = share <= *worst ? *worst : share;
        if (!(share <= 1))
            return lt_fail(err, LT_DATA_LOSS, "step %d gave %g, and the reference %g",
                           i / (FLOATS / STEPS), (double)got.floats[i], (double)want.floats[i]);
    }
    return LT_OK;
}
