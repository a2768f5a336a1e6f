// The order of a batch's work. A first-order pass goes back over its scalar alone, and then replays
// and goes back over one part after another, from the last, each on a tape of its own. What one
// tape finds at the values that it took from the steps seeds the tapes that compute those values.
// A nested pass replays every part on one tape, and then goes back over it once for each scalar.
//
// With late inputs, the prompt's rows come before the generated ones in every block. So the parts
// are swept twice: once for the way from the targets to those inputs, and once for the way from
// both to the scalar. A target's gradient is the sum of what the two find.
//
// A Jacobian goes back over each tape once for each chunk of its seeds. If what its seeds carry
// from part to part would take too much memory, all of the above is done for one *round* of them
// after another.
#include "trace/gradient/batch.h"

#include "base/util.h"
#include "trace/gradient/cohorts.h"
#include "trace/gradient/replay.h"
#include "trace/gradient/rows.h"
#include "trace/gradient/seeding.h"
#include "trace/gradient/shared_keys.h"

#include <stdlib.h>

static void survey_rows(lt_gradient_pass *pass) {
    const lt_gradient_plan *plan = pass->plan;
    pass->rows = pass->stored[0].shape[0];
    pass->end_row = lt_min(pass->rows, plan->end_row);
    pass->is_whole = true;
    for (int i = 0; i < plan->inputs.count; i++) {
        const lt_pass_input *input = &plan->inputs.items[i];
        if (input->stored && lt_input_is_rows(input))
            pass->is_whole &= lt_stored_row_count(pass, i) == input->read.rows.count;
    }
}

static int64_t seed_count(const lt_gradient_batch *batch) {
    return lt_max(1, lt_pass_scalar(batch->plan)->seeds);
}

static void start_round(lt_gradient_batch *batch) {
    const lt_gradient_plan *plan = batch->plan;
    batch->round.first = batch->round.end;
    batch->round.end = lt_min(seed_count(batch), batch->round.first + plan->round_seeds);
    batch->end_part = plan->end_part;
    batch->start_part = lt_pass_is_nested(plan) ? plan->first_part : plan->end_part;
    batch->scalar = 0;
    batch->second_sweep = false;
}

lt_gradient_batch *lt_gradient_batch_new(const lt_model *model, lt_gradient_pass *const *passes,
                                         int count, lt_evaluation *operands) {
    const lt_gradient_plan *plan = passes[0]->plan;
    lt_gradient_batch *batch = calloc(1, sizeof *batch);
    if (!batch)
        return NULL;
    *batch = (lt_gradient_batch){model,
                                 operands,
                                 .plan = plan,
                                 .count = count,
                                 .site_count =
                                     lt_site(lt_model_facts_of(model)->blocks - 1, LT_POINT_COUNT),
                                 .chunk_seeds = plan->chunk_seeds};
    start_round(batch);
    for (int i = 0; i < count; i++) {
        survey_rows(passes[i]);
        batch->chunk_seeds = lt_min(batch->chunk_seeds, passes[i]->plan->chunk_seeds);
    }
    batch->sites = LT_NEW(&batch->arena, lt_site_state, batch->site_count);
    batch->shared_keys = LT_NEW(&batch->arena, lt_shared_keys, lt_model_facts_of(model)->blocks);
    if (!batch->sites || !batch->shared_keys || !lt_batch_form_cohorts(batch, passes)) {
        lt_arena_free(&batch->arena);
        free(batch);
        return NULL;
    }
    for (int i = 0; i < count; i++) {
        for (lt_zone zone = 0; zone < LT_ZONES; zone++) {
            batch->passes[i]->starts[zone] = batch->rows[zone];
            batch->rows[zone] += lt_pass_rows(batch->passes[i], zone);
        }
    }
    batch->chunk_seeds = lt_max(
        1, lt_min(batch->chunk_seeds, plan->chunk_rows / lt_max(1, batch->rows[LT_ZONE_BODY])));
    return batch;
}

static void end_tape(lt_gradient_batch *batch) {
    lt_tape_free(batch->tape);
    batch->tape = NULL;
    batch->stream_mark = NULL;
    batch->tape_has_scalars = false;
    lt_release(&batch->stream);
    lt_release_shared_keys(batch);
    for (int i = 0; i < batch->site_count; i++)
        batch->sites[i].mark = batch->sites[i].first_mark = NULL;
    for (int c = 0; c < batch->cohorts.count; c++) {
        lt_cohort *cohort = &batch->cohorts.items[c];
        for (int i = 0; i < cohort->plan->inputs.count; i++) {
            lt_release(&cohort->inputs[i].taped);
            cohort->inputs[i].mark = NULL;
        }
        for (int i = 0; i < lt_pass_scalar(cohort->plan)->formula.results.count; i++)
            lt_release(&cohort->values[i]);
    }
}

void lt_gradient_batch_free(lt_gradient_batch *batch) {
    if (!batch)
        return;
    end_tape(batch);
    lt_batch_drop_seeds(batch, false);
    for (int c = 0; c < batch->cohorts.count; c++) {
        lt_cohort *cohort = &batch->cohorts.items[c];
        lt_release(&cohort->faults);
        for (int i = 0; i < cohort->plan->gradients.count; i++)
            lt_release(&cohort->leaves[i].copies);
    }
    for (int i = 0; i < batch->count; i++)
        for (int j = 0; j < batch->passes[i]->plan->inputs.count; j++)
            lt_gradient_pass_release(batch->passes[i], j);
    lt_arena_free(&batch->arena);
    free(batch);
}

bool lt_gradient_batch_is_done(const lt_gradient_batch *batch) {
    return batch->done;
}

int64_t lt_gradient_batch_tape_ops(const lt_gradient_batch *batch) {
    return batch->most_ops;
}

