// Fusing removes stores and never roundings, except that an epilogue may sum in another order.
#ifndef LT_TRACE_EXPR_FUSE_H
#define LT_TRACE_EXPR_FUSE_H

#include "trace/expr/formula.h"

// Merges elementwise terms into maps and epilogues, and a topk into its product. With `edit`, the
// result stays a map, whose first input is the last one that it has now.
lt_code lt_formula_fuse(lt_formula *formula, bool edit, bool fuse, lt_arena *arena, lt_error *err);

#endif
