#include "runtime/step/workspace.h"

#include "base/util.h"
#include "model/forward/footprint.h"

typedef struct {
    int64_t rows, logit_rows;
    bool by_head; // the heads' own inputs or contributions are tapped
} step_size;

static int64_t bytes_for(const lt_engine *engine, step_size size) {
    const lt_model_facts *model = engine->info.model;
    const int64_t heads = model->heads, hidden = model->hidden, head_dim = model->head_dim;
    const int64_t row_bytes =
        lt_forward_row_bytes(engine->model) + 4 * (3 * hidden + heads * head_dim + 2);
    const int64_t widest =
        lt_max(lt_times(size.logit_rows, model->vocab),
               lt_times(size.by_head ? size.rows : 0, heads * (hidden + 3 * head_dim)));
    return (lt_times(size.rows, row_bytes) + 4 * widest) / 64 * 64 + (1 << 16);
}

lt_code lt_step_open_workspace(lt_step *step, lt_error *err) {
    lt_engine *engine = step->engine;
    const int64_t rows = lt_round_up(engine->info.max_step_rows, LT_GRAPH_ROW_MULTIPLE);
    // The host's memory costs nothing until it is touched.
    const int64_t wide_rows = engine->backend->host_memory ? rows : lt_min(rows, LT_GRAPH_ROWS);
    const int64_t bytes = lt_max(bytes_for(engine, (step_size){rows, wide_rows}),
                                 bytes_for(engine, (step_size){wide_rows, wide_rows, true}));
    step->ctx.workspace = step->workspace = lt_empty(&engine->ctx, LT_BYTE, LT_SHAPE(bytes));
    *err = engine->ctx.error;
    return lt_failed(&engine->ctx)
               ? lt_error_context(err, "steps of %d rows do not fit; lower --max-step-rows",
                                  engine->info.max_step_rows)
               : LT_OK;
}

static step_size measure(const lt_step *step) {
    step_size size = {step->rows.count};
    for (int i = 0; i < step->rows.count; i++)
        size.logit_rows += step->rows.items[i].leave == step->stage_count;
    for (int site = 0; site < step->site_count; site++) {
        const lt_point point = lt_site_point(site, step->blocks);
        size.by_head |= step->tapped[site] &&
                        (point == LT_AT_HEAD_CONTRIBUTIONS || lt_point_is_head_input(point));
    }
    return size;
}

static bool borrow_workspace(lt_step *step, int64_t bytes) {
    lt_context *ctx = &step->engine->ctx;
    lt_tensor *kept = LT_PUSH(&step->arena, &step->kept);
    const lt_scope scope = lt_scope_open(ctx);
    if (kept)
        *kept = lt_retain(lt_empty(ctx, LT_BYTE, LT_SHAPE(bytes)));
    lt_scope_close(ctx, scope);
    ctx->error.code = LT_OK;
    if (!kept || !lt_present(kept))
        return false;
    step->ctx.workspace = *kept;
    return true;
}

bool lt_step_find_workspace(lt_step *step) {
    const int64_t bytes = bytes_for(step->engine, measure(step));
    return bytes <= lt_bytes(&step->workspace) || borrow_workspace(step, bytes);
}

void lt_step_restore_workspace(lt_step *step) {
    step->ctx.workspace = step->workspace;
}
