// Decides what an evaluation does next. A *sweep* goes through the formula's terms once, in order,
// and computes either the next rows of one group or every whole term that is ready.
#ifndef LT_TRACE_EVAL_SWEEPS_H
#define LT_TRACE_EVAL_SWEEPS_H

#include "trace/eval/evaluation.h"

// Sets the evaluation's `sweeping`, `begin` and `end`. Returns false if there is nothing to do,
// for now or for good.
bool lt_start_sweep(lt_evaluation *ev, lt_context *ctx);
// Whether the term is whole, is not yet computed, and has all its inputs.
bool lt_whole_is_ready(lt_evaluation *ev, lt_context *ctx, const lt_term *term);

// Whether the term is a fold that takes its input's rows as their sweeps produce them.
static inline bool lt_is_folded_by_sweeps(const lt_term *term) {
    return term->kind == LT_TERM_FOLD && term->inputs[0]->group != LT_WHOLE;
}

// Likewise for a running total.
static inline bool lt_is_carried_by_sweeps(const lt_term *term) {
    return lt_term_carries(term) && term->group != LT_WHOLE;
}

static inline int64_t lt_folded_rows(const lt_evaluation *ev, const lt_term *fold) {
    return ev->groups[fold->inputs[0]->group].next;
}

#endif
