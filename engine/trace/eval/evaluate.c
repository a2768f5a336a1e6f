#include "trace/eval/evaluate.h"

#include "base/util.h"
#include "trace/eval/batch.h"
#include "trace/expr/product.h"
#include "trace/expr/slicing.h"

#include <inttypes.h>
#include <stdlib.h>

enum { NOT_SWEEPING = LT_WHOLE - 1 };
#define BATCH_BYTES (64 << 20)
#define BATCH_BURSTS 0.25
// After a term of this part of max_burst_work, the host is asked whether to go on.
#define LONG_TERM 0x1p-8

struct lt_term_state {
    lt_tensor whole; // or, until `done`, what has been gathered or folded so far
    lt_tensor rows;  // of the sweep at hand
    int uses_left;
    bool done;
};

struct lt_group_state {
    int64_t next;
    bool begun, done;
};

// Each evaluation runs until it comes to a term that gains from a batch, and waits there.
typedef struct {
    lt_context *ctx;
    const lt_model *model;
    bool stacks;              // every kind of term, and not only products
    lt_pending_term *pending; // one without a term waits for another's constant
    lt_evaluation *owners[LT_BATCH_TERMS];
    int count, capacity;
    int64_t bytes; // that they need, and that their evaluations keep meanwhile
    double bursts; // their effort, as a part of max_burst_work
} driver;

static lt_error out_of_memory = {LT_RESOURCE_EXHAUSTED, "out of memory"};

// NULL for a term that is not a shared constant.
static lt_constant *constant_of(const lt_evaluation *ev, const lt_term *term) {
    return term->constant && ev->constants ? &ev->constants[term->constant_id] : NULL;
}

static bool is_known(const lt_evaluation *ev, const lt_term *term) {
    const lt_constant *constant = constant_of(ev, term);
    return constant && lt_present(&constant->value);
}

bool lt_evaluation_open(lt_evaluation *ev, const lt_formula *formula,
                        const lt_evaluation_host *host, lt_constant *constants) {
    size_t terms = (size_t)formula->terms.count;
    *ev = (lt_evaluation){formula, host, constants, .sweeping = NOT_SWEEPING};
    ev->terms = calloc(terms, sizeof *ev->terms);
    ev->groups = calloc((size_t)formula->groups.count + 1, sizeof *ev->groups);
    for (size_t i = 0; ev->terms && i < terms; i++) {
        lt_constant *constant = constant_of(ev, formula->terms.items[i]);
        ev->terms[i].uses_left = formula->terms.items[i]->uses;
        if (constant)
            constant->users++;
    }
    return ev->terms && ev->groups;
}

static void hold(lt_evaluation *ev, lt_context *ctx, const lt_term *term) {
    lt_constant *constant = constant_of(ev, term);
    if (!ev->ledger || term->kept_bytes == 0 || (constant && constant->bytes > 0))
        return;
    if (!lt_ledger_has_room(ev->ledger, term->kept_bytes)) {
        lt_context_fail(ctx, LT_RESOURCE_EXHAUSTED,
                        "the values that the request's expressions keep pass max_held_memory, "
                        "which is %" PRId64,
                        ev->ledger->limit);
        return;
    }
    lt_ledger_add(ev->ledger, term->kept_bytes);
    *(constant ? &constant->bytes : &ev->bytes) += term->kept_bytes;
}

static void release_terms(lt_evaluation *ev) {
    for (int i = 0; ev->terms && i < ev->formula->terms.count; i++) {
        lt_constant *constant = constant_of(ev, ev->formula->terms.items[i]);
        lt_release(&ev->terms[i].whole);
        lt_release(&ev->terms[i].rows);
        if (constant && --constant->users == 0) {
            lt_release(&constant->value);
            ev->bytes += constant->bytes;
            constant->bytes = 0;
        }
    }
    lt_release(&ev->partial);
    if (ev->ledger)
        lt_ledger_add(ev->ledger, -ev->bytes);
    ev->bytes = 0;
    ev->constants = NULL;
}

