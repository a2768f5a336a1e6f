// What planning asks about a pass, once it knows its parts. Private to gradient_plan.c.
#ifndef LT_TRACE_GRADIENT_CHECKS_H
#define LT_TRACE_GRADIENT_CHECKS_H

#include "trace/plan/gradient.h"

// gradient_reach.c

// It starts with a plan and an arena, and serves all of that plan's passes.
typedef struct {
    const lt_plan *plan;
    lt_arena *scratch;
    lt_map searched; // by operand and run: how many of its edits are known not to lead to it
} lt_reach_checker;

// Refuses a gradient at an operand that reaches the scalar only through other runs. It would be
// zeros, which nobody who asks for it wants. `run` has the pass.
lt_code lt_check_operands_reach(lt_reach_checker *checker, const lt_gradient_plan *pass, int run,
                                lt_error *err);

// gradient_cost.c

// Sets the pass's `bytes` and `tape_ops`, and adds to `ops`, which is the request's count.
lt_code lt_gradient_pass_measure(const lt_plan *plan, lt_gradient_plan *pass, int64_t *ops,
                                 lt_error *err);

// gradient_company.c

// Sets the pass's `batch_key`. `known` starts zeroed, and serves all of a plan's passes.
lt_code lt_find_batch_key(lt_map *known, lt_arena *scratch, const lt_model *model,
                          lt_gradient_plan *pass, lt_error *err);

#endif
