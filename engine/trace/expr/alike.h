// What is needed to compute like terms of several formulas as one, along a new first axis. The
// batches of captures (eval/batch.h) and the gradients' cohorts (gradient/stacked.h) both do that.
#ifndef LT_TRACE_EXPR_ALIKE_H
#define LT_TRACE_EXPR_ALIKE_H

#include "trace/expr/term.h"

// Whether two terms give equal results of equal inputs. It is false for leaves, slices, selects and
// reshapes, where each caller has its own idea of which differences matter.
bool lt_same_operation(const lt_term *a, const lt_term *b);
// Whether two products have equal epilogues, or none.
bool lt_same_epilogue(const lt_term *a, const lt_term *b);
// Whether two LT_TERM_DATA terms of one shape hold the same numbers.
bool lt_same_data(const lt_term *a, const lt_term *b);

// The term as it is for inputs that have a new first axis. Only its attributes change.
lt_term lt_with_new_axis(const lt_term *term);

#endif
