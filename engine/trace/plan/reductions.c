#include "trace/plan/reductions.h"

#include "base/map.h"
#include "base/util.h"
#include "trace/plan/gradient.h"

#include <inttypes.h>
#include <math.h>

// The positions of a term's rows.
typedef struct {
    const lt_pick *positions; // NULL if it has none
    int run;                  // the run that has those positions, or LT_OWN_RUN
} row_origin;

typedef struct {
    lt_plan *plan;
    lt_arena *scratch;
    lt_map reductions;   // by name and path
    lt_map sent_names;   // likewise
    row_origin *origins; // by term
    int origin_capacity;
    lt_error *err;
} reduction_planner;

lt_tensor lt_row_shape(const lt_tensor *result, int token_axis) {
    lt_tensor row = token_axis == LT_ABSENT_AXIS ? *result : lt_select(*result, token_axis, 0);
    return lt_view(NULL, LT_F32, row.rank, row.shape);
}

static lt_code check_spec(const lt_reduction_spec *how, lt_error *err) {
    if (how->kind < LT_REDUCTION_SUM || how->kind > LT_REDUCTION_TOP_K)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "its reduction has no kind: choose a sum, a mean or top-k");
    if (how->kind == LT_REDUCTION_TOP_K && how->k == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "its top-k reduction needs a k of 1 or more");
    if (how->kind != LT_REDUCTION_TOP_K && how->k != 0)
        return lt_fail(err, LT_INVALID_ARGUMENT, "its reduction has a k, which is for top-k alone");
    return LT_OK;
}

// Where a term's inputs have rows of several runs, its own run's positions label them.
static row_origin origin_of(const reduction_planner *p, const lt_term *term) {
    row_origin found = {0};
    if (term->token_axis == LT_ABSENT_AXIS)
        return found;
    if (term->kind == LT_TERM_READ)
        return (row_origin){&term->read.rows, term->read.run};
    if (term->reordered_rows)
        return (row_origin){term->reordered_rows, p->origins[term->inputs[0]->index].run};
    for (int i = 0; i < term->input_count; i++) {
        const lt_term *input = term->inputs[i];
        row_origin origin = p->origins[input->index];
        if (origin.positions &&
            lt_term_follow_axis(term, i, input->token_axis) == term->token_axis &&
            (!found.positions || (found.run != LT_OWN_RUN && origin.run == LT_OWN_RUN)))
            found = origin;
    }
    return found;
}

static lt_code find_origins(reduction_planner *p, const lt_formula *formula) {
    if (formula->terms.count > p->origin_capacity) {
        p->origin_capacity = 2 * formula->terms.count;
        if (!(p->origins = LT_NEW(p->scratch, row_origin, p->origin_capacity)))
            return lt_fail_memory(p->err);
    }
    for (int i = 0; i < formula->terms.count; i++)
        p->origins[i] = origin_of(p, formula->terms.items[i]);
    return LT_OK;
}

// The one position of its own run that a formula reads, or NULL.
static const lt_pick *only_position(const lt_formula *formula) {
    const lt_pick *only = NULL;
    for (int i = 0; i < formula->terms.count; i++) {
        const lt_term *term = formula->terms.items[i];
        if (term->kind != LT_TERM_READ || term->read.run != LT_OWN_RUN)
            continue;
        if (term->read.gradient && term->read.gradient->target.kind != LT_TERM_READ)
            continue; // A gradient at an operand or a weight has no position.
        const lt_pick *rows = &term->read.rows;
        if (rows->count != 1 || (only && lt_pick_at(only, 0) != lt_pick_at(rows, 0)))
            return NULL;
        only = rows;
    }
    return only;
}

