// The functions that an expression can call.
#ifndef LT_TRACE_COMPILE_BUILTINS_H
#define LT_TRACE_COMPILE_BUILTINS_H

#include "trace/compile/binder.h"

lt_code lt_bind_call(lt_binder *b, const lt_syntax *syntax, lt_bound *value);

#endif
