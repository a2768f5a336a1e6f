// The language's noise.
#ifndef LT_TRACE_COMPILE_NOISE_FUNCTIONS_H
#define LT_TRACE_COMPILE_NOISE_FUNCTIONS_H

#include "trace/compile/arguments.h"

extern const lt_builtin lt_noise_functions[];

#endif
