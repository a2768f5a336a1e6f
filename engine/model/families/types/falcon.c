// Falcon 7B, 11B, 40B, 180B and RW: parallel blocks with one norm or two, or sequential ones; one
// key head, several or all; a rotary or ALiBi.
#include "model/families/family.h"

// It refuses the mixtures of these options that transformers cannot run.
static void read_layout(const lt_config *config, lt_architecture *model) {
    bool newer = false, multi_query = true;
    lt_config_flag(config, "new_decoder_architecture", &newer);
    lt_config_flag(config, "multi_query", &multi_query);
    lt_config_flag(config, "parallel_attn", &model->parallel);
    int norms = newer ? 2 : 1, kv_heads = model->heads;
    lt_config_count(config, "num_ln_in_parallel_attn", &norms);
    lt_config_count(config, "num_kv_heads", &kv_heads);
    model->one_norm = model->parallel && norms == 1;
    model->kv_heads = multi_query && !newer ? 1 : kv_heads;

    if (newer && !model->parallel)
        lt_config_fail(config, "parallel_attn", "must be true with new_decoder_architecture");
    if (model->parallel && norms > (newer ? 2 : 1))
        lt_config_fail(config, "num_ln_in_parallel_attn",
                       "is %d, and must be 1, or 2 with new_decoder_architecture", norms);
    if (newer ? model->heads % kv_heads != 0 : !multi_query && kv_heads != model->heads)
        lt_config_fail(config, "num_kv_heads", "is %d, and must %s the %d heads", kv_heads,
                       newer ? "divide" : "equal", model->heads);
}

static void configure(const lt_config *config, lt_architecture *model) {
    lt_read_universal_sizes(config, model);
    lt_read_size(config, "n_embed", LT_MAX_WIDTH, &model->hidden);
    model->intermediate = 4 * model->hidden;
    lt_read_size(config, "ffn_hidden_size", 4 * LT_MAX_WIDTH, &model->intermediate);
    read_layout(config, model);
    lt_read_epsilon(config, "layer_norm_epsilon", model);
    lt_read_activation(config, "activation", model);
    lt_read_attention_bias(config, "bias", model);
    model->mlp_bias = model->qkv_bias;
    lt_refuse_windows(config, model);
    lt_read_rope(config, "rope_theta", model);
    lt_config_flag(config, "alibi", &model->coarse_alibi);
    model->alibi = model->coarse_alibi ? 8 : 0;
}

static void name_norms(const lt_architecture *model, lt_native_names *names) {
    if (model->parallel && !model->one_norm) {
        names->modules[LT_ATTENTION_NORM] = "ln_attn";
        names->modules[LT_MLP_NORM] = "ln_mlp";
    }
}

const lt_family lt_family_falcon = {
    .names =
        {
            .base = "transformer",
            .modules =
                {
                    [LT_EMBED_TOKENS] = "word_embeddings",
                    [LT_BLOCK] = "h",
                    [LT_ATTENTION] = "self_attention",
                    [LT_QKV_PROJ] = "self_attention.query_key_value",
                    [LT_O_PROJ] = "self_attention.dense",
                    [LT_UP_PROJ] = "mlp.dense_h_to_4h",
                    [LT_DOWN_PROJ] = "mlp.dense_4h_to_h",
                    [LT_FINAL_NORM] = "ln_f",
                },
        },
    .defaults =
        {
            .vocab = 65024,
            .hidden = 4544,
            .blocks = 32,
            .heads = 71,
            .max_tokens = 2048,
            .tied = true,
            .norm = LT_LAYER_NORM,
            .epsilon = 1e-5,
            .parallel = true,
            .interleaved_qkv = true,
            .rope = {.theta = 1e4},
            .ungated = true,
            .activation = LT_FN_GELU,
            .eos_tokens = {11},
            .eos_count = 1,
        },
    .configure = configure,
    .rename = name_norms,
};
