// The language's functions that make, join, move and pick elements.
#ifndef LT_TRACE_COMPILE_LAYOUT_FUNCTIONS_H
#define LT_TRACE_COMPILE_LAYOUT_FUNCTIONS_H

#include "trace/compile/arguments.h"

extern const lt_builtin lt_layout_functions[];

#endif
