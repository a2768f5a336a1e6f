// GPT-2: learned positions, LayerNorm, biases, and projections stored [in, out].
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_gpt2_options(config, model);
    lt_config_flag(config, "scale_attn_by_inverse_layer_idx", &model->scale_by_depth);
}

const lt_family lt_family_gpt2 = {
    .names =
        {
            .base = "transformer",
            .modules =
                {
                    [LT_EMBED_TOKENS] = "wte",
                    [LT_EMBED_POSITIONS] = "wpe",
                    [LT_BLOCK] = "h",
                    [LT_ATTENTION_NORM] = "ln_1",
                    [LT_ATTENTION] = "attn",
                    [LT_QKV_PROJ] = "attn.c_attn",
                    [LT_O_PROJ] = "attn.c_proj",
                    [LT_MLP_NORM] = "ln_2",
                    [LT_UP_PROJ] = "mlp.c_fc",
                    [LT_DOWN_PROJ] = "mlp.c_proj",
                    [LT_FINAL_NORM] = "ln_f",
                },
            .conv1d = true,
        },
    .defaults =
        {
            .vocab = 50257,
            .hidden = 768,
            .blocks = 12,
            .heads = 12,
            .max_tokens = 1024,
            .learned_positions = true,
            .tied = true,
            .norm = LT_LAYER_NORM,
            .epsilon = 1e-5,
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
