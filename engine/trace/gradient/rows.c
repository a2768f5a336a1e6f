#include "trace/gradient/rows.h"

#include "base/util.h"

#include <stdlib.h>

int64_t lt_pass_rows(const lt_gradient_pass *pass, lt_zone zone) {
    return pass->end_row - pass->plan->first_rows[zone];
}

int64_t lt_flat_row(const lt_gradient_pass *pass, lt_zone zone, int64_t position) {
    return pass->starts[zone] + position - pass->plan->first_rows[zone];
}

lt_tensor lt_batch_positions(const lt_gradient_batch *batch, lt_context *ctx, lt_zone zone) {
    int32_t *positions = malloc((size_t)batch->rows[zone] * sizeof *positions), *next = positions;
    if (!positions)
        return lt_context_fail_memory(ctx);
    for (int i = 0; i < batch->count; i++)
        for (int32_t p = batch->passes[i]->plan->first_rows[zone]; p < batch->passes[i]->end_row;
             p++)
            *next++ = p;
    const lt_tensor uploaded = lt_upload(ctx, positions, LT_I32, LT_SHAPE(batch->rows[zone]));
    free(positions);
    return uploaded;
}

lt_tensor lt_batch_tokens(const lt_gradient_batch *batch, lt_context *ctx, lt_zone zone) {
    const lt_tensor tokens = lt_empty(ctx, LT_I32, LT_SHAPE(batch->rows[zone]));
    for (int i = 0; i < batch->count && !lt_failed(ctx); i++) {
        const lt_gradient_pass *pass = batch->passes[i];
        const int64_t rows = lt_pass_rows(pass, zone);
        lt_copy(
            ctx, lt_slice(tokens, 0, pass->starts[zone], rows, 1),
            lt_slice(lt_select(pass->stored[0], 1, 0), 0, pass->plan->first_rows[zone], rows, 1));
    }
    return tokens;
}

// Taking and putting

// The indices into a pick of those of its positions that a pass has in a zone.
typedef struct {
    int64_t begin, end;
} stretch;

static stretch replayed_of(const lt_gradient_pass *pass, lt_zone zone, const lt_pick *rows) {
    return (stretch){lt_pick_below(rows, pass->plan->first_rows[zone]),
                     lt_pick_below(rows, pass->end_row)};
}

// Takes over the list, and frees it.
static lt_flat_rows rows_of_list(lt_context *ctx, int32_t *list, int64_t count) {
    const lt_pick pick = lt_pick_list(list, count);
    lt_flat_rows rows = {count ? list[0] : 0, count, pick.step,
                         .span = count ? list[count - 1] + 1 - list[0] : 0};
    for (int64_t i = 0; pick.list && i < count; i++)
        list[i] -= (int32_t)rows.first;
    if (pick.list)
        rows.indices = lt_upload(ctx, list, LT_I32, LT_SHAPE(count));
    free(list);
    return rows;
}

lt_flat_rows lt_find_flat_rows(lt_context *ctx, lt_gradient_pass *const *passes, int count,
                               lt_zone zone, lt_pick (*pick_of)(const lt_gradient_pass *, int),
                               int index) {
    int64_t most = 0, found = 0;
    for (int i = 0; i < count; i++)
        most += lt_min(pick_of(passes[i], index).count, lt_pass_rows(passes[i], zone));
    int32_t *list = calloc((size_t)most + 1, sizeof *list);
    if (!list) {
        lt_context_fail_memory(ctx);
        return (lt_flat_rows){0};
    }
    for (int i = 0; i < count; i++) {
        const lt_pick pick = pick_of(passes[i], index);
        for (stretch it = replayed_of(passes[i], zone, &pick); it.begin < it.end; it.begin++)
            list[found++] = (int32_t)lt_flat_row(passes[i], zone, lt_pick_at(&pick, it.begin));
    }
    return rows_of_list(ctx, list, found);
}

static lt_tensor view_of(lt_tensor flat, const lt_flat_rows *rows) {
    return lt_present(&rows->indices) ? lt_slice(flat, 0, rows->first, rows->span, 1)
                                      : lt_slice(flat, 0, rows->first, rows->count, rows->step);
}