void lt_evaluation_close(lt_evaluation *ev) {
    release_terms(ev);
    lt_release(&ev->faults);
    if (ev->failure != &out_of_memory)
        free(ev->failure);
    free(ev->terms);
    free(ev->groups);
}

void lt_evaluation_watch_faults(lt_evaluation *ev, lt_context *ctx) {
    if (!lt_present(&ev->faults))
        ev->faults = lt_retain(lt_upload(ctx, &(int32_t){0}, LT_I32, LT_SHAPE(1)));
    ctx->faults = lt_present(&ev->faults) ? lt_data(&ev->faults) : NULL;
}

const char *lt_fault_text(int32_t faults) {
    return faults & LT_FAULT_INDEX      ? "an index is out of range"
           : faults & LT_FAULT_OVERFLOW ? "a value is too large for a 16-bit type; use float32"
           : faults & LT_FAULT_NOT_FINITE
               ? "a value is not finite, which a 4-bit type cannot hold; use float32 or a 16-bit "
                 "type"
               : "the offsets fall, or do not end at their axis's length";
}

static void fail_short(lt_context *ctx) {
    lt_context_fail(ctx, LT_OUT_OF_RANGE, "a run that it reads stopped short of the rows it needs");
}

static void give_results(lt_evaluation *ev, lt_context *ctx, const lt_term *term, lt_tensor value,
                         int64_t begin) {
    for (int i = 0; i < ev->formula->results.count && !lt_failed(ctx); i++)
        if (ev->formula->results.items[i].term == term)
            ev->host->result(ev, ctx, i, value, begin);
}

static void set_whole(lt_evaluation *ev, lt_context *ctx, const lt_term *term, lt_tensor value) {
    struct lt_term_state *state = &ev->terms[term->index];
    lt_tensor kept = lt_retain(value);
    lt_release(&state->whole);
    state->whole = kept;
    state->done = true;
    give_results(ev, ctx, term, value, 0);
}

// Whole terms

static bool is_folded_by_sweeps(const lt_term *term) {
    return term->kind == LT_TERM_FOLD && term->inputs[0]->group != LT_WHOLE;
}

static bool whole_is_ready(lt_evaluation *ev, lt_context *ctx, const lt_term *term) {
    if (term->group != LT_WHOLE || ev->terms[term->index].done)
        return false;
    if (is_folded_by_sweeps(term))
        return ev->groups[term->inputs[0]->group].done;
    for (int i = 0; i < term->input_count; i++)
        if (!ev->terms[term->inputs[i]->index].done)
            return false;
    if (term->kind != LT_TERM_READ)
        return true;
    lt_rows_ready row = ev->host->ready(ev, ctx, &term->read, 0, 1);
    if (row.end == 0 && row.never)
        fail_short(ctx);
    return row.end == 1;
}

// A run that stops early leaves fewer rows than were planned, and one row would broadcast.
static void check_rows_agree(lt_context *ctx, const lt_term *term, const lt_tensor *inputs,
                             int term_axis) {
    int64_t rows = -1;
    for (int i = 0; i < term->input_count; i++) {
        const lt_tensor *planned = &term->inputs[i]->shape;
        for (int axis = 0; axis < planned->rank; axis++) {
            if (planned->shape[axis] != term->shape.shape[term_axis] ||
                (planned->shape[axis] == 1 && !(term->inputs[i]->may_shrink >> axis & 1)) ||
                lt_term_follow_axis(term, i, axis) != term_axis)
                continue;
            if (rows >= 0 && rows != inputs[i].shape[axis])
                fail_short(ctx);
            rows = inputs[i].shape[axis];
        }
    }
}

