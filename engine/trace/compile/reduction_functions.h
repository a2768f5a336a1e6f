// The language's reductions and running totals.
#ifndef LT_TRACE_COMPILE_REDUCTION_FUNCTIONS_H
#define LT_TRACE_COMPILE_REDUCTION_FUNCTIONS_H

#include "trace/compile/arguments.h"

extern const lt_builtin lt_reduction_functions[];

// The p-norm over some axes, which stay.
lt_term *lt_build_norm(lt_builder *c, lt_term *a, double p, unsigned axes);

#endif
