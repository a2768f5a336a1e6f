// The language's products, apart from the operator @.
#ifndef LT_TRACE_COMPILE_PRODUCT_FUNCTIONS_H
#define LT_TRACE_COMPILE_PRODUCT_FUNCTIONS_H

#include "trace/compile/arguments.h"

extern const lt_builtin lt_product_functions[];

#endif