static void find_positions(const reduction_planner *p, int run, const lt_formula *formula,
                           const lt_term *result, lt_contribution *contribution) {
    row_origin origin = p->origins[result->index];
    contribution->positions =
        result->token_axis == LT_ABSENT_AXIS ? only_position(formula) : origin.positions;
    if (!origin.positions || origin.positions->list || origin.positions->step > 0)
        return;
    // A run that stops early lacks the first rows of a falling slice. How many shows only in a
    // result that comes whole.
    const lt_run_plan *source = &p->plan->runs[origin.run == LT_OWN_RUN ? run : origin.run];
    if (result->group == LT_WHOLE)
        contribution->lacks_first_rows = true;
    else if (origin.positions->start >= source->prompt)
        contribution->positions = NULL;
}

// A path has no newline, so the two parts of the key cannot run together.
static void **slot_of(reduction_planner *p, lt_map *map, const char *name, const char *suffix,
                      const char *path) {
    lt_arena arena = {0};
    const char *key = lt_arena_printf(&arena, "%s\n%s%s", path, name, suffix);
    void **slot = key ? lt_map_slot(map, p->scratch, key, strlen(key)) : NULL;
    lt_arena_free(&arena);
    return slot;
}

static lt_code claim_name(reduction_planner *p, lt_reduction_plan *reduction, const char *name) {
    void **slot = name ? slot_of(p, &p->sent_names, name, "", reduction->path) : NULL;
    if (!slot)
        return lt_fail_memory(p->err);
    if (*slot)
        return lt_fail(p->err, LT_INVALID_ARGUMENT,
                       "two reduced results are named \"%.100s\": rename one", name);
    *slot = reduction;
    return LT_OK;
}

static lt_code add_reduction(reduction_planner *p, const lt_capture *capture,
                             const lt_formula_result *result, lt_reduction_plan **added) {
    static const char *const hit_suffixes[LT_HIT_PARTS] = {".values", ".runs", ".positions"};
    lt_arena *arena = &p->plan->arena;
    lt_reduction_plan *reduction = LT_NEW(arena, lt_reduction_plan, 1),
                      **listed = LT_PUSH(arena, &p->plan->reductions);
    const char *name = lt_arena_printf(arena, "%s%s", capture->name, result->suffix);
    if (!reduction || !listed || !name)
        return lt_fail_memory(p->err);
    *reduction =
        (lt_reduction_plan){p->plan->reductions.count - 1,
                            capture->path,
                            name,
                            .how = *capture->reduction,
                            .dtype = capture->dtype,
                            .row = lt_row_shape(&result->term->shape, result->term->token_axis)};
    *added = *listed = reduction;
    if (reduction->how.kind != LT_REDUCTION_TOP_K)
        return claim_name(p, reduction, name);
    for (int i = 0; i < LT_HIT_PARTS; i++) {
        reduction->hit_names[i] = lt_arena_printf(arena, "%s%s", name, hit_suffixes[i]);
        LT_TRY(claim_name(p, reduction, reduction->hit_names[i]));
    }
    return LT_OK;
}

static lt_code check_agrees(const reduction_planner *p, const lt_reduction_plan *reduction,
                            const lt_capture *capture, const lt_term *result) {
    lt_tensor row = lt_row_shape(&result->shape, result->token_axis);
    if (reduction->how.kind != capture->reduction->kind ||
        reduction->how.k != capture->reduction->k || reduction->dtype != capture->dtype)
        return lt_fail(p->err, LT_INVALID_ARGUMENT,
                       "%s has one of that name with another reduction or dtype: make them alike, "
                       "or rename one",
                       lt_label_run(p->plan, reduction->runs.items[0]).text);
    if (!lt_same_shape(&row, &reduction->row))
        return lt_fail(p->err, LT_INVALID_ARGUMENT,
                       "its rows have the shape %s, and those of %s have %s: a reduction needs one "
                       "shape in all its runs",
                       lt_shape_text(&row).text,
                       lt_label_run(p->plan, reduction->runs.items[0]).text,
                       lt_shape_text(&reduction->row).text);
    return LT_OK;
}

