// An edit as row ops, which one kernel runs for all of a step's rows, and a graph replays.
//
// An edit has a recipe if all that depends on x is elementwise, or sums along x's last axis, as in
// `x - relu(x @ v)[..., None] * v`. Each sum is an op, and the last op makes the new value.
// Whatever does not depend on x is evaluated as usual, and *lent* to the ops as their inputs.
#ifndef LT_TRACE_EXPR_ROW_RECIPE_H
#define LT_TRACE_EXPR_ROW_RECIPE_H

#include "trace/expr/formula.h"

enum { LT_RECIPE_SUMS = 4, LT_RECIPE_LOANS = 12 };

typedef struct {
    lt_row_op_kind kind;
    lt_program program;
    // Each of the program's inputs after its first is an earlier op's sums, or a loan.
    struct {
        bool is_sum;
        uint8_t index;
    } inputs[LT_PROGRAM_INPUTS - 1];
} lt_recipe_op;

// An input of a term that depends on x, which itself does not.
typedef struct {
    const lt_term *term;
    int input;
    enum {
        LT_LOAN_BY_ELEMENT, // it broadcasts to x
        LT_LOAN_BY_SUM,     // it broadcasts to the term, which has an element for each sum
        LT_LOAN_COLUMN,     // it is [n, 1], and goes along x's last axis
    } layout;
} lt_loan;

typedef struct lt_row_recipe {
    lt_recipe_op *ops;
    lt_loan *loans;
    int op_count, loan_count;
} lt_row_recipe;

// Sets the edit's `recipe` and its terms' `in_recipe`, if it can have one.
lt_code lt_find_row_recipe(lt_formula *edit, lt_arena *arena, lt_arena *scratch, lt_error *err);

// A loan's value as a view with the shape `x`, given the shape that its term has for those rows.
lt_tensor lt_loan_beside_x(lt_context *ctx, const lt_loan *loan, lt_tensor value, lt_tensor shape,
                           lt_tensor x);

#endif
