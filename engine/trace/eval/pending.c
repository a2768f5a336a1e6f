#include "trace/eval/pending.h"

#include "trace/expr/alike.h"

static bool same_strides(const lt_tensor *a, const lt_tensor *b) {
    for (int axis = 0; axis < a->rank; axis++)
        if (a->shape[axis] != 1 && a->strides[axis] != b->strides[axis])
            return false;
    return true;
}

bool lt_same_input(const lt_pending_term *a, const lt_pending_term *b, int input) {
    const lt_tensor *x = &a->inputs[input], *y = &b->inputs[input];
    if (x->dtype != y->dtype || !lt_same_shape(x, y))
        return false;
    if (x->buffer == y->buffer && x->offset == y->offset && same_strides(x, y))
        return true;
    // Each formula uploads its own lists.
    const lt_term *p = a->term->inputs[input], *q = b->term->inputs[input];
    return p->kind == LT_TERM_DATA && q->kind == LT_TERM_DATA && lt_same_shape(x, &p->shape) &&
           lt_same_shape(y, &q->shape) && lt_same_data(p, q);
}

lt_tensor lt_stack_rows(lt_context *ctx, const lt_tensor *parts, int count) {
    if (lt_failed(ctx))
        return LT_NO_TENSOR;
    lt_tensor all = parts[0];
    if (count > 1 && all.shape[0] == 1)
        all.strides[0] = parts[1].offset - all.offset;
    bool even = count == 1 || all.strides[0] == 0 || (all.strides[0] > 0 && !lt_is_packed(&all));
    for (const lt_tensor *part = parts + 1; even && part < parts + count; part++) {
        even = part->buffer == all.buffer && part->dtype == all.dtype &&
               part->offset == all.offset + all.shape[0] * all.strides[0] &&
               same_strides(part, &all);
        all.shape[0] += part->shape[0];
    }
    return even ? all : lt_concat(ctx, parts, count, 0);
}
