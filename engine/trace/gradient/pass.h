// One run's gradient pass: the rows that it works from, and the gradients that it has found. It
// belongs to the thread that uses the back end. batch.h carries passes out.
#ifndef LT_TRACE_GRADIENT_PASS_H
#define LT_TRACE_GRADIENT_PASS_H

#include "trace/eval/evaluate.h"
#include "trace/plan/gradient.h"

// One run's part in a batch, and then its results.
typedef struct {
    const lt_gradient_plan *plan;
    lt_tensor *stored; // by input, [rows, width]; the batch releases each after its last use
    // By input. A recalled one's first rows are here instead, if the run shares them with another.
    lt_tensor *shared_rows;
    lt_tensor *totals; // by gradient; LT_NO_TENSOR is zeros; a Jacobian's is [seeds, rows, width]
    lt_error *failure; // a failure of its own formulas, which spoils no other pass

    // Set by its batch.
    int64_t rows, end_row;    // how many rows the run reached, and how many are replayed
    int64_t starts[LT_ZONES]; // its first among each zone's flat rows
    bool is_whole;            // no run that it reads stopped early
} lt_gradient_pass;

// NULL if memory runs out.
lt_gradient_pass *lt_gradient_pass_new(const lt_gradient_plan *plan);
void lt_gradient_pass_free(lt_gradient_pass *pass);

// How many rows of an input it holds.
static inline int64_t lt_stored_row_count(const lt_gradient_pass *pass, int input) {
    return pass->shared_rows[input].shape[0] + pass->stored[input].shape[0];
}

void lt_gradient_pass_release(lt_gradient_pass *pass, int input);

// These serve an evaluation's host, when it reads a gradient that the pass has finished. A
// Jacobian comes as [rows, seeds, width].
lt_rows_ready lt_gradient_ready(const lt_gradient_pass *pass, const lt_read *read, int64_t end);
lt_tensor lt_gradient_read(const lt_gradient_pass *pass, lt_context *ctx, const lt_read *read,
                           int64_t begin, int64_t end);

// Whether an input is rows, and not the gradient at an operand or a weight, which comes whole.
static inline bool lt_input_is_rows(const lt_pass_input *input) {
    return !input->read.gradient || input->read.gradient->target.kind == LT_TERM_READ;
}

#endif
