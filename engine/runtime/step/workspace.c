// The memory for a step's tensors, which is there before it starts, so that one request's taps
// cannot fail another's rows halfway.
//
// Logits, and values that each head has a copy of, are far wider than the rest. On a card, room for
// them in every row would take gigabytes from the cache. So it is kept for the rows that a graph
// can have, and a step that needs more gets temporary memory, or else fewer rows.
#include "runtime/step/step.h"

#include "base/util.h"

#include <string.h>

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
    for (int block = 0; block < step->engine->info.model->blocks; block++) {
        size.by_head |= step->tapped[lt_site(block, LT_AT_HEAD_CONTRIBUTIONS)] != 0;
        for (lt_point point = LT_AT_QUERY_INPUTS; point <= LT_AT_VALUE_INPUTS; point++)
            size.by_head |= step->tapped[lt_site(block, point)] != 0;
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

// Leaves about half of the rows to a later step. A lane comes after those that it needs, so it is
// the last rows that can go. Returns false if none can.
static bool halve(lt_step *step) {
    const int before = step->rows.count, kept = (before + 1) / 2;
    while (step->rows.count > kept) {
        lt_segment *last = &step->segments.items[step->segments.count - 1];
        lt_lane_state *lane = last->lane;
        if (last->first_row < kept && !lane->plan->single_step) {
            lane->planned = step->rows.items[kept].position;
            last->row_count = kept - last->first_row;
            step->rows.count = kept;
        } else if (step->segments.count > 1) {
            lane->planned = lane->next;
            step->rows.count = last->first_row;
            step->segments.count--;
        } else {
            break;
        }
    }
    return step->rows.count < before;
}

void lt_step_fit(lt_step *step) {
    for (;;) {
        lt_step_survey(step);
        const int64_t bytes = bytes_for(step->engine, measure(step));
        if (bytes <= lt_bytes(&step->workspace) || borrow_workspace(step, bytes))
            return;
        if (!halve(step)) {
            lt_context_fail(&step->ctx, LT_RESOURCE_EXHAUSTED,
                            "out of memory for a step of %d rows that must go together",
                            step->rows.count);
            return;
        }
        memset(step->tapped, 0, (size_t)step->site_count);
        memset(step->entry_tapped, 0, (size_t)step->stage_count);
    }
}
