#include "trace/gradient/replay.h"

#include "base/util.h"
#include "model/values.h"
#include "ops/patterns.h"
#include "trace/gradient/adapters.h"
#include "trace/gradient/cohorts.h"
#include "trace/gradient/rows.h"
#include "trace/gradient/shared_keys.h"
#include "trace/plan/adapters.h"

#include <stdlib.h>

typedef struct {
    lt_forward_hooks forward;
    lt_gradient_batch *batch;
    int block;
    lt_zone zone; // whose rows the stream has
    lt_keys_and_values attended;
    int frozen_site; // whose value a rule makes a constant, before any edit of it; or -1
    lt_tensor nudge; // zeros that stand for a change in each head's contribution
    lt_stored_site foreseen;
} replay;

// Taps

// Whether the replay is to keep an input: for a formula on this tape, or to seed it.
static bool is_kept(const lt_gradient_batch *batch, const lt_cohort *cohort, int index) {
    const lt_pass_input *input = &cohort->plan->inputs.items[index];
    if (!input->varies || input->part != batch->part ||
        (input->late && !lt_batch_makes_late(batch)))
        return false;
    return !input->stored || lt_pass_is_nested(cohort->plan) ||
           cohort->inputs[index].seed.spans.count > 0;
}

static lt_pick rows_of_input(const lt_gradient_pass *pass, int index) {
    return pass->plan->inputs.items[index].read.rows;
}

// `before_edit` is as in lt_read.
static void keep_for_cohort(const replay *r, lt_cohort *cohort, int site, int before_edit,
                            lt_tensor value) {
    lt_context *ctx = r->forward.ctx;
    for (int i = 0; i < cohort->plan->inputs.count; i++) {
        const lt_read *read = &cohort->plan->inputs.items[i].read;
        if (!is_kept(r->batch, cohort, i) || lt_site_of(read) != site ||
            read->before_edit != before_edit)
            continue;
        const lt_flat_rows rows =
            lt_find_flat_rows(ctx, cohort->passes, cohort->count, r->zone, rows_of_input, i);
        lt_keep(&cohort->inputs[i].taped,
                lt_take_flat_rows(ctx, lt_slice(value, 1, read->first, read->width, 1), &rows));
    }
}

static void keep_inputs(const replay *r, int site, lt_tensor value) {
    for (int i = 0; i < r->batch->cohorts.count; i++)
        keep_for_cohort(r, &r->batch->cohorts.items[i], site, 0, value);
}

static void apply_edits(const replay *r, int site, lt_tensor value, const lt_pattern *pattern) {
    for (int i = 0; i < r->batch->cohorts.count; i++) {
        lt_cohort *cohort = &r->batch->cohorts.items[i];
        const lt_gradient_plan *plan = cohort->plan;
        for (int j = plan->first_edit; j < plan->end_edit; j++) {
            if (plan->replayed->edits.items[j].site != site)
                continue;
            keep_for_cohort(r, cohort, site, plan->replayed->edits.items[j].number, value);
            lt_cohort_edit(r->batch, cohort, r->forward.ctx, j - plan->first_edit, value);
            if (pattern)
                lt_pattern_mask(r->forward.ctx, pattern);
        }
    }
}

// The block does not go on from the heads' contributions, so their gradient is that of a nudge
// which is added both to them and to the projection's output.
static void tap_contributions(replay *r, int site, lt_tensor value) {
    lt_context *ctx = r->forward.ctx;
    lt_batch_watch(r->batch, ctx, site, r->nudge);
    lt_apply(ctx, LT_FN_ADD, (lt_tensor[3]){value, r->nudge}, value);
    keep_inputs(r, site, value);
}

