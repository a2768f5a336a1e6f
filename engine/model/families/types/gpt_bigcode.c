// GPT-BigCode (StarCoder, SantaCoder): GPT-2's block, usually with one key and value for all heads.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_gpt2_options(config, model);
    bool multi_query = true;
    lt_config_flag(config, "multi_query", &multi_query);
    model->kv_heads = multi_query ? 1 : model->heads;
    model->interleaved_qkv = !multi_query;
}

const lt_family lt_family_gpt_bigcode = {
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
