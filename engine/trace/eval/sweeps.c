#include "trace/eval/sweeps.h"

#include "base/util.h"

bool lt_whole_is_ready(lt_evaluation *ev, lt_context *ctx, const lt_term *term) {
    if (term->group != LT_WHOLE || ev->terms[term->index].done)
        return false;
    if (lt_is_folded_by_sweeps(term))
        return ev->groups[term->inputs[0]->group].done;
    for (int i = 0; i < term->input_count; i++)
        if (!ev->terms[term->inputs[i]->index].done)
            return false;
    if (term->kind != LT_TERM_READ)
        return true;
    lt_rows_ready row = ev->host->ready(ev, ctx, &term->read, 0, 1);
    if (row.end == 0 && row.never)
        lt_fail_short(ctx);
    return row.end == 1;
}

static void finish_group(lt_evaluation *ev, lt_context *ctx, int group) {
    int64_t rows = ev->groups[group].next;
    ev->groups[group].done = true;
    for (int i = 0; i < ev->formula->terms.count && !lt_failed(ctx); i++) {
        const lt_term *term = ev->formula->terms.items[i];
        lt_tensor so_far = ev->terms[i].whole;
        if (term->group == group && term->gathered)
            lt_evaluation_set_whole(ev, ctx, term, lt_slice(so_far, term->token_axis, 0, rows, 1));
    }
}

typedef struct {
    int64_t end;
    bool waits;            // for a whole term
    bool own, own_stopped; // the group reads its own run; that run has no further row
    bool own_has_more, any_has_more;
    bool any_stopped, all_stopped;
} survey;

static void survey_rows(survey *s, lt_rows_ready ready, bool own, int64_t next) {
    bool stopped = ready.never && ready.end == next;
    s->end = lt_min(s->end, ready.end);
    s->own |= own;
    s->own_stopped |= own && stopped;
    s->own_has_more |= own && ready.end > next;
    s->any_has_more |= ready.end > next;
    s->any_stopped |= stopped;
    s->all_stopped &= stopped;
}

// Holds a take's rows back until its source has all that they may look back at.
static void survey_look_back(survey *s, const lt_evaluation *ev, const lt_term *take) {
    const struct lt_group_state *source = &ev->groups[take->inputs[0]->group];
    const lt_look_back *how = take->look_back;
    if (source->done)
        return;
    s->waits |= source->next < how->always;
    s->end = lt_min(s->end, lt_pick_below(&how->positions, source->next + how->strictly));
}

static survey survey_group(lt_evaluation *ev, lt_context *ctx, int group) {
    const lt_group *plan = &ev->formula->groups.items[group];
    int64_t next = ev->groups[group].next;
    int64_t most = lt_min(plan->rows, next + (ctx->tape ? plan->taped_rows : plan->sweep_rows));
    // An edit's lane may have no further rows, so nothing is asked about those.
    if (lt_present(&ev->selected) && group == ev->formula->results.items[0].term->group)
        most = lt_min(most, ev->selected_begin + ev->selected.shape[0]);
    survey s = {.end = most, .all_stopped = true};
    for (int i = 0; i < ev->formula->terms.count && !s.waits; i++) {
        const lt_term *term = ev->formula->terms.items[i];
        if (term->group != group)
            continue;
        for (int j = 0; j < term->input_count; j++) {
            const struct lt_term_state *input = &ev->terms[term->inputs[j]->index];
            int axis = term->sliced[j];
            s.waits |= term->inputs[j]->group == LT_WHOLE && !input->done;
            if (input->done && axis != LT_ABSENT_AXIS && axis == term->inputs[j]->token_axis)
                survey_rows(&s, (lt_rows_ready){input->whole.shape[axis], true}, false, next);
        }
        if (term->look_back)
            survey_look_back(&s, ev, term);
        if (term->kind == LT_TERM_SELECTED)
            survey_rows(&s, (lt_rows_ready){ev->selected_begin + ev->selected.shape[0]}, true,
                        next);
        else if (term->kind == LT_TERM_READ)
            survey_rows(&s, ev->host->ready(ev, ctx, &term->read, next, most),
                        term->read.run == LT_OWN_RUN, next);
    }
    return s;
}

// Starts a sweep of the group's next rows, or finishes it. False if it can do neither yet.
static bool move_group(lt_evaluation *ev, lt_context *ctx, int group) {
    struct lt_group_state *state = &ev->groups[group];
    if (state->done)
        return false;
    survey s = survey_group(ev, ctx, group);
    const lt_group *plan = &ev->formula->groups.items[group];
    bool own_leads = s.own && !plan->needs_others_rows;
    bool over = state->next == plan->rows || (own_leads && s.own_stopped) || s.all_stopped;
    if (s.waits || lt_failed(ctx))
        return false;
    if (over && state->begun) {
        finish_group(ev, ctx, group);
        return true;
    }
    if (!over && s.end <= state->next) {
        if (s.any_stopped && (own_leads ? s.own_has_more : s.any_has_more))
            lt_fail_short(ctx);
        return false;
    }
    ev->sweeping = group; // With no rows at all, it sweeps once for the results' shapes.
    ev->begin = state->next;
    ev->end = state->next = over ? state->next : s.end;
    state->begun = true;
    return true;
}

bool lt_start_sweep(lt_evaluation *ev, lt_context *ctx) {
    const lt_formula *formula = ev->formula;
    for (bool moved = true; moved && !lt_failed(ctx);) {
        bool done = true;
        moved = false;
        for (int i = 0; i < formula->terms.count; i++) {
            const lt_term *term = formula->terms.items[i];
            done &= term->group == LT_WHOLE ? ev->terms[i].done : ev->groups[term->group].done;
            if (lt_whole_is_ready(ev, ctx, term)) {
                ev->sweeping = LT_WHOLE;
                return true;
            }
        }
        ev->done = done;
        lt_scope scope = lt_scope_open(ctx);
        for (int group = 0; group < formula->groups.count && !moved; group++)
            moved = move_group(ev, ctx, group);
        lt_scope_close(ctx, scope);
        if (ev->sweeping != LT_NOT_SWEEPING)
            return true;
    }
    return false;
}
