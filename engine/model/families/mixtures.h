// Readers of the options that families with a mixture of experts share. The sizes come first.
#ifndef LT_MODEL_FAMILIES_MIXTURES_H
#define LT_MODEL_FAMILIES_MIXTURES_H

#include "model/architecture.h"

// Their number, how many a token takes, and their width, which is under `width_key`.
void lt_read_experts(const lt_config *config, const char *width_key, lt_architecture *model);
// Fails unless there are as many experts as a token takes, which is under `key`.
void lt_read_top_k(const lt_config *config, const char *key, lt_architecture *model);

// Qwen's experts and dense blocks. A family whose defaults have `shared_gate` has a shared expert.
void lt_read_qwen_mixture(const lt_config *config, lt_architecture *model);
// What Qwen calls that expert's modules, for a family's `names.modules`.
#define LT_QWEN_SHARED_EXPERT                              \
    [LT_SHARED_EXPERTS] = "mlp.shared_expert",             \
    [LT_SHARED_GATE_PROJ] = "mlp.shared_expert.gate_proj", \
    [LT_SHARED_UP_PROJ] = "mlp.shared_expert.up_proj",     \
    [LT_SHARED_DOWN_PROJ] = "mlp.shared_expert.down_proj"

// The mixture of DeepSeek and its descendants: groups of experts, a scale, and shared experts. By
// default there are `shared` of those, and the first `dense` blocks have no mixture.
void lt_read_deepseek_mixture(const lt_config *config, int shared, int dense,
                              lt_architecture *model);

#endif