static void finish_whole(lt_evaluation *ev, lt_context *ctx, const lt_term *term, lt_tensor value) {
    if (constant_of(ev, term) && !is_known(ev, term))
        constant_of(ev, term)->value = lt_retain(value);
    set_whole(ev, ctx, term, value);
    for (int i = 0; i < term->input_count; i++) {
        struct lt_term_state *input = &ev->terms[term->inputs[i]->index];
        if (--input->uses_left == 0)
            lt_release(&input->whole);
    }
}

// Groups

static void finish_group(lt_evaluation *ev, lt_context *ctx, int group) {
    int64_t rows = ev->groups[group].next;
    ev->groups[group].done = true;
    for (int i = 0; i < ev->formula->terms.count && !lt_failed(ctx); i++) {
        const lt_term *term = ev->formula->terms.items[i];
        lt_tensor so_far = ev->terms[i].whole;
        if (term->group == group && term->gathered)
            set_whole(ev, ctx, term, lt_slice(so_far, term->token_axis, 0, rows, 1));
    }
}

typedef struct {
    int64_t end;
    bool waits;            // for a whole term
    bool own, own_stopped; // it reads its own run; which has no further row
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
            fail_short(ctx);
        return false;
    }
    ev->sweeping = group; // With no rows at all, it sweeps once for the results' shapes.
    ev->begin = state->next;
    ev->end = state->next = over ? state->next : s.end;
    state->begun = true;
    return true;
}

static void gather_rows(lt_evaluation *ev, lt_context *ctx, const lt_term *term, lt_tensor rows) {
    lt_tensor *whole = &ev->terms[term->index].whole;
    if (!lt_present(whole))
        hold(ev, ctx, term);
    if (ev->end - ev->begin == term->shape.shape[term->token_axis]) {
        *whole = lt_retain(rows);
        return;
    }
    lt_tensor all = rows; // Its other axes may have shrunk.
    all.shape[term->token_axis] = term->shape.shape[term->token_axis];
    if (!lt_present(whole))
        *whole = lt_retain(lt_empty(ctx, rows.dtype, all.rank, all.shape));
    if (!lt_failed(ctx))
        lt_copy(ctx, lt_slice(*whole, term->token_axis, ev->begin, ev->end - ev->begin, 1), rows);
}

static void finish_rows(lt_evaluation *ev, lt_context *ctx, const lt_term *term, lt_tensor rows) {
    struct lt_term_state *state = &ev->terms[term->index];
    if (term->kind == LT_TERM_FOLD) { // `rows` is then its total so far.
        lt_tensor total = lt_retain(rows);
        lt_release(&state->whole);
        state->whole = total;
    } else {
        if (term->last_use > term->index) {
            state->rows = lt_retain(rows);
            ev->rows_bytes += lt_bytes(&rows);
        }
        if (term->gathered)
            gather_rows(ev, ctx, term, rows);
        else if (lt_present(&rows))
            give_results(ev, ctx, term, rows, ev->begin);
    }
    for (int i = 0; i < term->input_count; i++) {
        lt_tensor *used = &ev->terms[term->inputs[i]->index].rows;
        if (lt_present(used) && term->inputs[i]->last_use == term->index) {
            ev->rows_bytes -= lt_bytes(used);
            lt_release(used);
        }
    }
}

// Gives the new total. `total` is absent before the first rows.
static lt_tensor fold_rows(lt_context *ctx, const lt_term *term, lt_tensor rows, lt_tensor total) {
    const int axis = term->inputs[0]->token_axis;
    if (!lt_present(&total))
        total = lt_fold_start(ctx, &term->reducing, rows);
    if (rows.shape[axis] > 0)
        lt_reduce_onto(ctx, term->reducing.reduction, total, rows, axis);
    return total;
}

static int64_t folded_rows(const lt_evaluation *ev, const lt_term *fold) {
    return ev->groups[fold->inputs[0]->group].next;
}

// One term, of a sweep or whole

