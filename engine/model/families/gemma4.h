// What the Gemma 4 families share: blocks with heads of their own size, shared keys and values, and
// a rotary for each kind of block.
#ifndef LT_MODEL_FAMILIES_GEMMA4_H
#define LT_MODEL_FAMILIES_GEMMA4_H

#include "model/architecture.h"

extern const char *const lt_gemma4_keys[];
void lt_read_gemma4_options(const lt_config *config, lt_architecture *model);

#define LT_GEMMA4_NAMES                                                                      \
    [LT_V_NORM] = "self_attn.v_norm", [LT_ATTENTION_POST_NORM] = "post_attention_layernorm", \
    [LT_MLP_NORM] = "pre_feedforward_layernorm",                                             \
    [LT_MLP_POST_NORM] = "post_feedforward_layernorm", [LT_BLOCK_SCALE] = "layer_scalar"

#define LT_GEMMA4_DEFAULTS                                                                    \
    .vocab = 262144, .hidden = 2304, .intermediate = 9216, .blocks = 30, .heads = 8,          \
    .kv_heads = 4, .head_dim = 256, .scaled_embeddings = true, .tied = true, .epsilon = 1e-6, \
    .norms = LT_NORMS_AROUND, .scaled_blocks = true, .qk_norm = LT_QK_EACH_HEAD,              \
    .value_norm = true, .score_scale = 1, .activation = LT_FN_GELU_TANH, .eos_tokens = {1},   \
    .eos_count = 1

#endif
