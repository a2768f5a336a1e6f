// StarCoder2: LayerNorm, biases and an MLP without a gate, with a rotary and a sliding window.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    lt_read_epsilon(config, "norm_epsilon", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_attention_bias(config, "use_bias", model);
    model->mlp_bias = model->qkv_bias;
    lt_config_optional_count(config, "sliding_window", &model->window);
    lt_read_one_window(config, model);
    lt_read_rope(config, "rope_theta", model);
}

const lt_family lt_family_starcoder2 = {
    .names =
        {
            .modules =
                {
                    [LT_UP_PROJ] = "mlp.c_fc",
                    [LT_DOWN_PROJ] = "mlp.c_proj",
                },
        },
    .defaults =
        {
            .vocab = 49152,
            .hidden = 3072,
            .intermediate = 12288,
            .blocks = 30,
            .heads = 24,
            .kv_heads = 2,
            .max_tokens = 4096,
            .tied = true,
            .norm = LT_LAYER_NORM,
            .epsilon = 1e-5,
            .rope = {.theta = 1e4},
            .qkv_bias = true,
            .o_bias = true,
            .ungated = true,
            .mlp_bias = true,
            .activation = LT_FN_GELU_TANH,
            .eos_tokens = {50256},
            .eos_count = 1,
        },
    .configure = configure,
};
