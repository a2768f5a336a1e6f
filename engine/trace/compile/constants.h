// Numbers the constant terms of a request. A formula serves one length of prompt, and often one
// block or one run, so equal constants of different formulas get one number, and are kept once.
#ifndef LT_TRACE_COMPILE_CONSTANTS_H
#define LT_TRACE_COMPILE_CONSTANTS_H

#include "trace/compile/compiler.h"

// Sets each constant term's `constant_id`, in a formula that has been measured.
lt_code lt_number_constants(lt_compiler *compiler, const lt_formula *formula);

#endif
