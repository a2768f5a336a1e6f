// The options of the families with latent attention.
#ifndef LT_MODEL_FAMILIES_LATENTS_H
#define LT_MODEL_FAMILIES_LATENTS_H

#include "model/architecture.h"

// The sizes, norms, activation, attention and rotary that DeepSeek-V2 and its descendants share.
// The defaults' `head_dim` is that of a whole key.
void lt_read_latent_options(const lt_config *config, lt_architecture *model);

// DeepSeek's own code reads three keys of a mixture that transformers passes over. Refuses those
// that ask for something else than the family does.
void lt_check_deepseek_routing(const lt_config *config, const lt_architecture *model);

#endif
