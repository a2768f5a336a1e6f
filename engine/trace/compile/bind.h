// Binds statements, names and operators.
#ifndef LT_TRACE_COMPILE_BIND_H
#define LT_TRACE_COMPILE_BIND_H

#include "trace/compile/binder.h"

// The result of the current frame's tap.
lt_code lt_bind_tap(lt_binder *b, lt_bound *result);
lt_code lt_bind(lt_binder *b, const lt_syntax *syntax, lt_bound *value);
lt_code lt_bind_x(lt_binder *b, int at, lt_bound *value);

#endif
