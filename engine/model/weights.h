// A model's insides, which only this folder sees.
#ifndef LT_MODEL_WEIGHTS_H
#define LT_MODEL_WEIGHTS_H

#include "model/load/checkpoint.h"
#include "model/model.h"
#include "ops/context.h"

// Either may be absent. A projection's weight is a packed [out, in] matrix, or some rows of the
// fused one; an embedding's is a packed [in, out], and a stack's a packed [experts * out, in].
// Vectors are float32.
typedef struct {
    lt_tensor weight, bias;
} lt_parameters;

typedef struct {
    lt_parameters modules[LT_FINAL_NORM - LT_BLOCK];
    lt_tensor frequencies; // absent without a rotary
} lt_block_weights;

struct lt_model {
    lt_description description;
    lt_model_facts facts;
    lt_parameters modules[LT_MODULE_COUNT]; // those outside the blocks
    lt_block_weights *blocks;
    lt_tensor head_ends; // int32 [heads]: where each head's columns end in the output projection
    lt_tree tree;

    lt_context holder; // of every tensor
    lt_arena arena;
};

// `block` matters only to a block's modules.
static inline const lt_parameters *lt_parameters_of(const lt_model *model, int block,
                                                    lt_module module) {
    return lt_in_block(module) ? &model->blocks[block].modules[module - LT_BLOCK]
                               : &model->modules[module];
}

// The two steps of opening a model whose description is known, in order.
lt_code lt_load_weights(lt_model *model, lt_checkpoint *checkpoint, const lt_model_options *options,
                        lt_error *err);
lt_code lt_build_tree(lt_model *model, lt_error *err);

#endif
