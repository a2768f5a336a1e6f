// GPT-J: parallel blocks with one norm, a partial rotary on adjacent pairs, and a biased head.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_gpt2_options(config, model);
    if (model->score_scale != 0)
        lt_config_refuse(config, "scale_attn_weights");
    int turning = 64;
    const int head_dim = model->hidden / model->heads;
    lt_config_count(config, "rotary_dim", &turning);
    if (turning > head_dim || turning % 2 != 0)
        lt_config_fail(config, "rotary_dim", "is %d, and must be even and at most %d", turning,
                       head_dim);
    else if (turning < head_dim) // The half keeps the product from rounding down.
        model->rope.fraction = (turning + 0.5) / head_dim;
}

const lt_family lt_family_gptj = {
    .names =
        {
            .base = "transformer",
            .modules =
                {
                    [LT_EMBED_TOKENS] = "wte",
                    [LT_BLOCK] = "h",
                    [LT_ATTENTION_NORM] = "ln_1",
                    [LT_ATTENTION] = "attn",
                    [LT_Q_PROJ] = "attn.q_proj",
                    [LT_K_PROJ] = "attn.k_proj",
                    [LT_V_PROJ] = "attn.v_proj",
                    [LT_O_PROJ] = "attn.out_proj",
                    [LT_UP_PROJ] = "mlp.fc_in",
                    [LT_DOWN_PROJ] = "mlp.fc_out",
                    [LT_FINAL_NORM] = "ln_f",
                },
        },
    .defaults =
        {
            .vocab = 50400,
            .hidden = 4096,
            .blocks = 28,
            .heads = 16,
            .max_tokens = 2048,
            .epsilon = 1e-5,
            .eos_tokens = {50256},
            .eos_count = 1,
            .head_bias = true,
            .norm = LT_LAYER_NORM,
            .parallel = true,
            .one_norm = true,
            .rope = {.theta = 1e4, .interleaved = true},
            .ungated = true,
            .mlp_bias = true,
            .activation = LT_FN_GELU_TANH,
        },
    .configure = configure,
};
