// The part of a site's rows that an edit replaces.
#ifndef LT_TRACE_EXPR_TARGET_H
#define LT_TRACE_EXPR_TARGET_H

#include "trace/expr/formula.h"

typedef struct {
    lt_tensor view, indices; // [rows, inner, inner], but for the axis that `indices` picks on
    int listed_axis;
} lt_selection;

// x, as [rows, inner, inner], of the edited rows, which are [rows, width].
lt_tensor lt_target_select(lt_context *ctx, const lt_target *target, lt_tensor rows,
                           lt_selection *selection);
// Writes some rows of a new x, in that same shape.
void lt_selection_write(lt_context *ctx, const lt_selection *selection, int64_t first_row,
                        lt_tensor value);

// Between x's shape and [rows, inner, inner].
lt_tensor lt_target_drop_axes(const lt_target *target, lt_tensor full);
lt_tensor lt_target_restore_axes(const lt_target *target, lt_tensor x);

#endif
