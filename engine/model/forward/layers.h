// Norms and projections, as the blocks and the head share them.
#ifndef LT_MODEL_FORWARD_LAYERS_H
#define LT_MODEL_FORWARD_LAYERS_H

#include "model/parameters.h"
#include "ops/functions.h"

// The model's kind of norm over x's last axis. `arguments` holds x, and may say where the result
// goes and what is fused with it.
lt_tensor lt_normalise(lt_context *ctx, const lt_architecture *model, const lt_parameters *norm,
                       lt_norm_arguments *arguments);

// What may follow a projection's bias, in this order. Each step rounds as it would alone.
typedef struct {
    lt_function activation; // LT_FN_IDENTITY, which is 0, for none
    float scale;            // 0: none
    float soft_cap;         // 0: none
    lt_tensor addends[2];   // either may be absent
    lt_tensor out;          // absent for a new tensor; may be an addend
} lt_finish;

// x [rows, in] times the transposed weight, plus the bias, then the rest in the product's epilogue.
lt_tensor lt_project(lt_context *ctx, const lt_parameters *projection, lt_tensor x,
                     const lt_finish *finish);

// The same steps as an op of their own, for a projection whose output had to be made real.
lt_tensor lt_finish_apart(lt_context *ctx, lt_tensor x, const lt_finish *finish);

// Limits x to [-limit, limit], in place.
void lt_clip(lt_context *ctx, lt_tensor x, float limit);

#endif