static void start_stream(lt_gradient_batch *batch, lt_context *ctx) {
    const int block = batch->part - 1;
    const lt_zone zone =
        block < 0 ? LT_ZONE_BODY : lt_zone_at(batch->plan, lt_stage(block, LT_STAGE_EXIT));
    const int64_t width = lt_model_facts_of(batch->model)->stream_width;
    lt_keep(&batch->stream, lt_empty(ctx, LT_F32, LT_SHAPE(batch->rows[zone], width)));
    if (block >= 0)
        lt_batch_load(batch, ctx, lt_site(block, LT_AT_LAYER_OUTPUT), batch->stream);
    if (batch->part > batch->plan->first_part)
        batch->stream_mark = lt_tape_watch(ctx, batch->stream);
}

static void start_tape(lt_gradient_batch *batch, lt_context *ctx) {
    batch->part = batch->start_part;
    batch->chunk = (lt_seed_range){batch->round.first, batch->round.first};
    batch->tape = lt_pass_is_nested(batch->plan)
                      ? lt_tape_new(ctx)
                      : lt_tape_new_first_order(ctx, lt_pass_scalar(batch->plan)->rules);
    if (!(ctx->tape = batch->tape))
        return;
    for (int i = 0; i < batch->cohorts.count; i++)
        lt_cohort_watch_leaves(batch, &batch->cohorts.items[i], ctx);
    if (batch->part < batch->end_part)
        start_stream(batch, ctx);
}

static void replay_part(lt_gradient_batch *batch, lt_context *ctx) {
    lt_replay_part(batch, ctx);
    const bool for_the_last_time =
        batch->second_sweep == batch->plan->has_late && batch->round.end == seed_count(batch);
    for (int i = 0; i < batch->count && for_the_last_time; i++) {
        const lt_gradient_plan *plan = batch->passes[i]->plan;
        for (int j = 1; j < plan->inputs.count; j++)
            if (!plan->inputs.items[j].asked && plan->inputs.items[j].part == batch->part)
                lt_gradient_pass_release(batch->passes[i], j);
    }
    batch->part++;
}

// A nested pass's second sweep goes on the same tape.
static void replay_again(lt_gradient_batch *batch, lt_context *ctx) {
    for (int i = 0; i < batch->site_count; i++) {
        batch->sites[i].first_mark = batch->sites[i].mark;
        batch->sites[i].mark = NULL;
    }
    batch->second_sweep = true;
    batch->part = batch->start_part;
    start_stream(batch, ctx);
}

// A first-order pass's second sweep starts from what the first found at the late inputs. Such a
// pass is alone in its batch.
static void go_back_again(lt_gradient_batch *batch) {
    lt_batch_drop_seeds(batch, true);
    batch->second_sweep = true;
    batch->end_part = batch->plan->end_part;
    batch->start_part = batch->end_part - 1;
}

static void finish_tape(lt_gradient_batch *batch, lt_context *ctx) {
    const lt_gradient_plan *plan = batch->plan;
    ctx->tape = NULL;
    end_tape(batch);
    lt_carry_clear(&batch->stream_seed);
    const lt_carry emptied = batch->stream_seed;
    batch->stream_seed = batch->next_stream_seed;
    batch->next_stream_seed = emptied;
    batch->end_part = batch->start_part--;
    if (batch->start_part < plan->first_part && plan->has_late && !batch->second_sweep)
        go_back_again(batch);
    if (batch->start_part >= plan->first_part)
        return;
    lt_batch_drop_seeds(batch, false);
    batch->done = batch->round.end == seed_count(batch);
    if (!batch->done)
        start_round(batch);
    for (int i = 0; batch->done && i < batch->cohorts.count; i++)
        lt_cohort_check_faults(&batch->cohorts.items[i], ctx);
}

static void turn_back(lt_gradient_batch *batch, lt_context *ctx) {
    if (batch->scalar < batch->plan->scalars.count) {
        for (int i = 0; i < batch->cohorts.count; i++)
            lt_cohort_scalar(batch, &batch->cohorts.items[i], ctx, batch->scalar);
        batch->scalar++;
        batch->tape_has_scalars = true;
    }
    batch->going_back = batch->scalar < batch->plan->scalars.count || lt_batch_next_chunk(batch);
    batch->ops_gone_over = 0;
    if (batch->going_back)
        lt_batch_seed(batch, ctx);
    else
        finish_tape(batch, ctx);
}

static void finish_going_back(lt_gradient_batch *batch, lt_context *ctx) {
    batch->going_back = false;
    if (batch->scalar == batch->plan->scalars.count)
        ctx->tape = NULL;
    lt_batch_collect(batch, ctx);
    if (!lt_pass_is_nested(batch->plan))
        lt_batch_keep_seeds(batch, ctx);
}

void lt_gradient_batch_advance(lt_gradient_batch *batch, lt_context *ctx) {
    const lt_scope scope = lt_scope_open(ctx);
    ctx->tape = batch->tape;
    if (!batch->tape) {
        start_tape(batch, ctx);
    } else if (batch->part < batch->end_part) {
        replay_part(batch, ctx);
    } else if (lt_pass_is_nested(batch->plan) && lt_batch_makes_late(batch)) {
        replay_again(batch, ctx);
    } else if (!batch->going_back) {
        turn_back(batch, ctx);
    } else if (lt_backward_step(ctx)) {
        batch->most_ops = lt_max(batch->most_ops, ++batch->ops_gone_over);
    } else if (!lt_failed(ctx)) {
        finish_going_back(batch, ctx);
    }
    batch->done |= batch->count == 1 && batch->passes[0]->failure;
    ctx->tape = NULL;
    lt_scope_close(ctx, scope);
}
