// GLM-4 9B: a fused gate, and a rotary on the adjacent pairs of half of each head.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "rms_norm_eps", model);
    lt_config_flag(config, "attention_bias", &model->qkv_bias);
}

const lt_family lt_family_glm = {
    .names =
        {
            .modules = {[LT_GATE_UP_PROJ] = "mlp.gate_up_proj"},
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
            .activation = LT_FN_SILU,
        },
    .configure = configure,
};
