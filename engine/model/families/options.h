// Readers of the options that several families share, for their `configure`. The sizes come first.
#ifndef LT_MODEL_FAMILIES_OPTIONS_H
#define LT_MODEL_FAMILIES_OPTIONS_H

#include "model/architecture.h"

// A count of at most `limit`.
void lt_read_size(const lt_config *config, const char *key, int limit, int *size);
// Those that transformers takes on every family; the second adds the rest of Llama's.
void lt_read_universal_sizes(const lt_config *config, lt_architecture *model);
void lt_read_sizes(const lt_config *config, lt_architecture *model);
// The sizes, an epsilon under that key, hidden_act and one rotary, in a family without windows.
void lt_read_plain_options(const lt_config *config, const char *epsilon_key,
                           lt_architecture *model);
// n_embd and its like, the epsilon, the activation and the scale of GPT-2 and its descendants.
void lt_read_gpt2_options(const lt_config *config, lt_architecture *model);
// All that the three Gemma families share. Their sliding blocks come `period` - 1 in a row.
void lt_read_gemma_options(const lt_config *config, lt_architecture *model, int period);
// Qwen's sliding blocks, which are the upper ones.
void lt_read_qwen_windows(const lt_config *config, lt_architecture *model);

void lt_read_epsilon(const lt_config *config, const char *key, lt_architecture *model);
void lt_read_activation(const lt_config *config, const char *key, lt_architecture *model);
// Of all four of attention's projections.
void lt_read_attention_bias(const lt_config *config, const char *key, lt_architecture *model);

// Makes each block slide but the last of every `period`; with a period of 0, all of them.
void lt_slide_blocks(lt_architecture *model, int period);
// `layer_types`, over what `sliding` holds.
void lt_read_layer_types(const lt_config *config, lt_architecture *model);
// For a family whose blocks never slide. transformers' cache follows a window all the same, and its
// masks do not, so one that a run could reach is refused.
void lt_refuse_windows(const lt_config *config, lt_architecture *model);
// Makes every block slide if `window` is set, and refuses `layer_types` that say otherwise.
void lt_read_one_window(const lt_config *config, lt_architecture *model);

// `rope_scaling` if it says anything, and otherwise `rope_parameters`.
lt_config lt_rope_parameters(const lt_config *config);
// One rotary for all blocks, in either spelling. `theta_key` is the older one's.
void lt_read_rope(const lt_config *config, const char *theta_key, lt_architecture *model);
// One for the sliding blocks and one for the others, which alone `rope_scaling` scales.
void lt_read_rope_by_layer_type(const lt_config *config, lt_architecture *model);

#endif
