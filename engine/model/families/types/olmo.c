// OLMo: LayerNorm without parameters, and queries, keys and values that may be clipped.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_optional_number(config, "clip_qkv", &model->qkv_clip);
    lt_refuse_windows(config, model);
    lt_read_rope(config, "rope_theta", model);
}

const lt_family lt_family_olmo = {
    .defaults =
        {
            .vocab = 50304,
            .hidden = 4096,
            .intermediate = 11008,
            .blocks = 32,
            .heads = 32,
            .max_tokens = 2048,
            .norm = LT_BARE_LAYER_NORM,
            .epsilon = 1e-5,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
            .eos_tokens = {50279},
            .eos_count = 1,
        },
    .configure = configure,
};