static void collect_inputs(const lt_evaluation *ev, lt_context *ctx, const lt_term *term,
                           lt_tensor *inputs) {
    if (is_folded_by_sweeps(term) && ev->sweeping == LT_WHOLE) {
        inputs[0] = ev->terms[term->index].whole;
        return;
    }
    if (is_folded_by_sweeps(term))
        inputs[1] = ev->terms[term->index].whole;
    for (int i = 0; i < term->input_count; i++) {
        const struct lt_term_state *input = &ev->terms[term->inputs[i]->index];
        bool by_rows = ev->sweeping != LT_WHOLE && term->inputs[i]->group != LT_WHOLE;
        int axis = ev->sweeping == LT_WHOLE ? LT_ABSENT_AXIS : term->sliced[i];
        inputs[i] = by_rows ? input->rows : input->whole;
        if (axis != LT_ABSENT_AXIS && inputs[i].shape[axis] < ev->end)
            fail_short(ctx);
        else if (axis != LT_ABSENT_AXIS)
            inputs[i] = lt_slice(inputs[i], axis, ev->begin, ev->end - ev->begin, 1);
    }
    for (int axis = 0; term->may_shrink >> axis; axis++)
        if (term->may_shrink >> axis & 1 && (ev->sweeping == LT_WHOLE || axis != term->token_axis))
            check_rows_agree(ctx, term, inputs, axis);
}

static lt_tensor read_rows(lt_evaluation *ev, lt_context *ctx, const lt_term *term) {
    bool one_row = term->group == LT_WHOLE;
    int64_t begin = one_row ? 0 : ev->begin, end = one_row ? 1 : ev->end;
    if (term->kind == LT_TERM_SELECTED)
        return one_row ? ev->selected
                       : lt_slice(ev->selected, 0, begin - ev->selected_begin, end - begin, 1);
    lt_tensor shape = term->shape;
    if (!one_row)
        shape.shape[0] = end - begin;
    if (end == begin)
        return lt_empty(ctx, shape.dtype, shape.rank, shape.shape);
    lt_tensor rows = ev->host->read(ev, ctx, &term->read, begin, end);
    if (shape.dtype == LT_I32) // A site keeps its integers as floats.
        rows = lt_contiguous(ctx, rows, LT_I32);
    return lt_reshape(ctx, rows, shape.rank, shape.shape);
}

static bool is_lent(const lt_evaluation *ev, const lt_term *term) {
    return ev->host->lend_inputs && term->in_recipe;
}

// Gives the term's shape, except for the result, which the host now has.
static lt_tensor lend(lt_evaluation *ev, lt_context *ctx, const lt_term *term,
                      const lt_tensor *inputs) {
    lt_tensor shape = term->shape;
    if (term->group != LT_WHOLE)
        shape.shape[term->token_axis] = ev->end - ev->begin;
    ev->host->lend_inputs(ev, ctx, term, inputs, shape, term->group == LT_WHOLE ? 0 : ev->begin);
    return term == ev->formula->results.items[0].term ? LT_NO_TENSOR : shape;
}

static lt_tensor compute(driver *d, lt_evaluation *ev, const lt_term *term,
                         const lt_tensor *inputs) {
    if (is_known(ev, term))
        return constant_of(ev, term)->value;
    if (term->kind == LT_TERM_OPERAND)
        return ev->host->operand(ev, d->ctx, term->operand);
    if (term->kind == LT_TERM_READ || term->kind == LT_TERM_SELECTED)
        return read_rows(ev, d->ctx, term);
    if (is_folded_by_sweeps(term))
        return ev->sweeping == LT_WHOLE
                   ? lt_fold_finish(d->ctx, &term->reducing, inputs[0], folded_rows(ev, term))
                   : fold_rows(d->ctx, term, inputs[0], inputs[1]);
    if (is_lent(ev, term))
        return lend(ev, d->ctx, term, inputs);
    if (term->can_fault)
        lt_evaluation_watch_faults(ev, d->ctx);
    return lt_term_evaluate(d->ctx, d->model, term, inputs);
}

