// Helium: Llama with a rotary on adjacent pairs.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "rms_norm_eps", model);
    lt_config_flag(config, "attention_bias", &model->qkv_bias);
    lt_config_flag(config, "mlp_bias", &model->mlp_bias);
}

const lt_family lt_family_helium = {
    .defaults =
        {
            .vocab = 48000,
            .hidden = 2560,
            .intermediate = 7040,
            .blocks = 24,
            .heads = 20,
            .kv_heads = 20,
            .head_dim = 128,
            .max_tokens = 4096,
            .epsilon = 1e-8,
            .eos_tokens = {2},
            .eos_count = 1,
            .rope = {.theta = 1e5, .interleaved = true},
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
