// GPT-NeoX and Pythia: parallel blocks, a partial rotary, and qkv interleaved by head.
#include "model/families/family.h"

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_sizes(config, model);
    model->kv_heads = model->heads;
    if (model->head_dim != 0 && model->head_dim != model->hidden / model->heads)
        lt_config_refuse(config, "head_dim");
    model->head_dim = model->hidden / model->heads;
    lt_read_epsilon(config, "layer_norm_eps", model);
    lt_read_activation(config, "hidden_act", model);
    lt_read_attention_bias(config, "attention_bias", model);
    lt_config_flag(config, "use_parallel_residual", &model->parallel);
    lt_config_number(config, "rotary_pct", &model->rope.fraction);
    lt_refuse_windows(config, model);
    lt_read_rope(config, "rotary_emb_base", model);
}

const lt_family lt_family_gpt_neox = {
    .names =
        {
            .base = "gpt_neox",
            .modules =
                {
                    [LT_EMBED_TOKENS] = "embed_in",
                    [LT_ATTENTION] = "attention",
                    [LT_QKV_PROJ] = "attention.query_key_value",
                    [LT_O_PROJ] = "attention.dense",
                    [LT_UP_PROJ] = "mlp.dense_h_to_4h",
                    [LT_DOWN_PROJ] = "mlp.dense_4h_to_h",
                    [LT_FINAL_NORM] = "final_layer_norm",
                },
            .stored_head = "embed_out",
        },
    .defaults =
        {
            .vocab = 50432,
            .hidden = 6144,
            .intermediate = 24576,
            .blocks = 44,
            .heads = 64,
            .max_tokens = 2048,
            .norm = LT_LAYER_NORM,
            .epsilon = 1e-5,
            .parallel = true,
            .interleaved_qkv = true,
            .rope = {.theta = 1e4, .fraction = 0.25},
            .qkv_bias = true,
            .o_bias = true,
            .ungated = true,
            .mlp_bias = true,
            .activation = LT_FN_GELU,
            .eos_tokens = {2},
            .eos_count = 1,
        },
    .configure = configure,
};