static void finish_term(lt_evaluation *ev, lt_context *ctx, const lt_term *term, lt_tensor value) {
    if (lt_failed(ctx))
        return;
    if (ev->sweeping != LT_WHOLE)
        finish_rows(ev, ctx, term, value);
    else if (lt_present(&value))
        finish_whole(ev, ctx, term, value);
    else
        ev->terms[term->index].done = true; // Its inputs were lent.
    ctx->faults = NULL;
}

static bool is_in_sweep(lt_evaluation *ev, lt_context *ctx, const lt_term *term) {
    if (ev->sweeping == LT_WHOLE)
        return whole_is_ready(ev, ctx, term);
    return (is_folded_by_sweeps(term) ? term->inputs[0]->group : term->group) == ev->sweeping;
}

static bool is_time_sliced(const lt_evaluation *ev, const lt_term *term, const lt_tensor *inputs) {
    return term->time_slice_length > 0 && ev->host->should_pause && !is_known(ev, term) &&
           lt_time_sliced_length(term, inputs) > term->time_slice_length;
}

// Returns whether it was the last.
static bool add_time_slice(driver *d, lt_evaluation *ev, const lt_term *term, lt_tensor *inputs) {
    int axis = term->time_slice_axis;
    int64_t length = lt_time_sliced_length(term, inputs), first = ev->partial_length;
    int64_t count = lt_min(term->time_slice_length, length - first);
    lt_narrow_to_time_slice(term, first, count, inputs);
    lt_tensor piece = compute(d, ev, term, inputs), all = piece;
    all.shape[axis] = length;
    if (first == 0)
        ev->partial = lt_retain(lt_empty(d->ctx, all.dtype, all.rank, all.shape));
    if (!lt_failed(d->ctx))
        lt_copy(d->ctx, lt_slice(ev->partial, axis, first, count, 1), piece);
    d->ctx->faults = NULL;
    ev->partial_length += count;
    return ev->partial_length == length;
}

// Computes the term, or its next piece. Returns whether it is done.
static bool work_on(driver *d, lt_evaluation *ev, const lt_term *term, lt_tensor *inputs) {
    lt_scope scope = lt_scope_open(d->ctx);
    bool cut = is_time_sliced(ev, term, inputs), done = !cut || add_time_slice(d, ev, term, inputs);
    if (done)
        finish_term(ev, d->ctx, term, cut ? ev->partial : compute(d, ev, term, inputs));
    if (done && ev->partial_length > 0) {
        lt_release(&ev->partial);
        ev->partial_length = 0;
    }
    lt_scope_close(d->ctx, scope);
    return done;
}

// Of the term's rows at hand, as a part of max_burst_work.
static double bursts_of(const lt_evaluation *ev, const lt_term *term) {
    double bursts = is_known(ev, term) ? 0 : term->effort / ev->formula->burst;
    if (ev->sweeping == LT_WHOLE)
        return bursts;
    return bursts * (double)(ev->end - ev->begin) /
           (double)lt_max(1, ev->formula->groups.items[ev->sweeping].rows);
}

static bool gives_way(lt_evaluation *ev, lt_context *ctx) {
    if (!ev->host->should_pause)
        return false;
    lt_context_catch_up(ctx);
    return ev->gave_way = !lt_failed(ctx) && ev->host->should_pause(ev);
}

