// Seed-OSS: Llama with biases on the queries, keys and values.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "rms_norm_eps", model);
    lt_config_flag(config, "attention_bias", &model->qkv_bias);
    lt_config_flag(config, "attention_out_bias", &model->o_bias);
    lt_config_flag(config, "mlp_bias", &model->mlp_bias);
}

const lt_family lt_family_seed_oss = {
    .defaults =
        {
            .vocab = 155136,
            .hidden = 4096,
            .intermediate = 27648,
            .blocks = 64,
            .heads = 80,
            .kv_heads = 8,
            .head_dim = 128,
            .max_tokens = 524288,
            .epsilon = 1e-6,
            .eos_tokens = {2},
            .eos_count = 1,
            .qkv_bias = true,
            .rope = {.theta = 1e4},
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
