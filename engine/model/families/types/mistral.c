// Mistral and Ministral: Llama with a sliding window.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "rms_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_config_optional_count(config, "sliding_window", &model->window);
    if (model->window > 0)
        lt_slide_blocks(model, 0);
    lt_read_layer_types(config, model);
    lt_read_rope(config, "rope_theta", model);
}

const lt_family lt_family_mistral = {
    .defaults =
        {
            .vocab = 32000,
            .hidden = 4096,
            .intermediate = 14336,
            .blocks = 32,
            .heads = 32,
            .kv_heads = 8,
            .max_tokens = 131072,
            .epsilon = 1e-6,
            .window = 4096,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
            .eos_tokens = {2},
            .eos_count = 1,
        },
    .configure = configure,
};
