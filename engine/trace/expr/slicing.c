#include "trace/expr/slicing.h"

#include "base/util.h"

static int follow_grouped_product(lt_grouping along, int input, int axis) {
    if (along == LT_ALONG_M)
        return input == 1 && axis == 2 ? 1 : LT_ABSENT_AXIS;
    if (along == LT_ALONG_N)
        return input == 0 && axis == 1 ? 0 : LT_ABSENT_AXIS;
    return input < 2 && axis == input ? 1 + axis : LT_ABSENT_AXIS;
}

// The axis of an input that goes with one of the result's, or LT_ABSENT_AXIS if all of it is
// needed.
static int input_axis(const lt_term *term, int input, int result_axis) {
    const lt_tensor *shape = &term->inputs[input]->shape;
    for (int axis = 0; axis < shape->rank; axis++) {
        int followed = term->kind == LT_TERM_GROUPED_MATMUL
                           ? follow_grouped_product(term->grouping, input, axis)
                           : lt_term_follow_axis(term, input, axis);
        if (followed == result_axis && shape->shape[axis] != 1)
            return axis;
    }
    return LT_ABSENT_AXIS;
}

// The other kinds pass over their tensors once or twice, so the limit on memory bounds them.
static bool can_take_long(lt_term_kind kind) {
    return kind == LT_TERM_MAP || kind == LT_TERM_REDUCE || kind == LT_TERM_SOFTMAX ||
           kind == LT_TERM_TOPK || lt_term_multiplies(kind);
}

static bool can_cut(const lt_term *term, int axis) {
    if (term->group != LT_WHOLE && axis == term->token_axis) // Sweeps cut that axis.
        return false;
    for (int i = 0; i < term->input_count; i++)
        if (input_axis(term, i, axis) != LT_ABSENT_AXIS)
            return true;
    return false;
}

double lt_plan_time_slices(lt_term *term, double effort, double wanted) {
    int64_t length = 1;
    for (int axis = 0; axis < term->shape.rank; axis++) {
        if (effort > 2 * wanted && can_take_long(term->kind) && term->shape.shape[axis] > length &&
            can_cut(term, axis)) {
            term->time_slice_axis = axis;
            length = term->shape.shape[axis];
        }
    }
    if (length == 1)
        return effort;
    term->time_slice_length = lt_max(1, (int64_t)((double)length * wanted / effort));
    if (term->time_slice_length > LT_PACKED_ROW_ALIGNMENT)
        term->time_slice_length -= term->time_slice_length % LT_PACKED_ROW_ALIGNMENT;
    return effort * (double)term->time_slice_length / (double)length;
}

int64_t lt_time_sliced_length(const lt_term *term, const lt_tensor *inputs) {
    int64_t length = INT64_MAX;
    for (int i = 0; i < term->input_count; i++) {
        int axis = input_axis(term, i, term->time_slice_axis);
        length = axis == LT_ABSENT_AXIS ? length : lt_min(length, inputs[i].shape[axis]);
    }
    return length;
}

void lt_narrow_to_time_slice(const lt_term *term, int64_t first, int64_t count, lt_tensor *inputs) {
    for (int i = 0; i < term->input_count; i++) {
        int axis = input_axis(term, i, term->time_slice_axis);
        if (axis != LT_ABSENT_AXIS)
            inputs[i] = lt_slice(inputs[i], axis, first, count, 1);
    }
}