lt_tensor lt_take_flat_rows(lt_context *ctx, lt_tensor flat, const lt_flat_rows *rows) {
    return lt_present(&rows->indices)
               ? lt_index_select_distinct(ctx, view_of(flat, rows), 0, rows->indices)
               : lt_clone(ctx, view_of(flat, rows), LT_F32);
}

void lt_put_flat_rows(lt_context *ctx, lt_tensor flat, const lt_flat_rows *rows, lt_tensor values) {
    if (lt_present(&rows->indices))
        lt_index_put(ctx, view_of(flat, rows), 0, rows->indices, values);
    else
        lt_copy(ctx, view_of(flat, rows), values);
}

// What the steps stored

// The input that the replay itself has at a site, or -1.
static int own_input_at(const lt_gradient_plan *plan, int site) {
    for (int i = 0; i < plan->inputs.count; i++)
        if (!plan->inputs.items[i].asked && lt_site_of(&plan->inputs.items[i].read) == site)
            return i;
    return -1;
}

static void load_rows(lt_context *ctx, lt_tensor flat, int64_t start, lt_tensor rows,
                      int64_t count) {
    if (count > 0)
        lt_copy(ctx, lt_slice(flat, 0, start, count, 1), lt_slice(rows, 0, 0, count, 1));
}

void lt_batch_load(const lt_gradient_batch *batch, lt_context *ctx, int site, lt_tensor flat) {
    for (int i = 0; i < batch->cohorts.count && !lt_failed(ctx); i++) {
        const lt_cohort *cohort = &batch->cohorts.items[i];
        const int input = own_input_at(cohort->plan, site);
        const lt_zone zone =
            lt_zone_at(cohort->plan, lt_stage_of(&cohort->plan->inputs.items[input].read));
        for (int j = 0; j < cohort->count; j++) {
            const lt_gradient_pass *pass = cohort->passes[j];
            const int64_t rows = lt_pass_rows(pass, zone), start = pass->starts[zone];
            const int64_t shared = lt_min(rows, pass->shared_rows[input].shape[0]);
            load_rows(ctx, flat, start, pass->shared_rows[input], shared);
            load_rows(ctx, flat, start + shared, pass->stored[input], rows - shared);
        }
    }
}

static lt_tensor recall(lt_recaller *self, lt_context *ctx, lt_tensor out) {
    const lt_stored_site *stored = (const lt_stored_site *)self;
    const lt_gradient_plan *plan = stored->batch->plan;
    const lt_read *read = &plan->inputs.items[own_input_at(plan, stored->site)].read;
    const int64_t rows = stored->batch->rows[lt_zone_at(plan, lt_stage_of(read))];
    if (!lt_present(&out))
        out = lt_empty(ctx, LT_F32, LT_SHAPE(rows, read->width));
    lt_batch_load(stored->batch, ctx, stored->site, out);
    return out;
}

lt_recaller *lt_batch_stored(const lt_gradient_batch *batch, int site, lt_stored_site *room) {
    *room = (lt_stored_site){{recall}, batch, site};
    return own_input_at(batch->plan, site) < 0 ? NULL : &room->recaller;
}

// Gradients

static const lt_read *read_at(const lt_gradient_pass *pass, int gradient) {
    const lt_term *target = &pass->plan->gradients.items[gradient]->target;
    return target->kind == LT_TERM_READ ? &target->read : NULL;
}

void lt_batch_watch(lt_gradient_batch *batch, lt_context *ctx, int site, lt_tensor value) {
    stretch rows = {INT64_MAX, 0}, columns = rows;
    for (int i = 0; i < batch->count; i++) {
        const lt_gradient_pass *pass = batch->passes[i];
        for (int j = 0; j < pass->plan->gradients.count; j++) {
            const lt_read *read = read_at(pass, j);
            if (!read || lt_site_of(read) != site)
                continue;
            const lt_zone zone = lt_zone_at(pass->plan, lt_stage_of(read));
            const stretch it = replayed_of(pass, zone, &read->rows);
            if (it.begin == it.end)
                continue;
            rows.begin =
                lt_min(rows.begin, lt_flat_row(pass, zone, lt_pick_at(&read->rows, it.begin)));
            rows.end =
                lt_max(rows.end, lt_flat_row(pass, zone, lt_pick_at(&read->rows, it.end - 1)) + 1);
            columns = (stretch){lt_min(columns.begin, read->first),
                                lt_max(columns.end, read->first + read->width)};
        }
    }
    if (rows.begin >= rows.end)
        return;
    lt_site_state *state = &batch->sites[site];
    state->first_row = rows.begin;
    state->first_column = columns.begin;
    value = lt_slice(value, 0, rows.begin, rows.end - rows.begin, 1);
    state->mark =
        lt_tape_watch(ctx, lt_slice(value, 1, columns.begin, columns.end - columns.begin, 1));
}

