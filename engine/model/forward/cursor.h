// Where a forward pass has got to, and the taps and modules there. Where nothing is tapped, a step
// is fused with its neighbour; where something is, the same steps run apart, with the same bits.
#ifndef LT_MODEL_FORWARD_CURSOR_H
#define LT_MODEL_FORWARD_CURSOR_H

#include "model/forward/hooks.h"
#include "model/forward/layers.h"

typedef struct {
    const lt_model *model;
    const lt_architecture *a;
    const lt_block_spec *block;
    lt_forward_hooks *hooks;
    lt_context *ctx;
} lt_cursor;

static inline int site(const lt_cursor *at, lt_point point) {
    return lt_site(at->block->index, point);
}

static inline bool enter(const lt_cursor *at, lt_stage_kind kind, lt_tensor *beside) {
    return at->hooks->enter(at->hooks, lt_stage(at->block->index, kind), beside) &&
           !lt_failed(at->ctx);
}

// The residual stream, [rows, hidden].
static inline lt_tensor stream(const lt_cursor *at) {
    return lt_slice(at->hooks->stream, 1, 0, at->a->hidden, 1);
}

static inline unsigned tapped(const lt_cursor *at, lt_point point) {
    return at->hooks->tapped[site(at, point)];
}

// The flags of all taps on the way from `first` to `last`, both included.
static inline unsigned tapped_between(const lt_cursor *at, lt_point first, lt_point last) {
    unsigned flags = 0;
    for (int each = site(at, first); each <= site(at, last); each++)
        flags |= at->hooks->tapped[each];
    return flags;
}

static inline void tap(const lt_cursor *at, lt_point point, lt_tensor value) {
    if (tapped(at, point) && !lt_failed(at->ctx))
        at->hooks->tap(at->hooks, site(at, point), value);
}

// For the input of one branch: others read the same tensor, so an edit gets a copy.
static inline lt_tensor tap_branch(const lt_cursor *at, lt_point point, lt_tensor value) {
    if (tapped(at, point) & LT_TAP_EDITS)
        value = lt_clone(at->ctx, value, LT_F32);
    tap(at, point, value);
    return value;
}

static inline const lt_block_weights *block_weights(const lt_cursor *at) {
    return &at->model->blocks[at->block->index];
}

static inline const lt_parameters *parameters(const lt_cursor *at, lt_module module) {
    return lt_parameters_of(at->model, at->block->index, module);
}

static inline bool has(const lt_cursor *at, lt_module module) {
    return block_weights(at)->has[module];
}

static inline lt_module_facts facts(const lt_cursor *at, lt_module module) {
    return lt_module_facts_of(at->block, module);
}

#endif
