#include "ops/shadow.h"

#include "ops/schemas.h"

static lt_column_band band_of(const lt_tensor *view) {
    if (view->rank < 2 || view->strides[0] <= 0)
        return (lt_column_band){0};
    lt_column_band band = {.pitch = view->strides[0], .first = view->offset % view->strides[0]};
    band.end = band.first + 1;
    for (int axis = 1; axis < view->rank; axis++) {
        if (view->strides[axis] < 0)
            return (lt_column_band){0};
        band.end += (view->shape[axis] - 1) * view->strides[axis];
    }
    return band.end <= band.pitch ? band : (lt_column_band){0};
}

static lt_column_band joined(lt_column_band a, lt_column_band b) {
    return a.pitch == b.pitch
               ? (lt_column_band){a.pitch, lt_min(a.first, b.first), lt_max(a.end, b.end)}
               : (lt_column_band){0};
}

// A view of the buffer, as a view of its shadow for some seeds.
static lt_tensor placed(lt_context *ctx, const lt_shadow *shadow, lt_tensor view,
                        int64_t first_seed, int64_t count) {
    view.buffer = shadow->memory.buffer;
    view.offset += shadow->memory.offset + first_seed * shadow->elements;
    view.dtype = LT_F32;
    if (shadow->seeds == 0)
        return view;
    if (!lt_has_room_for_seeds(ctx, &view))
        return LT_NO_TENSOR;
    view = lt_unsqueeze(view, 0);
    view.shape[0] = count;
    view.strides[0] = shadow->elements;
    return view;
}

static void replace_memory(lt_shadow *shadow, lt_tensor memory) {
    memory = lt_retain(memory);
    lt_release(&shadow->memory);
    shadow->memory = memory;
    shadow->may_be_shared = false;
}

static bool is_shared(const lt_shadow *shadow) {
    return shadow->may_be_shared && shadow->memory.buffer && shadow->memory.buffer->references > 1;
}

static void make_writable(lt_context *ctx, lt_shadow *shadow) {
    if (is_shared(shadow))
        replace_memory(shadow, lt_clone(ctx, shadow->memory, LT_F32));
}

// Where the view is broadcast, sums the gradient and narrows the view.
static lt_tensor sum_over_broadcasts(lt_context *ctx, lt_tensor *view, lt_tensor gradient) {
    unsigned axes = 0;
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->shape[axis] > 1 && view->strides[axis] == 0) {
            axes |= 1U << (axis + gradient.rank - view->rank);
            view->shape[axis] = 1;
        }
    }
    return axes ? lt_reduce(ctx, LT_SUM, gradient, axes) : gradient;
}

void lt_shadow_add_some(lt_context *ctx, lt_shadow *shadow, lt_tensor view, int64_t first_seed,
                        int64_t count, lt_tensor gradient) {
    if (!lt_present(&gradient) || lt_elements(&view) == 0)
        return;
    const lt_tensor like = placed(ctx, shadow, view, first_seed, count);
    if (!lt_broadcast_to(ctx, &gradient, &like))
        return;
    gradient = sum_over_broadcasts(ctx, &view, gradient);
    const bool is_first = !lt_present(&shadow->memory);
    const bool covers = lt_elements(&view) == shadow->elements && count == shadow->seeds;
    const bool in_order = shadow->shares && covers && lt_is_contiguous(&view);
    if (shadow->seeds > 0)
        shadow->nonzero = is_first ? band_of(&view) : joined(shadow->nonzero, band_of(&view));
    if (is_first && in_order && gradient.dtype == LT_F32 && lt_is_contiguous(&gradient)) {
        replace_memory(shadow, gradient);
        shadow->may_be_shared = true;
        return;
    }
    if (in_order && is_shared(shadow)) {
        replace_memory(shadow,
                       lt_binary(ctx, LT_FN_ADD, placed(ctx, shadow, view, 0, count), gradient));
        return;
    }
    const int64_t size = lt_times(lt_max(shadow->seeds, 1), shadow->elements);
    if (is_first)
        replace_memory(shadow,
                       covers ? lt_empty(ctx, LT_F32, 1, &size) : lt_full(ctx, 0, 1, &size));
    make_writable(ctx, shadow);
    if (lt_failed(ctx))
        return;
    const lt_tensor total = placed(ctx, shadow, view, first_seed, count);
    if (is_first && covers)
        lt_copy(ctx, total, gradient);
    else
        lt_apply(ctx, LT_FN_ADD, (lt_tensor[3]){total, gradient}, total);
}

void lt_shadow_add(lt_context *ctx, lt_shadow *shadow, lt_tensor view, lt_tensor gradient) {
    lt_shadow_add_some(ctx, shadow, view, 0, shadow->seeds, gradient);
}

lt_tensor lt_shadow_view(lt_context *ctx, const lt_shadow *shadow, lt_tensor view) {
    const lt_column_band its = band_of(&view), *nonzero = &shadow->nonzero;
    if (!lt_present(&shadow->memory) || lt_elements(&view) == 0 ||
        (its.pitch > 0 && its.pitch == nonzero->pitch &&
         (its.end <= nonzero->first || its.first >= nonzero->end)))
        return LT_NO_TENSOR;
    return placed(ctx, shadow, view, 0, shadow->seeds);
}

lt_tensor lt_shadow_snapshot(lt_context *ctx, lt_shadow *shadow, lt_tensor view) {
    const lt_tensor gradient = lt_shadow_view(ctx, shadow, view);
    if (!lt_present(&gradient))
        return gradient;
    if (shadow->seeds == 0 || lt_elements(&view) < shadow->elements || !lt_is_contiguous(&gradient))
        return lt_clone(ctx, gradient, LT_F32);
    shadow->may_be_shared = true;
    return gradient;
}

bool lt_shadow_is_within(const lt_shadow *shadow, const lt_tensor *view) {
    const lt_column_band its = band_of(view), *nonzero = &shadow->nonzero;
    if (lt_elements(view) == shadow->elements)
        return true;
    return its.pitch > 0 && its.pitch == nonzero->pitch && its.first <= nonzero->first &&
           its.end >= nonzero->end && view->shape[0] * its.pitch == shadow->elements &&
           lt_elements(view) == view->shape[0] * (its.end - its.first);
}

void lt_shadow_clear(lt_context *ctx, lt_shadow *shadow, lt_tensor view) {
    make_writable(ctx, shadow);
    if (!lt_failed(ctx))
        lt_copy(ctx, placed(ctx, shadow, view, 0, shadow->seeds), lt_full(ctx, 0, LT_SHAPE(1)));
}