// Whether a zero has a sign depends on whether the tape copied or added it, and so on the batch.
// Adding 0 drops the sign. One pass's Jacobian gets that as it is added to its totals.
static lt_tensor found_by(const lt_gradient_batch *batch, lt_context *ctx, const lt_mark *mark) {
    const lt_tensor found = lt_mark_gradient(mark);
    const bool has_seeds = lt_pass_scalar(batch->plan)->seeds > 0;
    if (!lt_present(&found) || !batch->plan->batch_key || (has_seeds && batch->count == 1))
        return found;
    return lt_with_number(ctx, LT_FN_ADD, found, 0, has_seeds ? LT_NO_TENSOR : found);
}

static lt_pick rows_of_target(const lt_gradient_pass *pass, int gradient) {
    return read_at(pass, gradient)->rows;
}

// The rows that are not replayed get zeros. `zero` is made when it is first needed.
static lt_tensor found_at_rows(const lt_gradient_batch *batch, lt_context *ctx,
                               lt_gradient_pass *pass, int gradient, lt_tensor *zero) {
    const lt_read *read = read_at(pass, gradient);
    const lt_site_state *site = &batch->sites[lt_site_of(read)];
    const lt_zone zone = lt_zone_at(pass->plan, lt_stage_of(read));
    const stretch it = replayed_of(pass, zone, &read->rows);
    if (!lt_present(&site->found) || it.begin == it.end)
        return LT_NO_TENSOR;
    const int64_t count = lt_pick_below(&read->rows, pass->rows);
    lt_flat_rows rows = lt_find_flat_rows(ctx, &pass, 1, zone, rows_of_target, gradient);
    rows.first -= site->first_row;
    if (rows.count == count && count * read->width == lt_elements(&site->found))
        return site->found;
    const lt_tensor columns =
        lt_slice(site->found, 1, read->first - site->first_column, read->width, 1);
    if (rows.count == count)
        return lt_take_flat_rows(ctx, columns, &rows);
    if (!lt_present(zero))
        *zero = lt_full(ctx, 0, LT_SHAPE(1));
    const lt_tensor padded = lt_empty(ctx, LT_F32, LT_SHAPE(count, read->width));
    lt_copy(ctx, lt_slice(padded, 0, 0, it.begin, 1), *zero);
    lt_copy(ctx, lt_slice(padded, 0, it.end, count - it.end, 1), *zero);
    lt_copy(ctx, lt_slice(padded, 0, it.begin, rows.count, 1),
            lt_take_flat_rows(ctx, columns, &rows));
    return padded;
}

// Where the chunk's part of a pass's Jacobian goes, in totals that start as zeros.
static lt_tensor chunk_of_totals(const lt_gradient_batch *batch, lt_context *ctx,
                                 lt_gradient_pass *pass, int gradient, lt_tensor *zero) {
    const lt_gradient *asked = pass->plan->gradients.items[gradient];
    const lt_read *read = read_at(pass, gradient);
    lt_tensor *totals = &pass->totals[gradient];
    if (!lt_present(zero))
        *zero = lt_full(ctx, 0, LT_SHAPE(1));
    if (!lt_present(totals)) {
        const int64_t rows = read ? lt_pick_below(&read->rows, pass->rows) : 1;
        const int64_t width = lt_gradient_width(asked);
        *totals = lt_retain(lt_empty(ctx, LT_F32, LT_SHAPE(asked->scalar->seeds, rows, width)));
        lt_copy(ctx, *totals, *zero);
    }
    return lt_slice(*totals, 0, batch->chunk.first, batch->chunk.end - batch->chunk.first, 1);
}