static void tap(lt_forward_hooks *forward, int site, lt_tensor value) {
    replay *r = (replay *)forward;
    lt_context *ctx = forward->ctx;
    if (site == lt_site(r->block, LT_AT_HEAD_CONTRIBUTIONS)) {
        tap_contributions(r, site, value);
        return;
    }
    if (site == lt_site(r->block, LT_AT_O_OUTPUT) && lt_present(&r->nudge)) {
        lt_tensor sum = lt_reduce(ctx, LT_SUM, lt_split_axis(r->nudge, 1, value.shape[1]), 1U << 1);
        lt_apply(ctx, LT_FN_ADD, (lt_tensor[3]){value, lt_select(sum, 1, 0)}, value);
    }
    if (site == r->frozen_site)
        lt_copy(ctx, value, lt_detach(ctx, value));
    if (site == lt_site(r->block, LT_AT_EXPERT_INDICES)) // As the steps had them, edits included.
        lt_batch_load(r->batch, ctx, site, value);
    else
        apply_edits(r, site, value, NULL);
    if (site != lt_site(r->block, LT_AT_LAYER_OUTPUT)) { // That is the next part's.
        lt_batch_watch(r->batch, ctx, site, value);
        keep_inputs(r, site, value);
    }
}

static void foresee(lt_forward_hooks *forward, int site) {
    replay *r = (replay *)forward;
    lt_tape_foretell(r->batch->tape, lt_batch_stored(r->batch, site, &r->foreseen));
}

static void adapt(lt_forward_hooks *forward, const lt_adapting *what) {
    const replay *r = (const replay *)forward;
    lt_batch_adapt(r->batch, forward->ctx, r->zone, what);
}

// Attention

static void store(lt_forward_hooks *forward, const lt_attention_layer *layer, lt_tensor queries,
                  lt_tensor keys, lt_tensor values) {
    replay *r = (replay *)forward;
    const int maker = lt_model_block(r->batch->model, layer->block)->keys_from;
    const bool rotates = lt_present(&layer->frequencies);
    if (rotates)
        lt_rotary(forward->ctx, queries, forward->positions, layer->frequencies, layer->rotary,
                  queries);
    if (maker != layer->block)
        return;
    if (rotates)
        keys = lt_rotary(forward->ctx, keys, forward->positions, layer->frequencies, layer->rotary,
                         LT_NO_TENSOR);
    r->attended = (lt_keys_and_values){keys, values};
    lt_offer_keys(r->batch, layer->block, r->attended);
}

static void tap_pattern(const replay *r, lt_point point, const lt_pattern *pattern) {
    const int site = lt_site(r->block, point);
    const int64_t *shape = pattern->values.shape;
    if (!r->forward.tapped[site] || lt_failed(r->forward.ctx))
        return;
    lt_tensor flat =
        lt_reshape(r->forward.ctx, pattern->values, LT_SHAPE(shape[0], shape[1] * shape[2]));
    apply_edits(r, site, flat, pattern);
    lt_batch_watch(r->batch, r->forward.ctx, site, flat);
    lt_pattern_mask(r->forward.ctx, pattern);
    keep_inputs(r, site, flat);
}

static void attend_part(const replay *r, lt_sequence_attributes how, const lt_head_terms *terms,
                        lt_sequence part, lt_tensor queries, lt_tensor out) {
    lt_sequence_attention(r->forward.ctx, how, terms,
                          lt_slice(queries, 0, part.first_row, part.rows, 1),
                          lt_slice(r->attended.keys, 0, part.first_key, part.keys, 1),
                          lt_slice(r->attended.values, 0, part.first_key, part.keys, 1),
                          lt_slice(out, 0, part.first_row, part.rows, 1));
}

static lt_sequence sequence_of(const replay *r, int index) {
    const lt_gradient_pass *pass = r->batch->passes[index];
    return (lt_sequence){pass->starts[r->zone], lt_pass_rows(pass, r->zone),
                         pass->starts[LT_ZONE_BODY], pass->end_row};
}

