// Readers of the options that families with recurrent blocks share. The sizes come first.
#ifndef LT_MODEL_FAMILIES_HYBRIDS_H
#define LT_MODEL_FAMILIES_HYBRIDS_H

#include "model/architecture.h"

// All of Qwen3-Next and Qwen3.5 but their MLPs: which blocks are delta nets, their sizes, and the
// attention of the others.
void lt_read_qwen_hybrid(const lt_config *config, lt_architecture *model);
// What those families' `defaults` share.
#define LT_QWEN_HYBRID_DEFAULTS                                                                \
    .heads = 16, .head_dim = 256, .max_tokens = 32768, .norm = LT_GEMMA_NORM, .epsilon = 1e-6, \
    .qk_norm = LT_QK_EACH_HEAD, .output_gate = true, .rope = {.theta = 1e4, .fraction = 0.25}, \
    .activation = LT_FN_SILU,                                                                  \
    .recurrent = {.heads = 32,                                                                 \
                  .key_heads = 16,                                                             \
                  .key_dim = 128,                                                              \
                  .value_dim = 128,                                                            \
                  .convolution_width = 4,                                                      \
                  .delta_rule = true}

// What a family's config calls each size of lt_recurrent_form.
typedef struct {
    const char *heads, *key_heads, *key_dim, *value_dim, *convolution_width;
} lt_recurrent_keys;

void lt_read_recurrent_sizes(const lt_config *config, lt_recurrent_keys keys,
                             lt_architecture *model);
// Makes each block recurrent but the last of every `period`, or with a period of 0 all of them,
// unless `layer_types` says otherwise.
void lt_read_recurrent_blocks(const lt_config *config, int period, lt_architecture *model);
// Fails unless Mamba's heads are together as wide as the stream times the number under `key`.
void lt_check_expansion(const lt_config *config, const char *key, const lt_architecture *model);
// Mamba's `time_step_limit`.
void lt_read_step_limits(const lt_config *config, lt_architecture *model);

// Where transformers keeps a Mamba mixer's modules, for a family's `names.modules`.
#define LT_MAMBA_MODULES(mixer)                                                                  \
    [LT_RECURRENT] = #mixer, [LT_IN_PROJ] = #mixer ".in_proj",                                   \
    [LT_CONVOLUTION] = #mixer ".conv1d", [LT_A_LOG] = #mixer ".A_log",                           \
    [LT_DT_BIAS] = #mixer ".dt_bias", [LT_SKIP] = #mixer ".D", [LT_GATED_NORM] = #mixer ".norm", \
    [LT_OUT_PROJ] = #mixer ".out_proj"

#endif
