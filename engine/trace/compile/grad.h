// Binds `grad` in an expression: its scalar becomes a formula of its own, and its result a read.
#ifndef LT_TRACE_COMPILE_GRAD_H
#define LT_TRACE_COMPILE_GRAD_H

#include "trace/compile/binder.h"

// Makes `value` a constant to any gradient that does not go through `run`, which it was read from.
// The formula's terms from `first` on are those that reading it added.
lt_code lt_bind_as_constant(lt_binder *b, int run, int first, lt_bound *value);
// `name` is what the gradient is taken at, or None for x.
lt_code lt_bind_gradient(lt_binder *b, int at, lt_term *scalar, const lt_bound *name,
                         lt_term **term);

#endif
