// A term of one evaluation that waits to be computed together with others.
#ifndef LT_TRACE_EVAL_PENDING_H
#define LT_TRACE_EVAL_PENDING_H

#include "trace/expr/term.h"

enum { LT_BATCH_TERMS = 1024 }; // the most that wait at once

typedef enum {
    LT_AS_PRODUCT,    // see product_batch.h
    LT_BY_ROWS,       // the result's first axis is rows, and so is every stacked input's
    LT_BY_NEW_AXIS,   // the same, once the inputs have been given a first axis of one
    LT_FOLDING_ROWS,  // inputs: a sweep's rows, and the total so far if there is one
    LT_CARRYING_ROWS, // inputs: a sweep's rows, and a running total's carry if there is one
    LT_ENDING_MEAN,   // input: a fold's total
} lt_batch_form;

typedef struct {
    const lt_term *term;
    lt_batch_form form;
    lt_tensor inputs[LT_TERM_INPUTS];
    int64_t folded_rows; // LT_ENDING_MEAN
    lt_tensor result;
} lt_pending_term;

// Whether an input holds the same values for both terms.
bool lt_same_input(const lt_pending_term *a, const lt_pending_term *b, int input);

// Joins tensors along their first axis. Where they lie evenly spaced in one buffer, as the results
// of an earlier batch do, this is a view, and its first stride may be 0.
lt_tensor lt_stack_rows(lt_context *ctx, const lt_tensor *parts, int count);

#endif
