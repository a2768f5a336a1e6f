// The language's functions that normalise vectors, and compare their directions.
#ifndef LT_TRACE_COMPILE_NORM_FUNCTIONS_H
#define LT_TRACE_COMPILE_NORM_FUNCTIONS_H

#include "trace/compile/arguments.h"

extern const lt_builtin lt_norm_functions[];

#endif
