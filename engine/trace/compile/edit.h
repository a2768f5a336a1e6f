// What only an edit's formula needs: fitting its result to its target, and the rules on what it may
// read.
#ifndef LT_TRACE_COMPILE_EDIT_H
#define LT_TRACE_COMPILE_EDIT_H

#include "trace/compile/binder.h"

// Makes `value` the formula's result, as the new value of its target.
lt_code lt_assign_edit(lt_binder *b, lt_term *value);
// Checks what a finished edit reads, and works out how it can be run and shared.
lt_code lt_review_edit(lt_binder *b);

#endif