// Whether the evaluation is to wait at this term, whose inputs are in the driver's next place.
static bool joins_batch(driver *d, lt_evaluation *ev, const lt_term *term) {
    lt_pending_term *pending = &d->pending[d->count];
    if (d->bursts > BATCH_BURSTS || is_known(ev, term) || is_lent(ev, term) ||
        is_time_sliced(ev, term, pending->inputs))
        return false;
    pending->term = term;
    if (!d->stacks || ev->formula->unfused) {
        pending->form = LT_AS_PRODUCT;
        return lt_product_gains_from_batch(term);
    }
    lt_constant *constant = constant_of(ev, term);
    if (constant && constant->in_batch) {
        pending->term = NULL;
        return true;
    }
    pending->form = LT_BY_ROWS;
    if (is_folded_by_sweeps(term)) {
        pending->form = ev->sweeping == LT_WHOLE ? LT_ENDING_MEAN : LT_FOLDING_ROWS;
        pending->folded_rows = folded_rows(ev, term);
    }
    if (!lt_batch_admit(d->ctx->backend, pending))
        return false;
    if (constant)
        constant->in_batch = true;
    return true;
}

// Returns false if it has given way, or waits for a batch, as the driver's last.
static bool sweep(driver *d, lt_evaluation *ev) {
    lt_context *ctx = d->ctx;
    lt_pending_term *pending = &d->pending[d->count];
    while (ev->next_term < ev->formula->terms.count && !lt_failed(ctx)) {
        const lt_term *term = ev->formula->terms.items[ev->next_term];
        if (!is_in_sweep(ev, ctx, term)) {
            ev->next_term++;
            continue;
        }
        collect_inputs(ev, ctx, term, pending->inputs);
        if (ev->sweeping == LT_WHOLE && ev->partial_length == 0)
            hold(ev, ctx, term);
        if (lt_failed(ctx))
            break;
        double bursts = bursts_of(ev, term);
        if (joins_batch(d, ev, term)) {
            d->bytes += ev->rows_bytes + ev->formula->kept_bytes;
            d->bytes += pending->term ? lt_batch_bytes(pending) : 0;
            d->bursts += pending->term ? bursts : 0;
            d->owners[d->count++] = ev;
            return false;
        }
        ev->next_term += work_on(d, ev, term, pending->inputs);
        if (bursts > LONG_TERM && gives_way(ev, ctx))
            return false;
    }
    ev->sweeping = NOT_SWEEPING;
    ev->next_term = 0;
    return true;
}

// Finds something to do next. False if there is nothing, for now or for good.
static bool start_sweep(lt_evaluation *ev, lt_context *ctx) {
    const lt_formula *formula = ev->formula;
    for (bool moved = true; moved && !lt_failed(ctx);) {
        bool done = true;
        moved = false;
        for (int i = 0; i < formula->terms.count; i++) {
            const lt_term *term = formula->terms.items[i];
            done &= term->group == LT_WHOLE ? ev->terms[i].done : ev->groups[term->group].done;
            if (whole_is_ready(ev, ctx, term)) {
                ev->sweeping = LT_WHOLE;
                return true;
            }
        }
        ev->done = done;
        lt_scope scope = lt_scope_open(ctx);
        for (int group = 0; group < formula->groups.count && !moved; group++)
            moved = move_group(ev, ctx, group);
        lt_scope_close(ctx, scope);
        if (ev->sweeping != NOT_SWEEPING)
            return true;
    }
    return false;
}

static void take_failure(lt_evaluation *ev, lt_context *ctx) {
    ctx->faults = NULL;
    if (!lt_failed(ctx))
        return;
    ev->failure = malloc(sizeof *ev->failure);
    if (ev->failure)
        *ev->failure = ctx->error;
    else
        ev->failure = &out_of_memory;
    ctx->error.code = LT_OK;
}

static void advance(driver *d, lt_evaluation *ev) {
    while (!ev->failure && !ev->done) {
        bool resumed = ev->sweeping != NOT_SWEEPING;
        if ((!resumed || ev->gave_way) && ev->host->should_pause && ev->host->should_pause(ev))
            return;
        ev->gave_way = false;
        bool goes_on = (resumed || start_sweep(ev, d->ctx)) && sweep(d, ev);
        take_failure(ev, d->ctx);
        // The next capture needs the room. An edit's constants wait for lanes that have yet to
        // start.
        if (ev->done && !lt_present(&ev->selected))
            release_terms(ev);
        if (!goes_on)
            return;
    }
}

