#include "trace/compile/causality.h"

#include "base/util.h"

// Rising positions of a run, and the group whose rows they are.
typedef struct {
    const lt_pick *positions;
    int group;
    int first_predicting; // the position that predicts the first generated token
} stepping_rows;

static const lt_run_plan *run_of(const lt_binder *b, const lt_read *read) {
    return &b->compiler->plan->runs[read->run == LT_OWN_RUN ? b->run : read->run];
}

bool lt_moves_with_reader(const lt_binder *b, const lt_read *read) {
    return read->run == LT_OWN_RUN || run_of(b, read)->leader == &b->compiler->plan->runs[b->run];
}

static stepping_rows rows_of_read(const lt_binder *b, const lt_term *term) {
    return (stepping_rows){&term->read.rows, term->group, run_of(b, &term->read)->prompt - 1};
}

// A row of a take that looks back needs the source up to its own position, or the one before.
static stepping_rows rows_asked_of(const lt_binder *b, const lt_term *read) {
    stepping_rows asked = rows_of_read(b, read);
    for (int i = read->index + 1; read->gathered && i < b->formula->terms.count; i++) {
        const lt_term *take = b->formula->terms.items[i];
        if (take->look_back && take->inputs[0] == read && take->group != LT_WHOLE &&
            take->look_back->always == asked.first_predicting + 1)
            return (stepping_rows){&take->look_back->positions, take->group,
                                   asked.first_predicting + take->look_back->strictly};
    }
    return asked;
}

// `in_step` is for a reader that comes before the step has sampled.
static lt_rows_needed rows_needed(const lt_binder *b, const lt_term *term, stepping_rows made,
                                  bool in_step) {
    const stepping_rows asked = rows_asked_of(b, term);
    const int64_t given = lt_read_is_free(&term->read) ? run_of(b, &term->read)->forced : 0;
    const bool is_paired = asked.group != LT_WHOLE && asked.group == made.group;
    lt_rows_needed most = LT_NEEDS_PROMPT;
    for (int64_t i = asked.positions->count - 1; i >= 0 && made.positions->count > 0; i--) {
        // How many tokens must have been generated for the row that is read, and for the reader's.
        const int64_t needed = lt_pick_at(asked.positions, i) - asked.first_predicting +
                               (in_step && term->read.predicted);
        const int64_t had = lt_pick_at(made.positions, is_paired ? i : 0) - made.first_predicting;
        if (needed <= given)
            break;
        if (needed > had)
            return LT_NEEDS_LATER_ROWS;
        most = needed == had || most == LT_NEEDS_OWN_ROW ? LT_NEEDS_OWN_ROW : LT_NEEDS_EARLIER_ROWS;
    }
    return most;
}

lt_rows_needed lt_rows_needed_by_edit(const lt_binder *b, const lt_term *read) {
    const stepping_rows edited = {&b->formula->target.rows,
                                  b->formula->results.items[0].term->group,
                                  b->compiler->plan->runs[b->run].prompt - 1};
    return rows_needed(b, read, edited, true);
}

// The read whose rows a group's stand for: one of the run's own if there is any. NULL if none moves
// with the run.
static const lt_term *leading_read(const lt_binder *b, int group) {
    const lt_term *found = NULL;
    for (int i = 0; i < b->formula->terms.count; i++) {
        const lt_term *term = b->formula->terms.items[i];
        if (term->kind != LT_TERM_READ || term->group != group ||
            !lt_moves_with_reader(b, &term->read))
            continue;
        if (!found || (term->read.run == LT_OWN_RUN &&
                       (found->read.run != LT_OWN_RUN ||
                        lt_pick_at(&term->read.rows, 0) > lt_pick_at(&found->read.rows, 0))))
            found = term;
    }
    return found;
}

// A group waits for all that its terms take, so that counts as much as what the result itself does.
static bool keeps_pace(const lt_binder *b, stepping_rows made, bool *is_used) {
    const lt_term_list *terms = &b->formula->terms;
    memset(is_used, 0, (size_t)terms->count);
    for (int i = terms->count - 1; i >= 0; i--) {
        const lt_term *term = terms->items[i];
        if (!is_used[i] && term->group != made.group)
            continue;
        for (int j = 0; j < term->input_count; j++)
            is_used[term->inputs[j]->index] = true;
        if (term->kind == LT_TERM_READ &&
            (term->read.gradient || (lt_moves_with_reader(b, &term->read) &&
                                     rows_needed(b, term, made, false) == LT_NEEDS_LATER_ROWS)))
            return false;
    }
    return true;
}

lt_code lt_find_streaming_results(lt_binder *b) {
    if (b->compiler->plan->runs[b->run].new_tokens == 0)
        return LT_OK;
    bool *is_used = LT_NEW(b->scratch, bool, b->formula->terms.count);
    if (!is_used)
        return lt_fail_memory(b->err);
    for (int i = 0; i < b->formula->results.count; i++) {
        lt_formula_result *result = &b->formula->results.items[i];
        const lt_term *term = result->term;
        if (term->group == LT_WHOLE || term->gathered || term->shape.shape[0] == 0)
            continue;
        const lt_term *read = leading_read(b, term->group);
        if (read && keeps_pace(b, rows_of_read(b, read), is_used)) {
            result->positions = &read->read.rows;
            result->first_predicting = rows_of_read(b, read).first_predicting;
        }
    }
    return LT_OK;
}
