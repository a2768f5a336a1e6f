// The language's elementwise functions, and its operators of logic.
#ifndef LT_TRACE_COMPILE_ELEMENTWISE_FUNCTIONS_H
#define LT_TRACE_COMPILE_ELEMENTWISE_FUNCTIONS_H

#include "trace/compile/arguments.h"

extern const lt_builtin lt_elementwise_functions[];

// The operators `&` and `|`, and `~`. They are logical on comparisons, and bitwise on integers.
lt_term *lt_build_bitwise(lt_builder *c, lt_function function, lt_term *left, lt_term *right);
lt_term *lt_build_inversion(lt_builder *c, lt_term *a);

#endif