// No op is to take much longer than a step's does. So a long sequence goes a band of queries at a
// time, and adjacent short ones all at once.
static lt_tensor attend_in_bands(const replay *r, const lt_attention_layer *layer,
                                 lt_tensor queries) {
    enum { HOST_BAND = 192, DEVICE_BAND = 2048 };
    lt_context *ctx = r->forward.ctx;
    const int count = r->batch->count, band = ctx->backend->host_memory ? HOST_BAND : DEVICE_BAND;
    const lt_tensor out = lt_empty(
        ctx, LT_F32, LT_SHAPE(queries.shape[0], queries.shape[1], r->attended.values.shape[2]));
    lt_sequence_end *ends = LT_NEW(&r->batch->arena, lt_sequence_end, count);
    if (!ends)
        return lt_context_fail_memory(ctx);
    for (int first = 0, end = 0; first < count && !lt_failed(ctx); first = end) {
        const lt_sequence its = sequence_of(r, first);
        lt_sequence all = {its.first_row, 0, its.first_key, 0};
        for (; end < count && sequence_of(r, end).rows <= band; end++) {
            all.rows += sequence_of(r, end).rows;
            all.keys += sequence_of(r, end).keys;
            ends[end] = (lt_sequence_end){(int32_t)all.rows, (int32_t)all.keys};
        }
        if (end > first) {
            attend_part(r,
                        (lt_sequence_attributes){
                            .form = layer->form, .sequences = end - first, .ends = ends + first},
                        &layer->terms, all, queries, out);
            continue;
        }
        for (int64_t done = 0; done < its.rows; done += band) {
            const int64_t rows = lt_min(band, its.rows - done);
            attend_part(r, (lt_sequence_attributes){.form = layer->form}, &layer->terms,
                        (lt_sequence){its.first_row + done, rows, its.first_key,
                                      its.keys - its.rows + done + rows},
                        queries, out);
        }
        end++;
    }
    return out;
}

static lt_tensor attend(lt_forward_hooks *forward, const lt_attention_layer *layer,
                        lt_tensor queries) {
    replay *r = (replay *)forward;
    lt_context *ctx = forward->ctx;
    const int maker = lt_model_block(r->batch->model, layer->block)->keys_from;
    if (maker != layer->block)
        r->attended = lt_borrow_keys(r->batch, ctx, maker);
    if (lt_failed(ctx))
        return LT_NO_TENSOR;
    if (!forward->tapped[lt_site(r->block, LT_AT_SCORES)] &&
        !forward->tapped[lt_site(r->block, LT_AT_PROBABILITIES)])
        return attend_in_bands(r, layer, queries);
    // A pass that taps a pattern is alone.
    lt_pattern pattern = lt_pattern_scores(ctx, layer->form, layer->terms.slopes, queries,
                                           r->attended.keys, r->batch->plan->replayed->rows);
    tap_pattern(r, LT_AT_SCORES, &pattern);
    lt_pattern_normalise(ctx, &pattern, layer->terms.sinks);
    tap_pattern(r, LT_AT_PROBABILITIES, &pattern);
    return lt_pattern_mix(ctx, &pattern, r->attended.values);
}

// Recurrent mixers. They come before any row leaves, so each pass's rows are a whole sequence.

static lt_recurring whole_sequences(const lt_forward_hooks *forward,
                                    const lt_recurrent_layer *layer) {
    return (lt_recurring){.rows = forward->positions, .form = layer->form};
}

static lt_tensor convolve(lt_forward_hooks *forward, const lt_recurrent_layer *layer, lt_tensor x,
                          lt_tensor weight, lt_tensor bias) {
    const lt_recurring at = whole_sequences(forward, layer);
    return lt_convolve(forward->ctx, &at, x, weight, bias);
}

// A site of the state, whose rows exist only one after another. The gradient there is that of a
// nudge, which is added to each row as it passes.
typedef struct {
    int site;
    lt_tensor nudge, seen; // [rows, floats of the matrices]; absent if the site is not tapped
} state_tap;

static state_tap open_state_tap(const replay *r, lt_point point, const lt_recurrent_form *form) {
    lt_context *ctx = r->forward.ctx;
    state_tap at = {.site = lt_site(r->block, point)};
    if (!r->forward.tapped[at.site])
        return at;
    at.nudge = lt_full(ctx, 0, LT_SHAPE(r->batch->rows[r->zone], lt_matrix_floats(form)));
    at.seen = lt_empty(ctx, LT_F32, 2, at.nudge.shape);
    lt_batch_watch(r->batch, ctx, at.site, at.nudge);
    return at;
}

