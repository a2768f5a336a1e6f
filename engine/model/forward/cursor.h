// What the files of the forward pass share: a place in it, and the taps and modules there.
#ifndef LT_MODEL_FORWARD_CURSOR_H
#define LT_MODEL_FORWARD_CURSOR_H

#include "model/forward/forward.h"
#include "model/forward/layers.h"

// Where the pass has got to.
typedef struct {
    const lt_model *model;
    const lt_architecture *a;
    lt_forward_hooks *hooks;
    lt_context *ctx;
    int block;
} lt_cursor;

static inline unsigned tapped(const lt_cursor *at, lt_point point) {
    return at->hooks->tapped[lt_site(at->block, point)];
}

static inline void tap(const lt_cursor *at, lt_point point, lt_tensor value) {
    if (tapped(at, point) && !lt_failed(at->ctx))
        at->hooks->tap(at->hooks, lt_site(at->block, point), value);
}

static inline void foresee(const lt_cursor *at, lt_point point) {
    if (at->hooks->foresee && tapped(at, point))
        at->hooks->foresee(at->hooks, lt_site(at->block, point));
}

// For the input of one branch: others read the same tensor, so an edit gets a copy.
static inline lt_tensor tap_branch(const lt_cursor *at, lt_point point, lt_tensor value) {
    if (tapped(at, point) & LT_TAP_EDITS)
        value = lt_clone(at->ctx, value, LT_F32);
    tap(at, point, value);
    return value;
}

static inline const lt_parameters *parameters(const lt_cursor *at, lt_module module) {
    return lt_parameters_of(at->model, at->block, module);
}

static inline lt_module_facts facts(const lt_cursor *at, lt_module module) {
    return lt_module_facts_of(at->a, module);
}

// A projection and what follows it, apart only if its own output is tapped.
static inline lt_tensor project_then(const lt_cursor *at, lt_module projection, lt_point output,
                                     lt_tensor x, const lt_finish *finish) {
    if (!tapped(at, output))
        return lt_project(at->ctx, parameters(at, projection), x, finish);
    foresee(at, output);
    const lt_tensor y = lt_project(at->ctx, parameters(at, projection), x, &(lt_finish){0});
    tap(at, output, y);
    return lt_finish_apart(at->ctx, y, finish);
}

// experts.c: what a mixture makes of x, [rows, hidden], added onto `onto` if that is present.
lt_tensor lt_mix_experts(const lt_cursor *at, lt_tensor x, lt_tensor onto);

#endif