// What the chunk has found for a pass at a site, [seeds, rows, width], from its row `*first` on.
static lt_tensor chunk_at_rows(const lt_gradient_batch *batch, lt_context *ctx,
                               lt_gradient_pass *pass, int gradient, int64_t *first) {
    const lt_read *read = read_at(pass, gradient);
    const lt_site_state *site = &batch->sites[lt_site_of(read)];
    const lt_zone zone = lt_zone_at(pass->plan, lt_stage_of(read));
    const stretch it = replayed_of(pass, zone, &read->rows);
    if (!lt_present(&site->found) || it.begin == it.end)
        return LT_NO_TENSOR;
    const lt_flat_rows rows = lt_find_flat_rows(ctx, &pass, 1, zone, rows_of_target, gradient);
    const lt_tensor columns =
        lt_slice(site->found, 2, read->first - site->first_column, read->width, 1);
    const int64_t start = rows.first - site->first_row;
    *first = it.begin;
    return lt_present(&rows.indices)
               ? lt_index_select(ctx, lt_slice(columns, 1, start, rows.span, 1), 1, rows.indices)
               : lt_slice(columns, 1, start, rows.count, rows.step);
}

// A back end can run many passes' copies as one, so sums are kept for where they are needed.
static void collect_jacobian(const lt_gradient_batch *batch, lt_context *ctx,
                             const lt_cohort *cohort, int gradient, lt_tensor *zero) {
    const lt_term *target = &cohort->plan->gradients.items[gradient]->target;
    lt_leaf_state *state = &cohort->leaves[gradient];
    const bool adds = batch->count == 1 || batch->chunk.first < state->end_seed;
    lt_tensor at_leaf = found_by(batch, ctx, state->mark);
    if (lt_present(&at_leaf))
        at_leaf = lt_reshape(
            ctx, at_leaf, LT_SHAPE(at_leaf.shape[0], cohort->count, lt_elements(&target->shape)));
    for (int i = 0; i < cohort->count && !lt_failed(ctx); i++) {
        int64_t first_row = 0;
        const lt_tensor found =
            target->kind == LT_TERM_READ
                ? chunk_at_rows(batch, ctx, cohort->passes[i], gradient, &first_row)
                : lt_slice(at_leaf, 1, i, 1, 1);
        if (!lt_present(&found))
            continue;
        const lt_tensor total =
            lt_slice(chunk_of_totals(batch, ctx, cohort->passes[i], gradient, zero), 1, first_row,
                     found.shape[1], 1);
        if (adds)
            lt_apply(ctx, LT_FN_ADD, (lt_tensor[3]){total, found}, total);
        else
            lt_copy(ctx, total, found);
        state->end_seed = lt_max(state->end_seed, batch->chunk.end);
    }
}

static void collect_cohort(const lt_gradient_batch *batch, lt_context *ctx, const lt_cohort *cohort,
                           lt_tensor *zero) {
    const lt_gradient_plan *plan = cohort->plan;
    for (int i = 0; i < plan->gradients.count; i++) {
        const lt_term *target = &plan->gradients.items[i]->target;
        if (plan->gradients.items[i]->scalar != plan->scalars.items[batch->scalar - 1])
            continue;
        if (plan->gradients.items[i]->scalar->seeds > 0) {
            collect_jacobian(batch, ctx, cohort, i, zero);
            continue;
        }
        const lt_tensor at_leaf = found_by(batch, ctx, cohort->leaves[i].mark);
        for (int j = 0; j < cohort->count && !lt_failed(ctx); j++) {
            lt_gradient_pass *pass = cohort->passes[j];
            lt_tensor found = at_leaf;
            if (target->kind == LT_TERM_READ)
                found = found_at_rows(batch, ctx, pass, i, zero);
            else if (target->kind == LT_TERM_OPERAND && lt_present(&found))
                found = lt_reshape(ctx, lt_select(found, 0, j), target->shape.rank,
                                   target->shape.shape);
            lt_keep(&pass->totals[i], lt_add_gradients(ctx, pass->totals[i], found));
        }
    }
}

void lt_batch_collect(lt_gradient_batch *batch, lt_context *ctx) {
    lt_tensor zero = LT_NO_TENSOR;
    for (lt_site_state *site = batch->sites; site < batch->sites + batch->site_count; site++)
        if (site->mark || site->first_mark || lt_present(&site->found))
            site->found = lt_add_gradients(ctx, found_by(batch, ctx, site->mark),
                                           lt_mark_gradient(site->first_mark));
    for (int i = 0; i < batch->cohorts.count; i++)
        collect_cohort(batch, ctx, &batch->cohorts.items[i], &zero);
}