// Gives the matrices that the scan goes on with.
static lt_tensor tap_state(const replay *r, const state_tap *at, int position, lt_tensor matrices) {
    lt_context *ctx = r->forward.ctx;
    const lt_gradient_plan *plan = r->batch->plan;
    if (!lt_present(&at->nudge) || lt_failed(ctx))
        return matrices;
    lt_tensor row =
        lt_reshape(ctx, lt_clone(ctx, matrices, LT_F32), LT_SHAPE(1, at->nudge.shape[1]));
    for (int i = plan->first_edit; i < plan->end_edit; i++)
        if (plan->replayed->edits.items[i].site == at->site)
            lt_cohort_edit_row(r->batch, r->batch->cohorts.items, ctx, i - plan->first_edit,
                               position, row);
    row = lt_binary(ctx, LT_FN_ADD, row, lt_slice(at->nudge, 0, position, 1, 1));
    lt_copy(ctx, lt_slice(at->seen, 0, position, 1, 1), row);
    return lt_reshape(ctx, row, matrices.rank, matrices.shape);
}

// A pass that taps a state is alone, so a row's index is its position.
static void scan_row_by_row(const replay *r, const lt_recurrent_form *form,
                            const lt_scan_inputs *inputs, lt_tensor out) {
    lt_context *ctx = r->forward.ctx;
    const state_tap before = open_state_tap(r, LT_AT_STATE_INPUT, form);
    const state_tap after = open_state_tap(r, LT_AT_STATE_OUTPUT, form);
    lt_tensor matrices = lt_full(ctx, 0, LT_SHAPE(form->heads, form->key_dim, form->value_dim));
    for (int row = 0; row < out.shape[0] && !lt_failed(ctx); row++) {
        matrices = tap_state(r, &before, row, matrices);
        matrices = lt_scan_write(ctx, form, inputs, row, matrices);
        matrices = tap_state(r, &after, row, matrices);
        lt_copy(ctx, lt_select(out, 0, row), lt_scan_read(ctx, form, inputs, row, matrices));
    }
    keep_inputs(r, before.site, before.seen);
    keep_inputs(r, after.site, after.seen);
}

static void scan(lt_forward_hooks *forward, const lt_recurrent_layer *layer,
                 const lt_scan_inputs *inputs, lt_tensor out) {
    const replay *r = (replay *)forward;
    const lt_recurring at = whole_sequences(forward, layer);
    if (forward->tapped[lt_site(r->block, LT_AT_STATE_INPUT)] ||
        forward->tapped[lt_site(r->block, LT_AT_STATE_OUTPUT)])
        scan_row_by_row(r, &layer->form, inputs, out);
    else
        lt_scan(forward->ctx, &at, inputs, out);
}

// The part

static lt_pick rows_of_zone(const lt_gradient_pass *pass, int zone) {
    return (lt_pick){pass->plan->first_rows[zone], 1, lt_pass_rows(pass, (lt_zone)zone)};
}

// A model whose rows carry more than the stream looks their tokens up in every block.
static void label_rows(replay *r) {
    const lt_model_facts *facts = lt_model_facts_of(r->batch->model);
    lt_keep(&r->forward.positions, lt_batch_positions(r->batch, r->forward.ctx, r->zone));
    if (r->batch->part == 0 || facts->stream_width > facts->hidden)
        lt_keep(&r->forward.tokens, lt_batch_tokens(r->batch, r->forward.ctx, r->zone));
}

// Drops the rows that a zone does not have.
static bool enter(lt_forward_hooks *forward, int stage, lt_tensor *beside) {
    replay *r = (replay *)forward;
    lt_gradient_batch *batch = r->batch;
    const lt_zone zone = lt_zone_at(batch->plan, stage);
    if (stage > batch->plan->last_stage)
        return false;
    if (batch->rows[zone] < batch->rows[r->zone]) {
        const lt_flat_rows kept = lt_find_flat_rows(forward->ctx, batch->passes, batch->count,
                                                    r->zone, rows_of_zone, (int)zone);
        lt_keep(&batch->stream, lt_take_flat_rows(forward->ctx, batch->stream, &kept));
        forward->stream = batch->stream;
        if (beside)
            *beside = lt_take_flat_rows(forward->ctx, *beside, &kept);
        r->zone = zone;
        label_rows(r);
    }
    r->zone = zone;
    return true;
}

