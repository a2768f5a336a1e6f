// GLM-4-0414 and GLM-Z1: GLM with norms around the sublayers.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "rms_norm_eps", model);
    lt_config_flag(config, "attention_bias", &model->qkv_bias);
}

const lt_family lt_family_glm4 = {
    .names =
        {
            .modules =
                {
                    [LT_ATTENTION_POST_NORM] = "post_self_attn_layernorm",
                    [LT_GATE_UP_PROJ] = "mlp.gate_up_proj",
                    [LT_MLP_POST_NORM] = "post_mlp_layernorm",
                },
        },
    .defaults =
        {
            .vocab = 151552,
            .hidden = 4096,
            .intermediate = 13696,
            .blocks = 40,
            .heads = 32,
            .kv_heads = 2,
            .head_dim = 128,
            .max_tokens = 131072,
            .epsilon = 1.5625e-7,
            .eos_tokens = {151329, 151336, 151338},
            .eos_count = 3,
            .qkv_bias = true,
            .rope = {.theta = 1e4, .fraction = 0.5, .interleaved = true},
            .norms = LT_NORMS_AROUND,
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