static void run_batch(driver *d, lt_pending_term *const *batch, int count) {
    lt_context *ctx = d->ctx;
    lt_scope scope = lt_scope_open(ctx);
    lt_batch_evaluate(ctx, d->model, batch, count);
    if (d->bursts > BATCH_BURSTS && d->owners[0]->host->should_pause)
        lt_context_catch_up(ctx);
    if (lt_failed(ctx) && count > 1) { // Each alone, to see whose failure it is.
        ctx->error.code = LT_OK;
        lt_scope_close(ctx, scope);
        for (int i = 0; i < count; i++)
            run_batch(d, &batch[i], 1);
        return;
    }
    for (int i = 0; i < count; i++) {
        lt_evaluation *ev = d->owners[batch[i] - d->pending];
        if (constant_of(ev, batch[i]->term))
            constant_of(ev, batch[i]->term)->in_batch = false;
        finish_term(ev, ctx, batch[i]->term, batch[i]->result);
        take_failure(ev, ctx);
        ev->next_term++;
        ev->gave_way = d->stacks; // Many short terms in a row add up to a long one.
        batch[i]->term = NULL;
    }
    lt_scope_close(ctx, scope);
}

// Computes the terms that wait, and takes their evaluations on, maybe to further ones.
static void run_waiting(driver *d) {
    lt_pending_term *batch[LT_BATCH_TERMS];
    int waiting = d->count;
    for (int first = 0; first < waiting; first++) {
        int count = 0;
        for (int i = first; d->pending[first].term && i < waiting; i++)
            if (d->pending[i].term &&
                (i == first || lt_batch_match(d->ctx->backend, &d->pending[first], &d->pending[i])))
                batch[count++] = &d->pending[i];
        if (count > 0)
            run_batch(d, batch, count);
    }
    d->count = 0;
    d->bytes = 0;
    d->bursts = 0;
    for (int i = 0; i < waiting; i++) // One that waits again takes a place that is already read.
        advance(d, d->owners[i]);
}

// Whether the evaluations that wait must go first: what they keep could fail this one, which would
// have room alone.
static bool is_crowded(const driver *d, const lt_evaluation *ev) {
    const int64_t wanted = ev->formula->kept_bytes + ev->formula->constant_bytes;
    return d->count > 0 && ev->ledger && wanted > 0 &&
           !lt_ledger_has_room(ev->ledger, d->bytes + wanted);
}

void lt_evaluations_advance(lt_context *ctx, const lt_model *model,
                            lt_evaluation *const *evaluations, int count) {
    lt_pending_term lone;
    driver d; // Too large to clear on every step.
    d.capacity = (int)lt_min(count, LT_BATCH_TERMS);
    if (d.capacity < 2 || !(d.pending = malloc((size_t)d.capacity * sizeof *d.pending))) {
        d.pending = &lone;
        d.capacity = 1;
    }
    d.ctx = ctx;
    d.model = model;
    // On a tape, stacking would change the order in which gradients are summed.
    d.stacks = count > 1 && ctx->backend && !ctx->tape;
    d.count = 0;
    d.bytes = 0;
    d.bursts = 0;
    for (int i = 0; i < count; i++) {
        lt_evaluation *ev = evaluations[i];
        const lt_term *result = ev->formula->results.items[0].term;
        if (lt_present(&ev->selected) && result->group != LT_WHOLE)
            ev->groups[result->group].next = ev->selected_begin;
        while (is_crowded(&d, ev))
            run_waiting(&d);
        advance(&d, ev);
        while (d.count == d.capacity || d.bytes > BATCH_BYTES || d.bursts > BATCH_BURSTS)
            run_waiting(&d);
    }
    while (d.count > 0)
        run_waiting(&d);
    if (d.pending != &lone)
        free(d.pending);
}
