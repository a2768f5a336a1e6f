// Phi-1 and Phi-2: parallel blocks with one norm, a partial rotary, and biases, on the head too.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_plain_options(config, "layer_norm_eps", model);
    bool normed = false;
    lt_config_flag(config, "qk_layernorm", &normed);
    model->qk_norm = normed ? LT_QK_EACH_HEAD : LT_QK_UNNORMED;
}

const lt_family lt_family_phi = {
    .names =
        {
            .modules =
                {
                    [LT_Q_NORM] = "self_attn.q_layernorm",
                    [LT_K_NORM] = "self_attn.k_layernorm",
                    [LT_O_PROJ] = "self_attn.dense",
                    [LT_UP_PROJ] = "mlp.fc1",
                    [LT_DOWN_PROJ] = "mlp.fc2",
                    [LT_FINAL_NORM] = "final_layernorm",
                },
        },
    .defaults =
        {
            .vocab = 51200,
            .hidden = 2048,
            .intermediate = 8192,
            .blocks = 24,
            .heads = 32,
            .max_tokens = 2048,
            .epsilon = 1e-5,
            .eos_tokens = {2},
            .eos_count = 1,
            .head_bias = true,
            .norm = LT_LAYER_NORM,
            .parallel = true,
            .one_norm = true,
            .qkv_bias = true,
            .o_bias = true,
            .rope = {.theta = 1e4, .fraction = 0.5},
            .ungated = true,
            .mlp_bias = true,
            .activation = LT_FN_GELU_TANH,
        },
    .configure = configure,
};
