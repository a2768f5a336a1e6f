// A buffer's shadow: the gradient at its elements, in a second buffer of the same order. A view's
// gradient is the same view of that. Private to the tape.
//
// A pass with several seeds has one such gradient for each, one after the other, and every tensor
// here then has a leading axis of seeds.
#ifndef LT_OPS_SHADOW_H
#define LT_OPS_SHADOW_H

#include "ops/op.h"

// Some columns of a buffer that is seen as rows of `pitch` elements. A pitch of 0: any elements.
typedef struct {
    int64_t pitch, first, end;
} lt_column_band;

// Its owner sets the first three fields, and releases `memory`.
typedef struct {
    int64_t elements; // of the buffer
    int64_t seeds;    // 0: the pass has one seed, and its tensors no axis for it
    // It takes a gradient over without a copy where it can, and copies only when a holder writes.
    bool shares;
    lt_tensor memory; // contiguous and retained; absent while the gradient is 0
    bool may_be_shared;
    lt_column_band nonzero; // with seeds: all else is 0
} lt_shadow;

// Adds to the gradient at a view, for every seed or for `count` of them. `gradient` broadcasts.
void lt_shadow_add(lt_context *ctx, lt_shadow *shadow, lt_tensor view, lt_tensor gradient);
void lt_shadow_add_some(lt_context *ctx, lt_shadow *shadow, lt_tensor view, int64_t first_seed,
                        int64_t count, lt_tensor gradient);

// The gradient at a view, in the shadow's memory. LT_NO_TENSOR if it is known to be 0.
lt_tensor lt_shadow_view(lt_context *ctx, const lt_shadow *shadow, lt_tensor view);
// The same, contiguous, and safe from what is later done to the shadow. The caller retains it.
lt_tensor lt_shadow_snapshot(lt_context *ctx, lt_shadow *shadow, lt_tensor view);
// Whether the gradient is known to be 0 outside a view, which has no element twice.
bool lt_shadow_is_within(const lt_shadow *shadow, const lt_tensor *view);
// Makes the gradient at a view 0.
void lt_shadow_clear(lt_context *ctx, lt_shadow *shadow, lt_tensor view);

#endif
