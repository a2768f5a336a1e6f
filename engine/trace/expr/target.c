#include "trace/expr/target.h"

static const lt_pick *pick_of(const lt_target *target, int axis) {
    return axis == 0 ? &target->rows : &target->inner[axis - 1];
}

lt_tensor lt_target_select(lt_context *ctx, const lt_target *target, lt_tensor rows,
                           lt_selection *selection) {
    *selection = (lt_selection){lt_split_axis(rows, 1, target->inner_size[1])};
    for (int axis = 1; axis < LT_NODE_RANK; axis++) {
        const lt_pick *pick = pick_of(target, axis);
        if (pick->list) {
            selection->listed_axis = axis;
            selection->indices = lt_upload(ctx, pick->list, LT_I32, LT_SHAPE(pick->count));
        } else {
            selection->view = lt_slice(selection->view, axis, pick->start, pick->count, pick->step);
        }
    }
    return lt_present(&selection->indices)
               ? lt_index_select(ctx, selection->view, selection->listed_axis, selection->indices)
               : selection->view;
}

void lt_selection_write(lt_context *ctx, const lt_selection *selection, int64_t first_row,
                        lt_tensor value) {
    lt_tensor view = lt_slice(selection->view, 0, first_row, value.shape[0], 1);
    if (lt_present(&selection->indices))
        lt_index_put(ctx, view, selection->listed_axis, selection->indices, value);
    else
        lt_copy(ctx, view, value);
}

lt_tensor lt_target_drop_axes(const lt_target *target, lt_tensor full) {
    for (int axis = LT_NODE_RANK - 1; axis >= 0; axis--)
        if (pick_of(target, axis)->dropped)
            full = lt_select(full, axis, 0);
    return full;
}

lt_tensor lt_target_restore_axes(const lt_target *target, lt_tensor x) {
    for (int axis = 0; axis < LT_NODE_RANK; axis++)
        if (pick_of(target, axis)->dropped)
            x = lt_unsqueeze(x, axis);
    return x;
}