// A target counts as edited, so that one branch's input is a tensor of its own.
static void flag_sites(const lt_gradient_batch *batch, const lt_cohort *cohort, uint8_t *tapped) {
    const lt_gradient_plan *plan = cohort->plan;
    for (int i = plan->first_edit; i < plan->end_edit; i++)
        tapped[plan->replayed->edits.items[i].site] |= LT_TAP_EDITS;
    for (int i = 0; i < plan->inputs.count; i++)
        if (is_kept(batch, cohort, i) || plan->inputs.items[i].recalled)
            tapped[lt_site_of(&plan->inputs.items[i].read)] |= LT_TAP_READS;
    for (int i = 0; i < cohort->count; i++) {
        for (int j = 0; j < plan->gradients.count; j++) {
            const lt_term *target = &cohort->passes[i]->plan->gradients.items[j]->target;
            if (target->kind == LT_TERM_READ)
                tapped[lt_site_of(&target->read)] |= LT_TAP_EDITS;
        }
    }
}

// Under a frozen pattern only the values have a gradient. As a product of their own they cannot be
// recalled, but a few seeds gain more from leaving out the queries' and the keys' weights.
static void follow_rules(replay *r, uint8_t *tapped) {
    enum { FEW_SEEDS = 2 };
    const lt_scalar *scalar = lt_pass_scalar(r->batch->plan);
    if (scalar->rules & LT_RULE_PATTERN && scalar->seeds >= FEW_SEEDS)
        tapped[lt_site(r->block, LT_AT_V_INPUT)] |= LT_TAP_EDITS;
    r->frozen_site = -1;
    if (scalar->rules & LT_RULE_MLP) {
        r->frozen_site =
            lt_site(r->block, lt_mlp_output_point(lt_model_block(r->batch->model, r->block)));
        tapped[r->frozen_site] |= LT_TAP_EDITS;
    }
}

void lt_replay_part(lt_gradient_batch *batch, lt_context *ctx) {
    const lt_model_facts *facts = lt_model_facts_of(batch->model);
    const int part = batch->part, before = lt_site(part - 1, LT_AT_LAYER_OUTPUT);
    uint8_t *tapped = calloc((size_t)batch->site_count, 1);
    if (!tapped) {
        lt_context_fail_memory(ctx);
        return;
    }
    for (int i = 0; i < batch->cohorts.count; i++)
        flag_sites(batch, &batch->cohorts.items[i], tapped);
    replay r = {
        {ctx, tapped, .stream = batch->stream, .enter = enter, .tap = tap, .store = store,
         .attend = attend, .convolve = convolve, .scan = scan, .foresee = foresee, .adapt = adapt},
        batch,
        (int)lt_min(part, facts->blocks - 1),
        part == 0 ? LT_ZONE_BODY : lt_zone_at(batch->plan, lt_stage(part - 1, LT_STAGE_EXIT))};
    label_rows(&r);
    if (batch->plan->replayed->adapters)
        r.forward.adapted = batch->plan->replayed->adapters->changes;
    if (part == r.block && tapped[lt_site(r.block, LT_AT_HEAD_CONTRIBUTIONS)]) {
        const int64_t rows =
            batch->rows[lt_zone_at(batch->plan, lt_stage(r.block, LT_STAGE_ATTEND))];
        r.nudge = lt_full(
            ctx, 0,
            LT_SHAPE(rows, (int64_t)lt_model_block(batch->model, part)->heads * facts->hidden));
        tapped[lt_site(r.block, LT_AT_O_OUTPUT)] |= LT_TAP_READS;
    }
    tapped[lt_site(r.block, LT_AT_EXPERT_INDICES)] |= LT_TAP_EDITS;
    follow_rules(&r, tapped);
    if (part > 0) {
        lt_batch_watch(batch, ctx, before, batch->stream);
        keep_inputs(&r, before, batch->stream);
    }
    lt_forward_part(batch->model, &r.forward, part);
    lt_release(&r.forward.positions);
    lt_release(&r.forward.tokens);
    free(tapped);
}