static lt_code add_result(reduction_planner *p, int run, const lt_capture *capture,
                          const lt_formula_result *result, lt_contribution *contribution) {
    const lt_term *term = result->term;
    void **slot = slot_of(p, &p->reductions, capture->name, result->suffix, capture->path);
    if (!slot)
        return lt_fail_memory(p->err);
    lt_reduction_plan *reduction = *slot;
    LT_TRY(reduction ? check_agrees(p, reduction, capture, term)
                     : add_reduction(p, capture, result, &reduction));
    *slot = reduction;
    *contribution = (lt_contribution){reduction, reduction->runs.count};
    find_positions(p, run, capture->formula, term, contribution);
    int *listed = LT_PUSH(&p->plan->arena, &reduction->runs);
    if (!listed)
        return lt_fail_memory(p->err);
    *listed = run;
    reduction->most_rows +=
        term->token_axis == LT_ABSENT_AXIS ? 1 : term->shape.shape[term->token_axis];
    return LT_OK;
}

static lt_code add_capture(reduction_planner *p, int run, lt_capture *capture) {
    const lt_formula *formula = capture->formula;
    LT_TRY(check_spec(capture->reduction, p->err));
    if (capture->reduction->kind == LT_REDUCTION_TOP_K && run >= LT_LARGEST_FLOAT_INDEX)
        return lt_fail(p->err, LT_RESOURCE_EXHAUSTED, "top-k tells at most %d runs apart",
                       LT_LARGEST_FLOAT_INDEX);
    LT_TRY(find_origins(p, formula));
    lt_contribution *all = LT_NEW(&p->plan->arena, lt_contribution, formula->results.count);
    if (!all)
        return lt_fail_memory(p->err);
    capture->contributions = all;
    for (int i = 0; i < formula->results.count; i++)
        LT_TRY(add_result(p, run, capture, &formula->results.items[i], &all[i]));
    return LT_OK;
}

// Runs that end in order leave at most one partial result for each bit of their number.
static lt_code check_memory(lt_plan *plan, lt_error *err) {
    const lt_limits *limits = plan->setting.limits;
    double held = 0;
    for (int i = 0; i < plan->reductions.count; i++) {
        const lt_reduction_plan *reduction = plan->reductions.items[i];
        double row = (double)lt_bytes(&reduction->row),
               partials = 1 + floor(log2(reduction->runs.count));
        bool top = reduction->how.kind == LT_REDUCTION_TOP_K;
        double one =
            top ? row * LT_HIT_PARTS * (double)lt_min(reduction->how.k, reduction->most_rows) : row;
        held += top ? fmin(one * partials, row * LT_HIT_PARTS * (double)reduction->most_rows)
                    : one * partials;
        // Two partial results, the two joined, and what they come to.
        if (5 * one > (double)limits->max_expression_memory)
            return lt_fail(err, LT_RESOURCE_EXHAUSTED,
                           "reducing \"%.100s\" would hold %.3g bytes, and max_expression_memory "
                           "is %" PRId64,
                           reduction->name, 5 * one, limits->max_expression_memory);
    }
    if (held > (double)limits->max_held_memory)
        return lt_fail(err, LT_RESOURCE_EXHAUSTED,
                       "the reductions would hold %.3g bytes, and max_held_memory is %" PRId64,
                       held, limits->max_held_memory);
    plan->reduction_bytes = (int64_t)held;
    return LT_OK;
}

lt_code lt_plan_reductions(lt_plan *plan, lt_arena *scratch, lt_error *err) {
    reduction_planner p = {plan, scratch, .err = err};
    for (int run = 0; run < plan->run_count; run++)
        for (int i = 0; i < plan->runs[run].captures.count; i++) {
            LT_TRY(lt_plan_may_go_on(plan, err));
            lt_capture *capture = &plan->runs[run].captures.items[i];
            if (capture->reduction && add_capture(&p, run, capture) != LT_OK)
                return lt_error_context(err, "%s: capture \"%.100s\"", lt_label_run(plan, run).text,
                                        capture->name);
        }
    return check_memory(plan, err);
}
