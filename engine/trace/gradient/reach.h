// Checks that an operand reaches a scalar in the run that is differentiated, not only through
// others.
#ifndef LT_TRACE_GRADIENT_REACH_H
#define LT_TRACE_GRADIENT_REACH_H

#include "trace/plan/gradient.h"

// A checker starts with a plan and an arena, and serves all of that plan's passes.
typedef struct {
    const lt_plan *plan;
    lt_arena *scratch;
    lt_map searched; // by operand and run: how many of the run's edits are known not to use the
                     // operand
} lt_reach_checker;

// Refuses a gradient at an operand that reaches the scalar only through other runs. It would be
// zeros, which nobody who asks for it wants. `run` has the pass.
lt_code lt_check_operands_reach(lt_reach_checker *checker, const lt_gradient_plan *pass, int run,
                                lt_error *err);

#endif
