// The language's functions of logits.
#ifndef LT_TRACE_COMPILE_PROBABILITY_FUNCTIONS_H
#define LT_TRACE_COMPILE_PROBABILITY_FUNCTIONS_H

#include "trace/compile/arguments.h"

extern const lt_builtin lt_probability_functions[];

#endif
