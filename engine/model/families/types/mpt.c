// MPT: ALiBi, and no bias anywhere. transformers passes over many of its options, which MosaicML's
// code heeds. Here each is honoured as there, or refused.
#include "model/families/family.h"

static void refuse_if_off(const lt_config *config, const char *key) {
    bool on = true;
    lt_config_flag(config, key, &on);
    if (!on)
        lt_config_refuse(config, key);
}

static void read_attention(const lt_config *config, lt_architecture *model) {
    lt_config_choice(config, "attn_type", (const char *[]){"multihead_attention"}, 1, 0);
    refuse_if_off(config, "alibi");
    lt_config_number(config, "alibi_bias_max", &model->alibi);
    lt_config_optional_number(config, "clip_qkv", &model->qkv_clip);
    lt_config_number(config, "softmax_scale", &model->score_scale);
    lt_config_refuse_if_set(config, "prefix_lm");
    lt_config_refuse_if_set(config, "qk_ln");
    lt_config_refuse_if_set(config, "rope");
}

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_size(config, "d_model", LT_MAX_WIDTH, &model->hidden);
    lt_read_size(config, "n_layers", LT_MAX_BLOCKS, &model->blocks);
    lt_read_size(config, "n_heads", LT_MAX_WIDTH, &model->heads);
    lt_config_count(config, "max_seq_len", &model->max_tokens);
    lt_read_universal_sizes(config, model);
    int ratio = 4;
    lt_config_count(config, "expansion_ratio", &ratio);
    if (ratio != 4)
        lt_config_refuse(config, "expansion_ratio");
    model->intermediate = 4 * model->hidden;

    lt_read_epsilon(config, "layer_norm_epsilon", model);
    lt_config_choice(config, "norm_type", (const char *[]){"low_precision_layernorm", "layernorm"},
                     2, 0);
    refuse_if_off(config, "no_bias");
    lt_config_refuse_if_set(config, "logit_scale");
    lt_refuse_windows(config, model);
    const lt_config attention = lt_config_object(config, "attn_config");
    read_attention(&attention, model);
}

const lt_family lt_family_mpt = {
    .names =
        {
            .base = "transformer",
            .modules =
                {
                    [LT_EMBED_TOKENS] = "wte",
                    [LT_BLOCK] = "blocks",
                    [LT_ATTENTION_NORM] = "norm_1",
                    [LT_ATTENTION] = "attn",
                    [LT_QKV_PROJ] = "attn.Wqkv",
                    [LT_O_PROJ] = "attn.out_proj",
                    [LT_MLP_NORM] = "norm_2",
                    [LT_MLP] = "ffn",
                    [LT_UP_PROJ] = "ffn.up_proj",
                    [LT_DOWN_PROJ] = "ffn.down_proj",
                    [LT_FINAL_NORM] = "norm_f",
                },
            .mlp_adds = true,
        },
    .defaults =
        {
            .vocab = 50368,
            .hidden = 2048,
            .blocks = 24,
            .heads = 16,
            .max_tokens = 2048,
            .tied = true,
            .norm = LT_LAYER_NORM,
            .unbiased_norms = true,
            .epsilon = 1e-5,
            .alibi = 8,
            .ungated = true,
            .activation = LT_FN_GELU,
        },
    .configure = configure,
};
