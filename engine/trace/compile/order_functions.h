// The language's functions that put elements in order.
#ifndef LT_TRACE_COMPILE_ORDER_FUNCTIONS_H
#define LT_TRACE_COMPILE_ORDER_FUNCTIONS_H

#include "trace/compile/arguments.h"

extern const lt_builtin lt_order_functions[];

#endif
